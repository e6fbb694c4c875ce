"""A rule of one's own for a sparse matrix, whose backward pass is naturally dense.

The cotangent of A in x = A⁻¹ b is the outer product −(A⁻ᵀ x̄) xᵀ, which is 3 × 3. JAX wants one
number for each of the 5 stored entries instead, and one call of `restrict` gives them.
"""

import jax
import jax.numpy as jnp
from jax.experimental import sparse

import simjac as sj


def solver(finish):
    @jax.custom_vjp
    def solve(a, b):
        return jnp.linalg.solve(a.todense(), b)

    def forward(a, b):
        x = solve(a, b)
        return x, (a, x)

    def backward(saved, x_bar):
        a, x = saved
        b_bar = jnp.linalg.solve(a.todense().T, x_bar)
        return finish(-jnp.outer(b_bar, x), a), b_bar

    solve.defvjp(forward, backward)
    return solve


a = sparse.BCOO.fromdense(jnp.array([[2.0, 0, 1], [0, 4, 0], [1, 0, 1]]))
b = jnp.array([1.0, 2, 3])

try:
    sparse.grad(lambda a: solver(lambda a_bar, a: a_bar)(a, b).sum())(a)
except (TypeError, ValueError) as error:
    print(f"With the dense cotangent: {type(error).__name__}: {str(error).splitlines()[0]}")

gradient = sj.grad(lambda a: solver(sj.sparse.restrict)(a, b).sum())(a)
print(f"With restrict: {gradient}")
print(gradient.todense())
