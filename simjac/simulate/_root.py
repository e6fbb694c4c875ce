"""Roots of a system of equations, differentiable in its parameters."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from simjac.simulate._energy import entry_point
from simjac.simulate._faults import Failure, Refusal
from simjac.simulate._host import Asking, Point, sample
from simjac.simulate._implicit import Basin
from simjac.simulate._marquardt import approach
from simjac.simulate._newton import Newton
from simjac.simulate._search import Search, find, list_layout


def _by_newton(first: Point, budget: int) -> Asking[Basin]:
    newton = Newton(first, budget)
    yield from newton.run()
    is_regular = yield from newton.is_regular()
    x, ones = newton.here.x, np.ones(first.x.shape)
    if not (yield from sample(x, x)).is_finite:  # a neighbour list must hold here too
        raise Refusal(Failure.ROOT_START)
    return Basin(x, ones, ones, 0, not is_regular)


def _search(start: np.ndarray, budget: np.ndarray) -> Asking[Basin]:
    first = yield from sample(start, start)
    if not (first.is_finite and np.isfinite(start).all()):
        raise Refusal(Failure.ROOT_START)
    try:
        return (yield from _by_newton(first, int(budget)))
    except Refusal as refusal:
        if refusal.failure is not Failure.ROOT_BUDGET:
            with suppress(Refusal):
                if (nearer := (yield from approach(first, int(budget)))) is not None:
                    return (yield from _by_newton(nearer, int(budget)))
        raise


_SEARCH = Search("root", _search)


@entry_point
def root(
    residual: Callable[..., Any],
    start: Any,
    *params: Any,
    fixed: Any = None,
    max_steps: int = 500,
    progress: bool = False,
) -> Any:
    """An x, shaped like `start`, at which `residual(x, *params)` is zero to rounding.

    It runs damped Newton steps on the sparse Jacobian, which need not be symmetric. Each unknown
    and each equation may have a unit of its own. The result is differentiable to any order in
    `params` and in whatever `residual` closes over. Where the Jacobian at the root is singular,
    the derivative is NaN, with a warning.

    Args:
        residual: returns an array or a pytree, with as many numbers as `start` has.
        start: an array or a pytree of arrays. For a batch, use `vmap`.
        params: any pytrees, as in `minimize`.
        fixed: as in `minimize`. The equations in the same places are left out.
        max_steps: the most Newton steps to take.
        progress: show the steps and the largest residual. It needs `simjac[progress]`.

    Raises:
        ConvergenceError: no root was reached.
        ValueError: the residual is not finite at `start`. Under `jit` and `vmap`, either error is
            a warning instead, and the result is NaN.
    """
    layout = list_layout("root", start)
    return find(_SEARCH, residual, layout, params, fixed, max_steps, progress)
