"""What a routine on the host can find wrong, in a form that a callback can return."""

from enum import Enum
from typing import Any

import numpy as np

from simjac._common.refusal import Fault


class ConvergenceError(RuntimeError):
    """`minimize` did not reach a minimum."""


class UndefinedEnergyError(ConvergenceError, ValueError):
    """The way downhill leads to where the energy is not finite."""


_STOPPED = "did not converge: after {:.0f} steps the energy is {:.6g} and the largest force {:.3g}"
ANGLE_REMEDY = (
    "This happens where a formula is singular though the energy is smooth, as an angle from arccos "
    "or arctan2 is at 180°. Write that term in the cosine, as k (1 + cos θ) for a straight angle, "
    "and check any custom derivative or stop_gradient, and that the units suit the type."
)


class Failure(Enum):
    """What a routine on the host can find wrong."""

    COORDINATES = "the coordinates hold NaN or infinity, or a quaternion is zero."
    OVERLAP = (
        "atoms {:.0f} and {:.0f} overlap (they are {:.3g} apart), so the energy or its derivatives "
        "are not finite, or far from stationary. Move them apart, or remove the duplicate."
    )
    BODIES_OVERLAP = OVERLAP.replace("atoms", "bodies")
    NOT_FINITE = (
        "the energy or its derivatives are not finite. Look for overlapping atoms or sites, NaN in "
        "a parameter, a square root or division at zero distance, an angle from arccos or arctan2 "
        "at exactly 180° (write it in the cosine), a stale neighbour list, or units in which the "
        "energy's formula leaves the range of the type."
    )
    MOVING = (
        "this is not a stationary point, so it has no normal modes: particle {:.0f} feels a force "
        "or torque of {:.3g}. Call minimize first, with the same energy, or raise tol."
    )
    DISAGREES = "the Hessian of the energy disagrees with its own forces at particle {:.0f}. " + (
        ANGLE_REMEDY
    )
    UNRESOLVED = (
        "the forces are not smooth on the scale of the coordinates' rounding, {:.3g}. Move the "
        "system nearer the origin or use float64, and check that the energy has no kink here."
    )
    MASSLESS = (
        "the energy turns body {:.0f} about an axis round which its masses have no inertia, as "
        "they lie on a line or at one point. Give the other sites mass, or pass radius=."
    )
    FAINT = (
        "the energy varies, but its forces or their slopes are zero, or too small for their type "
        "to hold. Use units in which they are nearer 1, or float64."
    )
    BUDGET = _STOPPED + ". Raise max_steps or start nearer, if it has a minimum.", ConvergenceError
    UNBOUNDED = (
        _STOPPED + ". It has no minimum this way: it falls without end, or the particles collapse "
        "or fly apart.",
        ConvergenceError,
    )
    KINK = (
        _STOPPED + ". The forces turn round there without passing through zero, as at a kink or an "
        "unsmoothed cutoff. Smooth the energy.",
        ConvergenceError,
    )
    JUMP = (
        _STOPPED + ". The energy rises where its forces say that it falls, as at a jump, an "
        "unshifted cutoff or a wrong custom derivative. Make the two agree.",
        ConvergenceError,
    )
    UNDEFINED = (
        _STOPPED + ". Just downhill of that the energy or its derivatives are not finite. Look for "
        "a logarithm or root that leaves its domain, units that leave the range of the type, or a "
        "neighbour list that has gone stale inside a jit.",
        UndefinedEnergyError,
    )

    def __init__(self, message: str, error: type[Exception] = ValueError) -> None:
        self.message, self.error = message, error


def failure_faults(code: Any, details: Any) -> list[Fault]:
    """The inverse of `encoded`."""
    return [
        Fault(code == 1 + k, failure.message, tuple(details), failure.error)
        for k, failure in enumerate(Failure)
    ]


class Refusal(Exception):
    """Ends a routine on the host. `details` fill the braces of the failure's message."""

    def __init__(self, failure: Failure, *details: Any) -> None:
        self.failure, self.details = failure, details


def encoded(refusal: Refusal | None, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """As arrays of a fixed shape, which a callback can return."""
    details = np.zeros(3, dtype)
    if refusal is None:
        return np.zeros((), np.int32), details
    details[: len(refusal.details)] = refusal.details
    return np.asarray(1 + list(Failure).index(refusal.failure), np.int32), details
