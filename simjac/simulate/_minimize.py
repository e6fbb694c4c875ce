"""Local minima of an energy, differentiable in its parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from simjac.simulate._chart import Configuration
from simjac.simulate._descent import Descent
from simjac.simulate._energy import entry_point
from simjac.simulate._host import Asking
from simjac.simulate._implicit import Basin
from simjac.simulate._search import Search, find, first_point, layout_for, settle


def _search(start: Configuration, budget: np.ndarray) -> Asking[Basin]:
    return (yield from settle(Descent((yield from first_point(start)), int(budget))))


_SEARCH = Search("minimize", _search)


@entry_point
def minimize(
    energy: Callable[..., jax.Array],
    start: Any,
    *params: Any,
    fixed: Any = None,
    max_steps: int = 20_000,
    progress: bool = False,
) -> Any:
    """The local minimum of `energy(x, *params)` that lies downhill from `start`.

    It runs damped Newton steps on the sparse Hessian, with L-BFGS between them, until the forces
    are rounding noise, and steps off any saddle. No step goes uphill or across a barrier, whatever
    the unit of each coordinate. Quaternions move on the unit sphere. Where the whole system can
    shift or turn freely, the result is the copy nearest `start`.

    The result is differentiable to any order in `params`, in whatever `energy` closes over, and
    in `start`. The derivative is NaN for a parameter that pushes along a zero mode.

    Args:
        energy: returns a scalar. It gets x in the form of `start`.
        start: an array, a pytree of arrays, or a `RigidBody`, simjac's or jax-md's.
        params: any pytrees. A jax-md neighbour list here, or in `sj.energies`, is kept current.
        fixed: a boolean array that broadcasts to `start`, a pytree of them, or one flag a body.
            These coordinates keep the values, and the derivatives, that `start` has.
        max_steps: the most steps to take.
        progress: show the Newton steps and the largest force. It needs `simjac[progress]`.

    Raises:
        ConvergenceError: no minimum was reached.
        ValueError: the energy is not finite at `start`, as when atoms overlap. Under `jit` and
            `vmap`, either error is a warning instead, and the result is NaN.
    """
    layout = layout_for("minimize", energy, start, params)
    return find(_SEARCH, energy, layout, params, fixed, max_steps, progress)
