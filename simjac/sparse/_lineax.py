"""The sparse Jacobian and its factor as a lineax solver. Only `lineax_solver` imports this."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax import Array

from simjac._common.primitives import standard_promotion
from simjac._engine.extend import devices, jacobian
from simjac.sparse._algebra import Demand, solve_p
from simjac.sparse._solve import real_entries


def _is_complex(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.complexfloating)


def _flat(tree: Any) -> Array:
    """One real vector. A complex leaf gives its real part, and then its imaginary part."""
    halves = lambda x: (x.real, x.imag) if _is_complex(x) else (x,)
    with standard_promotion():
        return jnp.concatenate([h.ravel() for x in jax.tree.leaves(tree) for h in halves(x)])


class _Space(eqx.Module):
    """Pytrees of one structure."""

    leaves: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    tree: Any = eqx.field(static=True)

    def __init__(self, structure: Any):
        leaves, self.tree = jax.tree.flatten(structure)
        self.leaves = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)

    @property
    def flat(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(_flat, self.leaves)

    def restore(self, vector: Array) -> Any:
        leaves = []
        for like in self.leaves:
            x, vector = vector[: like.size], vector[like.size :]
            if _is_complex(like):
                x, vector = jax.lax.complex(x, vector[: like.size]), vector[like.size :]
            leaves.append(x.reshape(like.shape).astype(like.dtype))
        return jax.tree.unflatten(self.tree, leaves)


class _Matrix(eqx.Module):
    """It holds no factor: that stays on the host, where these entries find it again."""

    entries: tuple[Array, Array, Array]
    domain: _Space
    image: _Space
    adjoint: bool = eqx.field(static=True, default=False)
    conjugate: bool = eqx.field(static=True, default=False)


class SparseSolver(lx.AbstractLinearSolver):
    """See `sj.sparse.lineax_solver`."""

    engine_options: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def init(self, operator: Any, options: dict[str, Any]) -> _Matrix:
        domain, image = _Space(operator.in_structure()), _Space(operator.out_structure())
        if domain.flat.shape != image.flat.shape:
            raise ValueError(
                f"lineax_solver needs a square operator, but this one takes {domain.flat.size} "
                f"real numbers to {image.flat.size}. For least squares, wrap it in lineax.Normal."
            )
        # lineax differentiates the solve itself. What is concrete stays so, to show its pattern.
        is_traced = lambda x: isinstance(x, jax.core.Tracer)
        frozen = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, operator)
        product = lambda vector: _flat(frozen.mv(domain.restore(vector)))
        derive = jacobian(product, sparse=True, **dict(self.engine_options))
        origin = devices.origin(product, domain.flat.size, domain.flat.dtype)
        return _Matrix(real_entries(derive(origin)), domain, image)

    def compute(self, state: _Matrix, vector: Any, options: dict[str, Any]) -> tuple[Any, ...]:
        turned = lambda tree: jax.tree.map(jnp.conj, tree) if state.conjugate else tree
        b = _flat(turned(vector))[:, None]
        # A singular matrix gives NaN, which lineax reports in its own way.
        x = solve_p.bind(*state.entries, b, transpose=state.adjoint, demand=Demand(None, len(b)))
        return turned(state.domain.restore(x[:, 0])), lx.RESULTS.successful, {}

    def transpose(self, state: _Matrix, options: dict[str, Any]) -> tuple[_Matrix, dict[str, Any]]:
        flags = not state.adjoint, not state.conjugate
        return _Matrix(state.entries, state.image, state.domain, *flags), {}

    def conj(self, state: _Matrix, options: dict[str, Any]) -> tuple[_Matrix, dict[str, Any]]:
        return replace(state, conjugate=not state.conjugate), {}

    def assume_full_rank(self) -> bool:
        return True
