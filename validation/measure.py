"""Runs a case, and judges each of its checks."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import simjac as sj
from validation.checks import Case, Derivative, Sweep, Value

GAPS = (0.0, *np.logspace(-16, -1, 31).tolist())


@dataclass
class Outcome:
    """One way of getting the answer.

    `status` is right, wrong, nan, error, or jumps: the derivative has the true value, but the
    function that it was taken of is not continuous.
    """

    status: str
    shown: float = np.nan  # the number for the table
    error: float = np.nan  # the largest, relative to the largest true entry
    message: str = ""


@dataclass
class Row:
    """The result of one check. Derivatives are shown along one fixed, generic direction."""

    name: str
    description: str
    passed: bool
    truth: float | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    steps: list[float] = field(default_factory=list)  # relative to the largest input
    step_errors: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    gap_errors: dict[str, list[float]] = field(default_factory=dict)


def run(case: Case) -> list[Row]:
    """One row for each check. A case that raises fails, and does not stop the others."""
    try:
        built = case.build()
        checks = built if isinstance(built, dict) else {"": built}
        if not checks:
            raise ValueError("The case returned no check.")
        return [
            _measure(f"{case.name}/{label}" if label else case.name, case.description, check)
            for label, check in checks.items()
        ]
    except Exception as error:
        return [Row(case.name, case.description, False, outcomes={"simjac": _failure(error)})]


def _failure(error: Exception) -> Outcome:
    return Outcome("error", message=f"{type(error).__name__}: {error}")


def _measure(name: str, description: str, check: Any) -> Row:
    if isinstance(check, Value):
        return _measure_value(name, description, check)
    if isinstance(check, Sweep):
        return _measure_sweep(name, description, check)
    if isinstance(check, Derivative):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sj.linalg.DegeneracyWarning)
            return _measure_derivative(name, description, check)
    raise TypeError(f"A case must return a Derivative, Sweep or Value, but found {check!r}.")


def _relative_error(found: Any, truth: Any) -> float:
    return float(np.max(np.abs(found - truth)) / (np.max(np.abs(truth)) or 1))


def _measure_value(name: str, description: str, check: Value) -> Row:
    computed, expected = np.asarray(check.computed) * 1.0, np.asarray(check.expected) * 1.0
    if expected.ndim and computed.shape != expected.shape:
        raise ValueError(f"Computed the shape {computed.shape}, but expected {expected.shape}.")
    expected = np.broadcast_to(expected, computed.shape)
    excess = np.abs(computed - expected) - check.atol - check.rtol * np.abs(expected)
    worst, passed = np.argmax(excess), bool(np.all(excess <= 0))
    error = _relative_error(computed, expected)
    outcome = Outcome("right" if passed else "wrong", float(computed.flat[worst].real), error)
    return Row(name, description, passed, float(expected.flat[worst].real), {"simjac": outcome})


def _along(derivative: Any, probe: np.ndarray) -> float:
    return float(np.sum(np.asarray(derivative) * probe).real)


def _measure_sweep(name: str, description: str, check: Sweep) -> Row:
    """Each outcome has its worst error at any gap, and shows its result at the first."""
    ours, jaxs = (sj.grad, jax.grad) if check.order == 1 else (sj.hessian, jax.hessian)
    tolerance = 1e-8 if check.order == 1 else 1e-6
    points = [jnp.asarray(check.at(gap)) for gap in GAPS]
    swept = lambda derivative: [np.asarray(derivative(x)) for x in points]
    truths = swept(jax.jit(jaxs(check.reference)))
    probe = np.random.default_rng(0).uniform(-1, 1, truths[0].shape)
    row = Row(name, description, False, _along(truths[0], probe), gaps=list(GAPS))
    for key, derive in (("engine", ours), ("plain", jaxs)):
        found = swept(jax.jit(derive(check.written)))
        errors = row.gap_errors[key] = list(map(_relative_error, found, truths))
        worst = float(np.fmax.reduce(errors))
        status = "wrong" if worst > tolerance else "nan" if np.isnan(errors).any() else "right"
        row.outcomes[key] = Outcome(status, _along(found[0], probe), worst)
    row.passed = row.outcomes["engine"].status == "right"
    return row


def _measure_derivative(name: str, description: str, check: Derivative) -> Row:
    x = jnp.asarray(check.at)
    tolerance = 1e-8 if jnp.finfo(x.dtype).bits == 64 else 1e-4
    truth = None if check.truth is None else np.asarray(check.truth)
    real, imaginary = np.random.default_rng(0).uniform(-1, 1, (2, *x.shape))
    probe = real + 1j * imaginary if jnp.iscomplexobj(x) else real
    direction = None if check.direction is None else jnp.asarray(check.direction, x.dtype)

    def with_jax(f: Callable[[Any], Any]) -> Any:
        if direction is None:
            return jax.jit(jax.grad(f))(x)
        return jax.jit(lambda x: jax.jvp(jax.grad(f), (x,), (direction,))[1])(x)

    def with_engine(f: Callable[[Any], Any]) -> Any:
        if direction is None:
            return sj.grad(f)(x)
        return np.tensordot(sj.hessian(f)(x), direction, x.ndim)

    def judge(differentiate: Callable[..., Any], f: Callable[[Any], Any]) -> Outcome:
        try:
            found = np.asarray(differentiate(f))
        except Exception as error:
            return _failure(error)
        if not np.all(np.isfinite(found)):
            return Outcome("nan")
        if truth is None or found.shape != truth.shape:
            return Outcome("wrong", _along(found, probe))
        error = _relative_error(found, truth)
        return Outcome("right" if error <= tolerance else "wrong", _along(found, probe), error)

    def acceptable(outcome: Outcome) -> bool:
        refused = outcome.status == "nan" or outcome.message.startswith("ValueError")
        return outcome.status == "right" or (refused and (truth is None or check.may_refuse))

    outcomes = {"simjac": judge(with_jax, check.ours), "engine": judge(with_engine, check.ours)}
    passed = all(map(acceptable, outcomes.values()))
    if check.plain is not None:
        outcomes["plain"] = judge(with_jax, check.plain)
    function = jax.jit(check.ours)
    if check.value is not None:
        value = float(function(x))
        right = abs(value - check.value) <= tolerance * max(abs(check.value), 1)
        message = "" if right else f"The value is {value}, and should be {check.value}."
        outcomes["value"] = Outcome("right" if right else "wrong", value, message=message)
        passed &= right

    row = Row(name, description, passed, None if truth is None else _along(truth, probe), outcomes)
    steps = np.logspace(-1, -12 if tolerance < 1e-6 else -6, 12)
    differences = partial(_difference, x=np.asarray(x), probe=probe, direction=direction)
    estimates = np.array([differences(function, step) for step in steps])
    if row.truth is None:
        outcomes["differences"] = Outcome("wrong", float(estimates[len(steps) // 2]))
        return row

    # The table shows the differences at their best step.
    errors = np.abs(estimates - row.truth) / (abs(row.truth) or 1)
    best = int(np.argmin(np.nan_to_num(errors, nan=np.inf)))
    status = "right" if errors[best] <= tolerance**0.5 else "wrong"
    outcomes["differences"] = Outcome(status, float(estimates[best]), float(errors[best]))
    row.steps, row.step_errors = steps.tolist(), errors.tolist()
    if check.plain is not None and status == outcomes["plain"].status == "right":
        own = differences(jax.jit(check.plain), steps[best])
        if abs(own - row.truth) > 0.1 * (abs(row.truth) or 1):
            outcomes["plain"] = Outcome("jumps", own, message=f"Its own differences give {own}.")
    return row


def _difference(
    f: Callable[[Any], Any], step: float, x: np.ndarray, probe: np.ndarray, direction: Any
) -> float:
    """A central difference of values alone: along the probe, and along the direction if any."""
    h = step * (float(np.max(np.abs(x))) or 1.0)

    def slope(at: np.ndarray) -> float:
        ahead, behind = (float(f((at + s * probe).astype(x.dtype))) for s in (h, -h))
        return (ahead - behind) / (2 * h)

    if direction is None:
        return slope(x)
    return (slope(x + h * np.asarray(direction)) - slope(x - h * np.asarray(direction))) / (2 * h)
