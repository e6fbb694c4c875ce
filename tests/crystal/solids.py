"""Small crystals. Sharing them lets the tests share compiled programs."""

import itertools

import numpy as np

from simjac.energies import lennard_jones

ONE, FCC, REACH = np.zeros((1, 3)), 0.8 * (1 - np.eye(3)), 1.9
Q = np.array([[0.1, 0.2, 0.3], [0.5, 0, 0.5], [0, 0, 0]])
SHEAR = np.array([[1, 0, 0], [7, 0, 1], [-4, 1, 3]])  # the same lattice, left-handed


def argon(x, cell, epsilon=1.0, sigma=1.0, *, neighbor):
    return lennard_jones(x, epsilon, sigma, cell=cell, neighbor=neighbor, cutoff=REACH * sigma)


def images(reach):
    return np.array(list(itertools.product(range(-reach, reach + 1), repeat=3)))


def plain_argon(x, cell):
    """By brute force in NumPy, for atoms in or near a compact cell."""
    square = np.sum((x[:, None, None] - x[None, :, None] + images(4) @ cell) ** 2, axis=-1)
    square = square[square > 0]
    t = np.clip((REACH**2 - square) / (0.36 * REACH**2), 0, 1)
    return np.sum(2 * (square**-6 - square**-3) * t * t * (3 - 2 * t))


def by_strain(f, h=1e-5):
    """Central differences of f(1 + strain), for Voigt's six strains along the last axis."""
    slopes = []
    for a, b in zip([0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]):
        strain = np.zeros((3, 3))
        strain[a, b] += h / 2
        strain[b, a] += h / 2
        slopes.append((f(np.eye(3) + strain) - f(np.eye(3) - strain)) / (2 * h))
    return np.stack(slopes, axis=-1)


def voigt(tensor):
    return np.asarray(tensor)[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
