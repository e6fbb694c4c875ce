"""First learns from values alone whether there is a derivative, then checks each mode."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from simjac._check_grads.differences import SAFETY, Defect, Estimate, slope
from simjac._check_grads.problem import UNTRACEABLE, Arrays, Problem, as_problem, compiled, flat
from simjac._engine.extend import grad

_MODES = {"rev": "reverse mode", "fwd": "forward mode", "engine": "sj.grad"}
Direction = list[np.ndarray]


def _weighted(f: Callable[[Arrays], Arrays]) -> Callable[[Arrays, Arrays], jax.Array]:
    return lambda x, weights: sum((jnp.vdot(w, y) for w, y in zip(weights, f(x))), jnp.asarray(0))


def _scales(x: jax.Array) -> np.ndarray:
    """How far to move each entry: by the mean size, or less if small, as it may be near a pole."""
    sizes = np.abs(np.asarray(x, np.float64))
    with np.errstate(invalid="ignore"):  # a point that is not finite is refused later
        mean = sizes.mean() or 1.0
        return mean * np.where(sizes == 0, 1, np.sqrt(np.clip(sizes / mean, 1e-4, 1)))


def _is_unavailable(error: Exception) -> bool:
    """Whether JAX says that a mode cannot be used: forward on custom_vjp, reverse on while."""
    return "forward-mode autodiff" in str(error) or "Reverse-mode differentiation" in str(error)


class _Check:
    """The check of one order of derivative."""

    def __init__(self, problem: Problem, order: int, rtol: float | None, seed: int) -> None:
        self.problem, self.order = problem, order
        self.rng = np.random.default_rng([seed, order])
        self.evaluate = compiled(problem.f, problem.point)
        self.values = self.evaluate(problem.point)
        self.groups = np.repeat(np.arange(len(self.values)), [y.size for y in self.values])
        self.eps = max(float(jnp.finfo(a.dtype).eps) for a in (*problem.point, *self.values))
        self.rtol = self.eps**0.5 if rtol is None else rtol
        self.scales = [_scales(x) for x in problem.point]

    def fail(self, where: str, reason: str) -> NoReturn:
        raise AssertionError(f"Derivative of order {self.order} of {where}: {reason}.")

    def output_name(self, index: int) -> str:
        leaf = int(self.groups[index])
        entry = np.unravel_index(index - np.argmax(self.groups == leaf), self.values[leaf].shape)
        return self.problem.outputs[leaf] + (str(list(map(int, entry))) if entry else "")

    def random_direction(self, only: int | None = None) -> Direction:
        def draw(shape: tuple[int, ...]) -> np.ndarray:  # away from 0, so that every entry counts
            return self.rng.choice([-1, 1], shape) * self.rng.uniform(0.5, 1.5, shape)

        return [
            np.asarray(draw(x.shape) * scale * (only in (None, i)))
            for i, (x, scale) in enumerate(zip(self.problem.point, self.scales))
        ]

    def differences(self, label: str, direction: Direction) -> Estimate:
        point = [np.asarray(x) for x in self.problem.point]

        def along(step: float) -> np.ndarray:
            moved = [jnp.asarray((x + step * d).astype(x.dtype)) for x, d in zip(point, direction)]
            try:
                return flat(self.evaluate(moved))
            except (ValueError, jax.errors.JaxRuntimeError):  # f refuses points off its domain
                return np.full(len(self.groups), np.nan)

        # A point close to zero says nothing of the function's scale, so the steps go on up to 1.
        reach = min(1.0, float(np.abs(flat(direction)).max())) or 1.0
        found = slope(along, 1 / (8 * reach), self.groups, self.eps)
        if isinstance(found, Defect):
            self.fail(f"{self.output_name(found.output)} in {label}", found.reason)
        return found

    def slopes(self) -> list[tuple[str, Direction, Estimate]]:
        """Finite differences in each input alone and in all together; fails if f is not smooth."""
        for name, x in zip(self.problem.inputs, self.problem.point):
            if not np.isfinite(flat([x])).all():
                raise ValueError(f"check_grads needs a finite point, but {name} holds NaN or inf.")
        if not (finite := np.isfinite(flat(self.values))).all():
            self.fail(
                self.output_name(int(finite.argmin())),
                "the derivative does not exist: the value itself is NaN or infinite",
            )
        names = self.problem.inputs
        together = names[0] if len(names) == 1 else "all arguments together"
        lines = [(n, self.random_direction(i)) for i, n in enumerate(names) if len(names) > 1]
        u, v = self.random_direction(), self.random_direction()
        lines += [(together, d) for d in (u, v, [a + b / 4 for a, b in zip(u, v)])]
        found = [(label, d, self.differences(label, d)) for label, d in lines]

        a, b, both = (estimate for *_, estimate in found[-3:])
        excess = np.abs(a.value + b.value / 4 - both.value)
        if (nonlinear := excess > SAFETY * (a.error + b.error + both.error)).any():
            self.fail(
                f"{self.output_name(int(nonlinear.argmax()))} in {together}",
                "the derivative does not exist: there is a slope along every line, but the slopes "
                "do not add up linearly, as when eigenvalues tie or an eigenvector flips its sign",
            )
        return found

    def random_weights(self, sizes: np.ndarray) -> Arrays:
        """Weights that bring the outputs' `sizes` to about 1, so that none drowns another."""
        weights = []
        for i, y in enumerate(self.values):
            own, least = sizes[self.groups == i], float(jnp.finfo(y.dtype).tiny) ** 0.5
            size = np.maximum(own, max(self.eps**0.5 * own.max(), least)).reshape(y.shape)
            signs = self.rng.choice([-1, 1], y.shape) * self.rng.uniform(0.5, 1.5, y.shape)
            weights.append(jnp.asarray(signs / size, y.dtype))
        return weights

    def derivative(self, mode: str) -> Callable[..., Arrays] | None:
        """A function of the point and of a tangent or weights; None if f does not allow it."""
        f, point = self.problem.f, self.problem.point
        if mode == "engine" and self.evaluate is f:  # the engine needs to trace f
            return None
        function: Callable[..., Any]
        if mode == "fwd":
            function, example = lambda x, t: jax.jvp(f, (x,), (t,))[1], point
        else:
            function, example = (grad if mode == "engine" else jax.grad)(_weighted(f)), self.values
        try:
            function = compiled(function, point, example)
            function(point, example)
        except (TypeError, ValueError) as error:
            if _is_unavailable(error) or (mode == "engine" and isinstance(error, UNTRACEABLE)):
                return None
            raise
        return function

    def compare(
        self, mode: str, derivative: Callable[..., Arrays], line: tuple[str, Direction, Estimate]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fails on a wrong rule. Returns the mode's slopes and the differences allowed."""
        label, direction, estimate = line
        point, expected = self.problem.point, estimate.value
        allowed = SAFETY * estimate.error + self.rtol * np.abs(expected)
        if mode == "fwd":
            tangent = [jnp.asarray(d, x.dtype) for d, x in zip(direction, point)]
            found, unit = flat(derivative(point, tangent)), 1.0
        else:
            weights = self.random_weights(allowed)
            w, d = flat(weights), flat(direction)
            terms = flat(derivative(point, weights))[d != 0] * d[d != 0]
            found, expected = terms.sum(keepdims=True), (w @ expected)[None]
            allowed = (np.linalg.norm(w * allowed) + SAFETY * self.eps * np.abs(terms).sum())[None]
            unit = w[0] if len(w) == 1 else 1.0
        if (wrong := np.abs(found - expected) > allowed).any():
            i = int(wrong.argmax())
            if sum(x.size for x in point) == 1:  # then show the derivative itself
                unit *= flat(direction)[0]
            single = mode == "fwd" or len(self.groups) == 1
            self.fail(
                f"{self.output_name(i) if single else 'a random sum of the outputs'} in {label}",
                f"wrong rule: the function is smooth here, with slope {expected[i] / unit:.9g} "
                f"± {abs(allowed[i] / unit):.1g}, but {_MODES[mode]} gives {found[i] / unit:.9g}. "
                "Look for a faulty custom_jvp, custom_vjp or elemental, or a stop_gradient",
            )
        return found, allowed

    def run(self, modes: Sequence[str]) -> list[str]:
        """Returns the modes that passed."""
        lines, passed, undefined = self.slopes(), [], []
        for mode in (m for m in _MODES if m in modes):
            if (derivative := self.derivative(mode)) is None:
                continue
            results = [self.compare(mode, derivative, line) for line in lines]
            broken = [n for (n, *_), (s, _) in zip(lines, results) if not np.isfinite(s).all()]
            if not broken:
                passed.append(mode)
            elif mode == "fwd" and "rev" in passed:  # it cannot see the loss, so may refuse alone
                undefined.append("Forward mode gives NaN here; reverse mode is right.")
            else:
                self.fail(
                    f"{', '.join(self.problem.outputs)} in {broken[0]}",
                    f"wrong rule: the function is smooth here, but {_MODES[mode]} gives NaN or "
                    "inf. Look for a sqrt or norm of zero, a where that hides a NaN, or repeated "
                    "eigenvalues (use sj.linalg.matrix_function, spectral_sum or projector)",
                )
            found, allowed = (np.array([np.abs(r[k]).max() for r in results]) for k in (0, 1))
            # A gradient that was wholly lost shows only in how far the values move.
            chord, error = np.max([(np.max(e.chord), e.error.max()) for *_, e in lines], axis=0)
            is_blurred = 0 < chord < 10 * error or np.any(found > 0.1 * allowed)
            if np.all(allowed > 0.1 * found) and is_blurred:
                undefined.append("Rounding hides errors of a tenth here. Check in float64.")
        if not passed:
            raise ValueError(f"None of the modes {tuple(modes)} can differentiate this function.")
        for message in dict.fromkeys(undefined):
            warnings.warn(f"check_grads, order {self.order}: {message}", stacklevel=3)
        return passed

    def next_problem(self, reverse: bool) -> Problem:
        """A random projection of the derivative, as a function to be checked in its turn."""
        f, point = self.problem.f, self.problem.point
        inputs, outputs = self.problem.inputs, self.problem.outputs
        if reverse:
            weights = self.random_weights(np.ones(len(self.groups)))
            names = [f"(gradient in {name})" for name in inputs]
            return Problem(lambda x: jax.grad(_weighted(f))(x, weights), point, inputs, names)
        tangent = [jnp.asarray(d, x.dtype) for d, x in zip(self.random_direction(), point)]
        names = [f"(slope of {name})" for name in outputs]
        return Problem(lambda x: jax.jvp(f, (x,), (tangent,))[1], point, inputs, names)


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    *,
    modes: Sequence[str] = ("rev", "fwd", "engine"),
    rtol: float | None = None,
    seed: int = 0,
) -> None:
    """Checks the derivatives of `f(*args)` against extrapolated finite differences.

    Args:
        f: takes and returns pytrees, real or complex. Leaves that are not floating stay fixed.
        args: a tuple of the arguments.
        order: checks every order up to this one.
        modes: any of JAX's "rev" and "fwd", and "engine" for `sj.grad`. One that `f` does not
            allow, such as "fwd" through a `custom_vjp`, is left out.
        rtol: the relative error allowed beyond that of the differences; by default √ε.
        seed: for the random directions.

    Raises:
        AssertionError: naming the input, the output and the cause: a wrong rule, a jump, a kink,
            or a derivative that does not exist.
    """
    if type(args) not in (tuple, list):
        raise TypeError(
            f"args must be a tuple of f's arguments, but found {type(args).__name__}. Write (x,) "
            "for a single one."
        )
    if not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"order must be a positive integer, but found {order!r}.")
    if not modes or not set(modes) <= set(_MODES):
        raise ValueError(f"modes must be a tuple out of {tuple(_MODES)}, but found {modes!r}.")
    problem = as_problem(f, args)
    for level in range(1, order + 1):
        check = _Check(problem, level, rtol, seed)
        problem = check.next_problem(reverse="rev" in check.run(modes))
