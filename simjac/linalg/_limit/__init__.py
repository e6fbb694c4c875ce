"""Derivatives of whole programs that decompose matrices, where eigenvalues repeat or nearly do.

The usual derivative of an eigenvector divides by gaps. In a program that is smooth the large terms
cancel, which no rule for `eigh` alone can know. So the engine's derivative of the whole program is
taken where the small gaps have been widened, and extrapolated back to the gaps as they are. That is
done from two sides, in two bases. Where the two limits differ, there is no derivative.

`rewrite` gives each decomposition knobs, `widen` is what they do, `rules` differentiates the
result, `search` finds the limit, and `driver` keeps all that in force under transformations.
`reach` and `calibrate` say how wide a gap must be, and `unreached` refuses where there can be no
knobs. `alike` finds the programs that need none.
"""

from simjac._engine.extend import Restater, defrestater
from simjac.linalg._limit.driver import restate
from simjac.linalg._limit.unreached import run_checked

defrestater(Restater(restate, run_checked))
