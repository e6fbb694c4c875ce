"""Raises a membrane's second frequency, a repeated one, by moving its mass about.

A repeated eigenvalue has no gradient. But the shortfall of all the eigenvalues from the second on,
below a target just above them, is a symmetric function of the cluster, and has one.

    python membrane.py [--stiffness K.mtx --mass M.mtx] [--output FOLDER]
"""

import argparse
import io
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
import scipy.sparse
from jax.experimental.sparse import BCOO
from matplotlib.figure import Figure
from scipy.optimize import brentq

import simjac as sj

jax.config.update("jax_enable_x64", True)

LIGHTEST, HEAVIEST = 0.4, 2.5  # the bounds on the density, relative to the start


def square_membrane(elements):
    """K and M of the unit square with fixed edges, in bilinear elements."""
    band = lambda *row: scipy.sparse.diags_array(row, offsets=[-1, 0, 1], shape=(elements - 1,) * 2)
    k, m = band(-1.0, 2.0, -1.0) * elements, band(1.0, 4.0, 1.0) / (6 * elements)
    return scipy.sparse.kron(k, m) + scipy.sparse.kron(m, k), scipy.sparse.kron(m, m)


def read_matrix(path):
    """From Matrix Market, or from an npz file of SciPy's `save_npz` or with one dense array."""
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                if len(archive) == 1:
                    return scipy.sparse.coo_array(*archive.values())
            return scipy.sparse.load_npz(path)
        if path.suffix.lower() in (".gz", ".bz2"):
            return scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False))
        raw = path.read_bytes()
        encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        lines = [" ".join(line.split()) for line in raw.decode(encoding, "replace").splitlines()]
        for number, line in enumerate(lines, 1):
            # SciPy would read 1,5 or 1.0D+3 only as far as it is a number.
            if not line.startswith("%") and line.strip("0123456789.eE+- "):
                raise ValueError(f"line {number} has more than plain numbers: {line[:60]!r}")
        text = "".join(f"{line}\n" for line in lines if line)
        return scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False))
    except Exception as error:
        raise ValueError(f"Cannot read {path} as Matrix Market or npz: {error}") from None


def optimise(stiffness, mass, modes, steps):
    """Returns the density at each unknown, and the frequencies at each step."""
    stiffness, mass = sj.sparse.from_scipy(stiffness), sj.sparse.from_scipy(mass)
    rows, columns = mass.indices.T
    share = sj.sparse.to_scipy(mass).diagonal().real

    def shortfall(density, headroom):
        data = mass.data * jnp.sqrt(density[rows] * density[columns])
        moved = BCOO((data, mass.indices), shape=mass.shape)
        w, _ = sj.linalg.eigsh(stiffness, modes, moved, which="SA")
        target = jax.lax.stop_gradient(w[1]) * (1 + headroom)
        return jnp.sum(jnp.maximum(1 - w[1:] / target, 0) ** 2), w

    def feasible(density):
        """The nearest density within the bounds that keeps the trace of M."""
        bounded = lambda offset: np.clip(density + offset, LIGHTEST, HEAVIEST)
        return bounded(brentq(lambda offset: share @ (bounded(offset) - 1), -HEAVIEST, HEAVIEST))

    # One call outside jit, so that a fault in the matrices gives a plain error.
    w, _ = sj.linalg.eigsh(stiffness, modes, mass, which="SA")
    if w[1] <= 1e-10 * w[-1] or w[0] > (1 - 1e-10) * w[1]:
        raise ValueError("The second frequency is zero, or equals the first. Fix the structure.")
    gradient = jax.jit(jax.grad(shortfall, has_aux=True))
    density, history = np.ones(len(share)), []
    for pace in np.geomspace(0.3, 0.02, steps + 1):
        slope, w = map(np.asarray, gradient(density, pace / 2))
        if np.isnan(slope).any():
            raise ValueError(f"The cluster at the second frequency outgrows --modes {modes}.")
        history.append(np.sqrt(np.maximum(w, 0)))
        if len(history) <= steps:
            density = feasible(density - pace * slope / share / np.abs(slope / share).max())
    return density, np.array(history)


def plot(density, history, side, path):
    figure = Figure((8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for mode, (frequency, style) in enumerate(zip(history.T, ("-", "-", "--", "-")), 1):
        left.plot(frequency, style, label=f"mode {mode}")
    left.legend(fontsize="small")
    left.set(xlabel="step", ylabel="angular frequency", title="The lowest modes")
    if side is None:
        right.plot(density, ".")
        right.set(xlabel="unknown", title="Relative density")
    else:
        figure.colorbar(right.imshow(density.reshape(side, side), extent=(0, 1, 0, 1)))
        right.set(title="Relative density")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stiffness", type=Path, help="K, as a Matrix Market or npz file")
    parser.add_argument("--mass", type=Path, help="M, likewise")
    parser.add_argument("--elements", type=int, default=24, help="along a side, without files")
    parser.add_argument("--modes", type=int, default=6, help="how many to follow")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()
    if (options.stiffness is None) != (options.mass is None):
        parser.error("give both --stiffness and --mass, or neither")
    if options.elements < 4 or options.modes < 2 or options.steps < 0:
        parser.error(
            "needs --elements of 4 or more, --modes of 2 or more, and --steps of 0 or more"
        )

    try:
        if options.stiffness is None:
            side, matrices = options.elements - 1, square_membrane(options.elements)
        else:
            side, matrices = None, [read_matrix(options.stiffness), read_matrix(options.mass)]
        modes = min(options.modes, matrices[0].shape[0])
        density, history = optimise(*matrices, modes, options.steps)
    except (ValueError, RuntimeError) as error:
        sys.exit(str(error))

    for label, frequencies in (("before", history[0]), ("after", history[-1])):
        print(f"Frequencies {label}:", " ".join(f"{x:.6g}" for x in frequencies))
    print(f"The second rose by {history[-1, 1] / history[0, 1] - 1:.1%}.")
    options.output.mkdir(parents=True, exist_ok=True)
    np.save(options.output / "membrane-density.npy", density)
    plot(density, history, side, options.output / "membrane.png")


if __name__ == "__main__":
    main()
