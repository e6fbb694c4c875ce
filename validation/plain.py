"""simjac's functions as they are usually written in plain JAX, to show how those fail."""

import jax.numpy as jnp


def eigh(a, b=None):
    if b is None:
        return jnp.linalg.eigh(a)
    inverse = jnp.linalg.inv(jnp.linalg.cholesky(b))
    w, u = jnp.linalg.eigh(inverse @ a @ inverse.conj().T)
    return w, inverse.conj().T @ u


def matrix_function(f, a):
    w, v = eigh(a)
    return (v * f(w)) @ v.conj().T


def spectral_sum(f, a, b=None):
    return jnp.sum(f(eigh(a, b)[0]))


def projector(a, start, stop, b=None):
    v = eigh(a, b)[1][:, start:stop]
    return v @ v.conj().T


def polar(x):
    u, s, vh = jnp.linalg.svd(x, full_matrices=False)
    return u @ vh, (vh.conj().T * s) @ vh


def exp(rotvec):
    angle = jnp.linalg.norm(rotvec)
    return jnp.append(jnp.cos(angle / 2), jnp.sin(angle / 2) * rotvec / angle)


def log(q):
    q = jnp.where(q[0] < 0, -q, q)
    sine = jnp.linalg.norm(q[1:])
    return 2 * jnp.arctan2(sine, q[0]) * q[1:] / sine


def cross_matrix(v):
    return jnp.cross(jnp.eye(3), v)


def to_matrix(q):
    q = q / jnp.linalg.norm(q)
    cross = cross_matrix(q[1:])
    return jnp.eye(3) + 2 * q[0] * cross + 2 * cross @ cross


def from_matrix(r):
    """Takes the largest row of 4 q q^T."""
    trace = jnp.trace(r)
    axial = jnp.array([r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]])
    rest = r + r.T + (1 - trace) * jnp.eye(3)
    outer = jnp.block([[1 + trace, axial], [axial[:, None], rest]])
    row = outer[jnp.argmax(jnp.diag(outer))]
    return row / jnp.linalg.norm(row)
