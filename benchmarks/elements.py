"""The main workloads taken apart by hand, for the peers that must be given the element.

An element function takes a math module (`casadi` or `jax.numpy`), a list of unknowns and a list of
parameters, and returns a list of scalars.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from benchmarks import workloads


class Elements(NamedTuple):
    """Element e reads `x.ravel()[columns[e]]`, and adds sign * its results into rows[e]."""

    function: Callable
    columns: np.ndarray
    placements: list[tuple[int, np.ndarray]]
    parameters: np.ndarray

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of each entry of each block, for one placement after another."""
        rows = np.stack([rows for _, rows in self.placements])[..., None]
        return tuple(each.ravel() for each in np.broadcast_arrays(rows, self.columns[:, None]))

    def assemble(self, blocks: np.ndarray) -> scipy.sparse.coo_array:
        data = np.stack([sign * blocks for sign, _ in self.placements])
        return scipy.sparse.coo_array((data.ravel(), self.coordinates()))


def _dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _cross(a, b):
    return [a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)]


def _minus(a, b):
    return [p - q for p, q in zip(a, b)]


def _roe_flux(m, u, _):
    def primitive(q):
        v = [each / q[0] for each in q[1:4]]
        p = 0.4 * (q[4] - 0.5 * q[0] * _dot(v, v))
        h = (q[4] + p) / q[0]
        return v, p, h, [q[1], q[1] * v[0] + p, q[1] * v[1], q[1] * v[2], q[1] * h]

    (vl, pl, hl, fl), (vr, pr, hr, fr) = primitive(u[:5]), primitive(u[5:])
    sl, sr = m.sqrt(u[0]), m.sqrt(u[5])
    *v, h = [(sl * a + sr * b) / (sl + sr) for a, b in zip([*vl, hl], [*vr, hr])]
    rho, kinetic, dp, dv = sl * sr, 0.5 * _dot(v, v), pr - pl, _minus(vr, vl)
    c2 = 0.4 * (h - kinetic)
    c = m.sqrt(c2)
    left = m.fabs(v[0] - c) * (dp - rho * c * dv[0]) / (2 * c2)
    right = m.fabs(v[0] + c) * (dp + rho * c * dv[0]) / (2 * c2)
    entropy = m.fabs(v[0]) * (u[5] - u[0] - dp / c2)
    shear = [0, *(m.fabs(v[0]) * rho * each for each in dv[1:])]
    total, wave = left + entropy + right, (right - left) * c
    energy = (left + right) * h + wave * v[0] + entropy * kinetic + _dot(shear, v)
    momentum = [total * a + b for a, b in zip(v, [wave, *shear[1:]])]
    return [0.5 * (a + b - d) for a, b, d in zip(fl, fr, [total, *momentum, energy])]


def _reaction(m, x, _):
    u, v = x[0], x[5]
    return [
        1 + u * u * v - 4.4 * u + 10 * (sum(x[1:5]) - 4 * u),
        3.4 * u - u * u * v + 10 * (sum(x[6:]) - 4 * v),
    ]


def _pair(m, x, _):
    d = _minus(x[:3], x[3:])
    s6 = (1 / _dot(d, d)) ** 3
    return [4 * s6 * (s6 - 1)]


def _body_pair(m, x, _):
    def sites(body):
        w, u = body[3], body[4:]
        for v in workloads.SITES.tolist():
            scale, along, across = w * w - _dot(u, u), 2 * _dot(u, v), _cross(u, v)
            yield [body[k] + scale * v[k] + along * u[k] + 2 * w * across[k] for k in range(3)]

    first, second = list(sites(x[:7])), list(sites(x[7:]))
    gaps = [_minus(a, b) for a in first for b in second]
    wells = [m.exp(-2 * (m.sqrt(_dot(d, d)) - 1)) for d in gaps]
    return [sum(well * (well - 2) for well in wells)]


def _tetrahedron(m, x, inverse):
    edges = [[x[3 * node + k] - x[k] for node in (1, 2, 3)] for k in range(3)]
    grad = [[_dot(inverse[3 * row : 3 * row + 3], edge) for edge in edges] for row in range(3)]
    log_j = m.log(_dot(grad[0], _cross(grad[1], grad[2])))
    return [0.5 * (sum(_dot(row, row) for row in grad) - 3) - log_j + log_j**2]


def take_apart(name: str, x: np.ndarray) -> Elements:
    at = np.arange(x.size).reshape(x.shape)

    def elements(function, columns, placements=None, parameters=None):
        columns = columns.reshape(len(columns), -1)
        parameters = np.zeros((len(columns), 0)) if parameters is None else parameters
        return Elements(function, columns, placements or [(1, columns)], parameters)

    if name == "roe_batch":
        return elements(_roe_flux, at, [(1, np.arange(5 * len(x)).reshape(-1, 5))])
    if name == "euler":
        following = np.roll(at, -1, axis=0)
        return elements(_roe_flux, np.hstack([at, following]), [(1, at), (-1, following)])
    if name == "brusselator":
        stencil = np.stack([at, *(np.roll(at, s, axis) for s in (1, -1) for axis in (1, 2))], 1)
        return elements(_reaction, stencil.reshape(10, -1).T, [(1, at.reshape(2, -1).T)])
    if name == "lennard_jones":
        return elements(_pair, at[workloads.near_pairs(x, 2.5)])
    if name == "rigid_bodies":
        return elements(_body_pair, at[workloads.near_pairs(x[:, :3], 2.25)])
    rest, cells = np.round(x), workloads.tetrahedra(round(len(x) ** (1 / 3)))
    inverse = np.linalg.inv(rest[cells[:, 1:]] - rest[cells[:, :1]])
    return elements(_tetrahedron, at[cells], parameters=inverse.reshape(-1, 9))
