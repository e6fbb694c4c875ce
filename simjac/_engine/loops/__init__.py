"""Takes the indexing out of a scan, so that a loop over elements is planned as array code.

    for i in range(n):                   r = r.at[ends].add(vmap(g)(x[ends]))
        r[ends[i]] += g(x[ends[i]])

counters   the carries that only count the steps, which become scanned operands
drafts     the carries that are only added to or written by index, whose writes go after the loop
writes     what a draft holds
levels     if those are read too, the groups of steps that do not wait for each other
recent     or else the last few writes, which are all that the loop then carries
nests      loops inside each other, as one, for the sake of that
reads      the reads of fixed arrays, which go before the loop
noise      the random numbers, which are drawn before the loop
whiles     a `while` that only counts, as a scan; or with no derivative in what only its test reads
fission    which of these to do

A scan that is left with no carry is mapped by `jaxpr.rewrites`.
"""

from simjac._engine.loops.fission import restated, state_size
from simjac._engine.loops.noise import drawn_first
from simjac._engine.loops.whiles import as_scan, without_gauges

__all__ = ["as_scan", "drawn_first", "restated", "state_size", "without_gauges"]
