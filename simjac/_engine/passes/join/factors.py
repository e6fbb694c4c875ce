"""Takes masks backwards through a matrix product that is left whole.

A row of one factor that feeds only masked entries may hold NaN, as a padded neighbour's features
do. It must not reach the adjoint of the other factor, which sums over all the rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.ir.nodes import Buffer
from simjac._engine.ir.program import Call, Layout, Linearisation, Program
from simjac._engine.passes.eliminate.labels import is_masked
from simjac._engine.passes.join import calls


def _cleared(factor: Any, adjoint: Any, own: Layout, output: Layout) -> Any:
    others = tuple(d for d in range(len(output.shape)) if d not in output.batch_axes)
    idle = is_masked(adjoint).reshape(output.shape).all(others)
    idle = jnp.expand_dims(idle, range(idle.ndim, len(own.shape)))
    idle = jnp.moveaxis(idle, range(len(own.batch_axes)), own.batch_axes)
    return jnp.where(idle, 0, factor.reshape(own.shape)).reshape(-1)


def pullback(program: Program, about: Linearisation, adjoint: Buffer) -> Call:
    """As `calls.pullback`, for an adjoint that keeps its masks."""
    call, plain = about.call, calls.pullback(program, about, [adjoint])
    plain.equation = plain.equation and plain.equation._replace(has_masks=True)
    known = [i for i, buffer in enumerate(call.inputs) if not buffer.linear]
    is_finite = lambda b: b.constant is not None and np.isfinite(b.constant).all()
    suspects = [i for i in known if 1 - i in about.moving and not is_finite(call.inputs[i])]
    if not suspects:
        return plain

    def careful(*args: Any) -> Sequence[Any]:
        factors = [
            _cleared(arg, args[-1], *call.factors[i]) if i in suspects else arg
            for i, arg in zip(known, args)
        ]
        return plain.fun(*factors, args[-1])

    def checked(*args: Any) -> Sequence[Any]:
        """Clearing copies a factor, so look first at it or at what it makes, whichever is less."""
        results = plain.fun(*args)
        ends = [(args[known.index(i)], results[about.moving.index(1 - i)]) for i in suspects]
        finite = jnp.stack([jnp.isfinite(min(pair, key=len)).all() for pair in ends]).all()
        return lax.cond(finite, lambda: results, lambda: careful(*args))

    stage = dataclasses.replace(plain, fun=checked, forward=None)
    program.restated[stage] = dataclasses.replace(stage, fun=careful)
    return stage
