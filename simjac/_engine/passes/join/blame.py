"""Finds the operation at which a derivative fills in, for messages."""

import math

from simjac._engine import tuning
from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call
from simjac._engine.jaxpr import jaxprs
from simjac._engine.passes.join import calls
from simjac._engine.passes.join.coarse import CoarseGraph
from simjac._engine.passes.join.storage import count
from simjac._engine.passes.lanes import opaque


def culprit(graph: CoarseGraph) -> str:
    """The step that joins the most pairs of entries, if they are far more than it has itself."""
    readers: dict[Buffer, list[Buffer]] = {}
    for target, own in graph.edges.items():
        for source in own:
            readers.setdefault(source, []).append(target)
    pairs: dict[Buffer, float] = {}
    for step in graph.steps:
        if isinstance(step, Call):
            if (about := graph.linearisation(step)).kept and about.moving:
                ends = calls.layouts(about)
                sizes = [sum(math.prod(layout.shape) for layout in own) for own in ends]
                joined, entries = math.prod(sizes) / math.prod(ends[0][0].batch_shape), sum(sizes)
                if joined > tuning.FILL_RATIO * entries:
                    pairs[step.outputs[0]] = joined
        elif step in graph.edges and step in readers:
            into, out = graph.edges[step].values(), [graph.edges[t][step] for t in readers[step]]
            joined = sum(m.row_counts for m in into) @ sum(m.T.row_counts for m in out)  # type: ignore[operator]
            if joined > tuning.FILL_RATIO * sum(count(m.groups) for m in (*into, *out)):
                pairs[step] = joined
    origins = graph.storage.program.origins
    for buffer in sorted(pairs, key=pairs.__getitem__, reverse=True):
        if written := [eqn for eqn in origins.get(buffer, ()) if jaxprs.is_the_users(eqn)]:
            return opaque.describe(written[-1])
    return ""
