"""JAX's own transformations round a derivative. Each task takes the library that gives that."""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.fields import Problem


def _vector(problem: Problem) -> jax.Array:
    return jnp.asarray(np.random.default_rng(2).normal(size=problem.x.shape), problem.x.dtype)


def product(library: ModuleType, problem: Problem) -> Callable:
    """As in Newton-Krylov."""
    gradient, v = library.grad(problem.f), _vector(problem)
    return lambda x: jax.jvp(gradient, (x,), (v,))[1]


def force_loss(library: ModuleType, problem: Problem) -> Callable:
    """As in force matching."""
    gradient, target = library.grad(problem.f), _vector(problem)
    return jax.grad(lambda x: jnp.sum((gradient(x) - target) ** 2))


def hessian_loss(library: ModuleType, problem: Problem) -> Callable:
    """The loss is (vᵀHv)², which reads every entry, and which JAX can check with no matrix."""
    v = _vector(problem)
    if library is jax:
        return jax.grad(lambda x: jnp.vdot(v, product(jax, problem)(x)) ** 2)
    hessian = library.hessian(problem.f, sparse=True)
    weights = v.ravel()[hessian(problem.x).indices].prod(1)
    # The square keeps the Hessian itself in the work, as any real loss does.
    return jax.grad(lambda x: (hessian(x).data @ weights) ** 2)


TASKS = {task.__name__: task for task in (product, force_loss, hessian_loss)}
