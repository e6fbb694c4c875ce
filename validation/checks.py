"""What a case is made of, and how the cases are found."""

import importlib
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Derivative:
    """A scalar function of one array, whose derivative is known.

    Attributes:
        ours: the function, written with simjac.
        at: the argument. Its precision sets the tolerance: 1e-8, or 1e-4 in float32.
        truth: what `jax.grad` should give, or None if there is no derivative, in which case only
            NaN or a ValueError passes.
        plain: the function in plain JAX. Its result is shown, and never decides the verdict.
        value: the true value of the function, if it is known.
        direction: makes `truth` the Hessian applied to this array.
        may_refuse: NaN passes too, so only a finite wrong answer fails.
    """

    ours: Callable[[Any], Any]
    at: Any
    truth: Any
    plain: Callable[[Any], Any] | None = None
    value: float | None = None
    direction: Any = None
    may_refuse: bool = False


@dataclass(frozen=True)
class Value:
    """Numbers that must each be within `atol + rtol * abs(expected)` of reference figures."""

    computed: Any
    expected: Any
    rtol: float = 1e-8
    atol: float = 0.0


@dataclass(frozen=True)
class Sweep:
    """A scalar function in plain JAX, whose derivative by the engine is right at every gap.

    Attributes:
        written: the function, which decomposes a matrix.
        reference: the same function with no decomposition. JAX's derivative of it is the truth.
        at: from a gap between eigenvalues to the argument.
        order: 1 for the gradient, to 1e-8, or 2 for the Hessian, to 1e-6.
    """

    written: Callable[[Any], Any]
    reference: Callable[[Any], Any]
    at: Callable[[float], Any]
    order: int = 1


Check = Derivative | Sweep | Value


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    build: Callable[[], Check | dict[str, Check]]


def case(build: Callable[[], Check | dict[str, Check]]) -> Case:
    """Marks a function that returns one check, or a dict of named ones, as a case."""
    return Case(build.__name__.replace("_", "-"), " ".join((build.__doc__ or "").split()), build)


def load(name: str) -> Any:
    """The contents of validation/data/<name>.json."""
    return json.loads((FOLDER / "data" / f"{name}.json").read_text(encoding="utf-8"))


def discover() -> dict[str, Case]:
    found: dict[str, Case] = {}
    for module in pkgutil.iter_modules([str(FOLDER / "cases")]):
        for item in vars(importlib.import_module(f"validation.cases.{module.name}")).values():
            if isinstance(item, Case) and found.setdefault(item.name, item) is not item:
                raise ValueError(f"Two cases are named '{item.name}'. Rename one of them.")
    return found
