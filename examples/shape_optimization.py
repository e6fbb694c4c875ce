"""Reshapes a charged, tumbling cube so that one corner arrives at a target.

The gradient runs back through the whole trajectory. It starts at a spherical top, where principal
axes have no derivative.

    python shape_optimization.py [--output FOLDER]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import simjac as sj

jax.config.update("jax_enable_x64", True)

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--output", type=Path, default=Path("output"))
output = parser.parse_args().output

CUBE = np.indices((2, 2, 2)).reshape(3, 8).T - 0.5
CHARGES = np.array([1.0, -0.5, 0.3, 0.0, -0.7, 0.2, 0.4, -0.7])
START = sj.rigid.RigidBody(np.zeros((1, 3)), np.array([[1.0, 0, 0, 0]]))
SPIN, TARGET = np.array([[1.0, 2.0, -1.5]]), np.array([0.5, 0.2, 0.7])


def miss(others):
    """Corner 0 stays as it is, so only the inertia and the dipole can steer it."""
    points = jnp.vstack([CUBE[:1], others.reshape(7, 3)])
    energy = lambda body: -CHARGES @ sj.rigid.transform(body, points)[0, :, 2]
    run = sj.simulate.nve(energy, START, points, 1.0, 0.0, SPIN, 0.01, 400, record_every=4)
    path = sj.rigid.transform(run.trajectory.body, points)[:, 0, 0]
    return jnp.sum((path[-1] - TARGET) ** 2), (path, run.trajectory)


evaluate = jax.jit(jax.value_and_grad(miss, has_aux=True))


def objective(others):
    (loss, _), gradient = evaluate(others)
    return float(loss), np.asarray(gradient)


first = CUBE[1:].ravel()
bounds = [(a - 0.3, a + 0.3) for a in first]
best = scipy.optimize.minimize(objective, first, jac=True, bounds=bounds, tol=1e-14).x

_, (paths, drift) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for label, shape, style in (("cube", first, ":"), ("optimised", best, "-")):
    (loss, (path, trajectory)), _ = evaluate(shape)
    print(f"{label}: misses the target by {np.sqrt(loss):.2e}")
    for axis, name in enumerate("xyz"):
        paths.plot(trajectory.time, path[:, axis], f"C{axis}{style}", label=f"{name}, {label}")
paths.scatter(np.full(3, trajectory.time[-1]), TARGET, c=["C0", "C1", "C2"], marker="x")
paths.set(xlabel="time", ylabel="position of the corner")
paths.legend(ncols=2, fontsize="x-small")
output.mkdir(parents=True, exist_ok=True)
sj.plot.energy_drift(trajectory.energy, trajectory.time, ax=drift, path=output / "shape.png")
