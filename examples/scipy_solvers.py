"""Feeds sparse Hessians and Jacobians to scipy.optimize and solve_ivp.

A field between -1 and 1 has a double-well energy, and a cost for its slope. Its minimum is a kink.
SciPy finds that twice: by a trust-region method, and by following the stiff flow downhill.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.optimize

import simjac as sj

jax.config.update("jax_enable_x64", True)

WIDTH, POINTS = 0.1, 1000
SPACING = 2 / (POINTS + 1)
grid = np.linspace(-1, 1, POINTS + 2)[1:-1]


def energy(u):
    slope = jnp.diff(u, prepend=-1.0, append=1.0) / SPACING
    return jnp.sum((WIDTH * slope) ** 2) / 2 + jnp.sum((1 - u**2) ** 2) / 4


def velocity(t, u):
    return -jax.grad(energy)(u)


# Each is compiled once. The pattern never changes, so to_scipy only copies the values.
hessian = jax.jit(sj.hessian(energy, sparse=True))
jacobian = jax.jit(sj.jacobian(velocity, argnums=1, sparse=True))

minimum = scipy.optimize.minimize(
    jax.jit(sj.value_and_grad(energy)),
    grid,
    method="trust-constr",
    jac=True,
    hess=lambda u: sj.sparse.to_scipy(hessian(u)),
)
flow = scipy.integrate.solve_ivp(
    jax.jit(velocity),
    (0, 30),
    grid,
    method="BDF",
    jac=lambda t, u: sj.sparse.to_scipy(jacobian(float(t), u)),
    rtol=1e-6,
)

kink = np.tanh(grid / (np.sqrt(2) * WIDTH))
print(f"minimize: {minimum.nhev} Hessians, {np.abs(minimum.x - kink).max():.1e} from the kink")
print(f"solve_ivp: {flow.njev} Jacobians, {np.abs(flow.y[:, -1] - kink).max():.1e} from the kink")
