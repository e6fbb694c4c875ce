"""Makes checks from the records of data/derivatives.json."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from validation.checks import Derivative, load


def _array(value: Any) -> Any:
    if isinstance(value, dict):
        return np.array(value["re"]) + 1j * np.array(value["im"])
    return None if value is None else np.array(value)


def collected(name: str, loss: Callable[..., Any], ours: Any, plain: Any) -> Derivative:
    """The record `name`, for `loss(tool, x, inputs)` with simjac's tool and with plain JAX's."""
    record = next(record for record in load("derivatives") if record["id"] == name)
    inputs = {key: _array(value) for key, value in record["inputs"].items()}
    at = inputs.pop(record["wrt"])
    if record["dtype"] == "float32":
        at = at.astype(np.float32)
    others = SimpleNamespace(**inputs)
    truth = _array(record["derivative"])
    return Derivative(
        ours=lambda x: loss(ours, x, others),
        plain=lambda x: loss(plain, x, others),
        at=at,
        truth=None if truth is None else truth.conj(),  # as jax.grad gives it
        value=record["value"],
        direction=_array(record["direction"]) if record["order"] == 2 else None,
    )
