"""The one way to refuse a value.

A `Fault` whose values are known is raised at once. Under `jit` and `vmap` they are not, so the
caller gets the flags back and gives NaN there. `enforce` then has the host say why. `refuse` does
not, since a call to the host would split a kernel. `report` is `refuse` put off until the values
are computed, for code that JAX traces first and runs later, such as a derivative's rule.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simjac._common.operands import known
from simjac._common.primitives import define
from simjac._engine.extend import defoperator

Action = Literal["warn", "error", "raise"]


class DegeneracyWarning(RuntimeWarning):
    """A derivative is NaN because eigenvalues or singular values are degenerate."""


def check_mode(degenerate: str) -> None:
    if not isinstance(degenerate, str) or degenerate not in ("nan", "raise", "mask"):
        raise ValueError(f"degenerate must be 'nan', 'raise' or 'mask', but found {degenerate!r}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fault:
    """One check. It is a pytree, so that jitted and batched code can return it.

    `details` fill the braces of the message, and `{where}` takes the first index that is at fault.
    """

    found: Any
    message: str = field(metadata={"static": True})
    details: tuple[Any, ...] = ()
    error: type[Exception] = field(default=ValueError, metadata={"static": True})

    @property
    def is_known(self) -> bool:
        return all(known(leaf) is not None for leaf in (self.found, *self.details))

    def exception(self, caller: str = "") -> Exception | None:
        """Of a fault that is known, if it was found."""
        found = np.asarray(known(self.found))
        if not found.any():
            return None
        index = np.argwhere(found)[0].tolist()
        details = [np.broadcast_to(known(d), found.shape)[*index].item() for d in self.details]
        text = self.message.format(*details, where=f" (first at index {index})" if index else "")
        member = f" (batch index {index})" if index else ""
        return self.error(f"{caller}{member}: {text}" if caller else text)


def _undecided(caller: str, faults: Sequence[Fault]) -> list[Fault]:
    """Raises the first fault that is known to be found, and returns those that are not known."""
    for fault in faults:
        if fault.is_known and (error := fault.exception(caller)) is not None:
            raise error
    return [fault for fault in faults if not fault.is_known]


def _on_the_host(tell: Callable[[Sequence[Fault]], Any], faults: Sequence[Fault]) -> Array:
    """Which members have any fault. If some do, and the answer is used, the host gets to `tell`."""
    failed = jnp.stack([fault.found for fault in faults]).any(axis=0)

    def told(faults: Sequence[Fault]) -> np.ndarray:
        tell(faults)
        return np.zeros((), bool)

    shape, frozen = jax.ShapeDtypeStruct((), bool), jax.lax.stop_gradient(faults)
    call = lambda: jax.pure_callback(told, shape, frozen, vmap_method="sequential")
    return failed | jax.lax.cond(failed.any(), call, lambda: jnp.array(False))


def refuse(bad: Any, message: str) -> Any:
    """Raises where `bad` is known and true. Returns where the caller must give NaN instead."""
    return bad if _undecided("", [Fault(bad, message)]) else np.False_


def _warn(caller: str, faults: Sequence[Fault]) -> None:
    if error := next(filter(None, (fault.exception(caller) for fault in faults)), None):
        warnings.warn(f"{error} The result is NaN.", RuntimeWarning, stacklevel=1)


def enforce(caller: str, faults: Sequence[Fault]) -> Any:
    """Raises the first fault that is known, and returns which batch members have any other."""
    undecided = _undecided(caller, faults)
    return _on_the_host(partial(_warn, caller), undecided) if undecided else np.False_


def report(bad: Array, message: str, action: Action) -> Array:
    """Returns the boolean array `bad`, and tells the user if any of it is true.

    Where values are concrete, "warn" warns and the other actions raise a ValueError. Under jit
    only "raise" acts, and only if the result is used: select the NaN with it.
    """
    return report_p.bind(bad, message=message, action=action)


def _verbatim(bad: Any, message: str) -> list[Fault]:
    return [Fault(bad, message.replace("{", "{{").replace("}", "}}"))]


def _concrete(bad: Any, *, message: str, action: Action) -> Array:
    if action != "warn":
        _undecided("", _verbatim(bad, message))
    elif np.any(bad):
        warnings.warn(message, DegeneracyWarning, stacklevel=2)
    return jnp.asarray(bad)


def _compiled(bad: Array, *, message: str, action: Action) -> Array:
    raises = partial(_undecided, "")
    return _on_the_host(raises, _verbatim(bad, message)) if action == "raise" else bad


# A primitive, because its implementation sees concrete values even under grad and vmap.
report_p: Any = define(
    "report",
    _concrete,
    lambda bad, **params: bad,
    batch=lambda args, dims, **params: (report_p.bind(*args, **params), dims[0]),
    lowered={None: _compiled},
    multiple_results=False,
    takes_split_arrays=True,
)
defoperator(
    report_p,
    lambda **params: None,
    batch_ndim=lambda bad, **params: bad.ndim,
    expand=lambda bad, message, action: None if action == "raise" else lambda bad: bad,
)


def or_nan(bad: Array, x: Array) -> Array:
    """A select, for linear code and for values that are not differentiated."""
    return jnp.where(bad, jnp.nan, x)


def nan_where(bad: Any, x: Array) -> Array:
    """A product, not a select, so that the derivatives are NaN too, never a silent zero."""
    if not isinstance(bad, jax.Array) and not np.any(bad):
        return x
    bad = jnp.expand_dims(bad, range(bad.ndim, x.ndim))
    return x * jnp.where(bad, jnp.nan, jnp.ones((), x.dtype))
