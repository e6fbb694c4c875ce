"""Rotations at the points where the textbook formulas divide by zero."""

import jax.numpy as jnp

import simjac as sj
from validation import case, plain
from validation.collected import collected


def check(name, loss):
    return collected(name, loss, sj.quaternion, plain)


@case
def exp_at_zero():
    """The rotation matrix of the zero rotation vector."""
    loss = lambda quaternion, v, given: jnp.sum(given.C * quaternion.to_matrix(quaternion.exp(v)))
    return check("exp-at-zero", loss)


@case
def log_at_minus_one():
    """The logarithm at the identity, written as (-2, 0, 0, 0)."""
    return check("log-at-minus-one", lambda quaternion, q, given: given.c @ quaternion.log(q))


@case
def from_matrix_half_turn():
    """A half turn about (1, 1, 0), where the trace is -1 and two diagonal entries tie."""

    def loss(quaternion, v, given):
        turned = (jnp.eye(3) + plain.cross_matrix(v)) @ given.R
        return (given.c @ quaternion.from_matrix(turned)) ** 2

    return check("from-matrix-half-turn", loss)


@case
def angle_squared_hessian():
    """The Hessian of the squared rotation angle at the identity."""
    loss = lambda quaternion, v, _: jnp.sum(quaternion.log(quaternion.exp(v)) ** 2)
    return check("angle-squared-hessian", loss)
