"""What a routine on the host can find wrong, in a form that a callback can return."""

from enum import Enum
from typing import Any

import numpy as np

from simjac._common.refusal import Fault


class ConvergenceError(RuntimeError):
    """`minimize`, `saddle` or `root` did not reach the point that it sought."""


class UndefinedEnergyError(ConvergenceError, ValueError):
    """The way downhill leads to where the energy is not finite."""


class WrongOrderError(ConvergenceError, ValueError):
    """`saddle` is where the number of negative curvatures is not one."""


_ROOTLESS = "found no root: after {:.0f} steps the largest residual is {:.3g}"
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
        "neighbour list that has gone stale inside a jit, or is full and needs a larger capacity=.",
        UndefinedEnergyError,
    )
    CONVEX = (
        _STOPPED + ". There is no saddle of the first order this way: the energy curves downwards "
        "in no direction, as round a minimum. Start nearer the saddle, or give a direction.",
        WrongOrderError,
    )
    HIGHER_ORDER = (
        _STOPPED + ". This is no saddle of the first order: the energy curves downwards in two or "
        "more directions. Start nearer such a saddle, or give a direction.",
        WrongOrderError,
    )
    LOST = (
        _STOPPED + ". It has no saddle this way: it rises without a top, or the particles fly "
        "apart. Start nearer the saddle, or give another direction.",
        ConvergenceError,
    )
    SADDLE_BUDGET = _STOPPED + ". Raise max_steps or start nearer the saddle.", ConvergenceError
    DIRECTION = (
        "the direction is zero or not finite, or is only a free rigid motion or a move of fixed "
        "coordinates. Give one that changes the energy."
    )
    ROOT_START = (
        "the start or its residual is not finite. Look for NaN in a parameter, or a logarithm, "
        "root or division that is outside its domain there."
    )
    NO_ROOT = (
        _ROOTLESS + ", and no step lessens it. The equations may have no solution, or may jump "
        "here. If they have one, start nearer, or change a parameter to its value in stages.",
        ConvergenceError,
    )
    RUNAWAY = (
        _ROOTLESS + ", and the unknowns grow without end. The residual at best fades away there.",
        ConvergenceError,
    )
    ROOT_BUDGET = _ROOTLESS + ". Raise max_steps or start nearer, if it has one.", ConvergenceError
    ROOT_UNDEFINED = (
        _ROOTLESS + ". Just beyond that the residual or its Jacobian is not finite. Look for a "
        "logarithm or root that leaves its domain.",
        UndefinedEnergyError,
    )
    IRREGULAR = (
        "the Jacobian at the root is singular, as at a double root or among many solutions, or it "
        "disagrees with differences of the residual. Hold any free motion with `fixed`, and check "
        "any custom derivative or stop_gradient."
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
