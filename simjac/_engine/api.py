"""The public derivative functions."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from simjac._engine.derivative import Derivative
from simjac._engine.plan import Plan, describe
from simjac._engine.request import Kind

Function = Callable[..., Any]
Argnums = int | Sequence[int]
Order = str | Sequence[int]


class _Differentiated:
    """A function, but one that can be pickled."""

    def __init__(self, f: Function, kind: Kind, argnums: Argnums, **options: Any) -> None:
        self._derivative = Derivative(f, kind, argnums, **options)
        self._with_value, self._has_aux = options.get("with_value"), options["has_aux"]
        self.__name__ = self.__qualname__ = kind
        functools.update_wrapper(self, f, ("__module__", "__name__", "__qualname__"), ())

    def __repr__(self) -> str:
        return f"<simjac derivative of {self.__qualname__}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value, aux, result = self._derivative(*args, **kwargs)
        if self._with_value:
            return ((value, aux) if self._has_aux else value), result
        return (result, aux) if self._has_aux else result


def jacobian(
    f: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    sparse: bool = False,
    max_degree: int | None = None,
    order: Order = "auto",
    backend: str = "auto",
    memory_limit: float | None = None,
) -> Function:
    """The Jacobian of `f`, by vertex elimination.

    Args:
        f: a JAX function of arrays or pytrees.
        argnums: the positional argument, or a tuple of them, to differentiate in.
        has_aux: `f` returns (output, aux), and the result is (Jacobian, aux).
        sparse: give one 2-D BCOO for each of `argnums`, with inputs and outputs flattened as by
            `ravel_pytree`. With constant indexing its entries are sorted and unique. With traced
            indices they may repeat, and padding is out of range in both coordinates.
        max_degree: the most times that one value occurs in a traced index array, such as an
            atom's neighbours. It keeps the derivative of a many-body energy linear in size. A
            sparse derivative reads it from indices that are concrete. Exceeding it is a
            ValueError, or under `jit` makes every entry NaN.
        order: "auto", "forward", "reverse", "markowitz", "least_fill", "search", or a permutation
            of `explain(...).vertices`. It changes the cost, never the answer.
        backend: "native" for fused kernels on a CPU, "cuda" for those on an NVIDIA GPU, "xla" for
            any device, or "auto" for the kernels where they pay.
        memory_limit: the most bytes that any one array may need; by default the environment
            variable SIMJAC_MEMORY_LIMIT, or 4 GiB.

    Returns:
        A function with the arguments of `f`, which plans and compiles once for each set of
        shapes. A dense result has the structure, shapes and types of `jax.jacrev`'s.
    """
    options = dict(has_aux=has_aux, order=order, backend=backend, memory_limit=memory_limit)
    return _Differentiated(f, "jacobian", argnums, sparse=sparse, max_degree=max_degree, **options)


def value_and_jacobian(
    f: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    sparse: bool = False,
    max_degree: int | None = None,
    order: Order = "auto",
    backend: str = "auto",
    memory_limit: float | None = None,
) -> Function:
    """As `jacobian`, but the result is (what `f` returns, Jacobian)."""
    options = dict(has_aux=has_aux, order=order, backend=backend, memory_limit=memory_limit)
    options |= dict(sparse=sparse, max_degree=max_degree)
    return _Differentiated(f, "jacobian", argnums, with_value=True, **options)


def hessian(
    f: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    sparse: bool = False,
    max_degree: int | None = None,
    order: Order = "auto",
    backend: str = "auto",
    memory_limit: float | None = None,
) -> Function:
    """The Hessian of `f`: dense as from `jax.hessian`, or else the sparse Jacobian of the gradient.

    The arguments are those of `jacobian`. The gradient is found in reverse, and `order` applies to
    the second elimination.
    """
    options = dict(has_aux=has_aux, order=order, backend=backend, memory_limit=memory_limit)
    return _Differentiated(f, "hessian", argnums, sparse=sparse, max_degree=max_degree, **options)


def grad(
    f: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    order: Order = "auto",
    backend: str = "auto",
    memory_limit: float | None = None,
) -> Function:
    """The gradient of a scalar function, as from `jax.grad`; see `jacobian` for the arguments.

    The gradient in a BCOO or BCSR argument has that argument's pattern.
    """
    options = dict(has_aux=has_aux, order=order, backend=backend, memory_limit=memory_limit)
    return _Differentiated(f, "grad", argnums, **options)


def value_and_grad(
    f: Function,
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    order: Order = "auto",
    backend: str = "auto",
    memory_limit: float | None = None,
) -> Function:
    """As `grad`, but the result is (what `f` returns, gradient)."""
    options = dict(has_aux=has_aux, order=order, backend=backend, memory_limit=memory_limit)
    return _Differentiated(f, "grad", argnums, with_value=True, **options)


def explain(
    f: Function,
    *args: Any,
    derivative: str = "jacobian",
    argnums: Argnums = 0,
    order: Order = "auto",
    backend: str = "auto",
    has_aux: bool = False,
    max_degree: int | None = None,
    memory_limit: float | None = None,
) -> Plan:
    """Plans the sparse "jacobian" or "hessian", or the "grad", of `f` at `args`; runs nothing."""
    kinds: dict[str, Kind] = {"jacobian": "jacobian", "hessian": "hessian", "grad": "grad"}
    if derivative not in kinds:
        raise ValueError(f"Unknown derivative {derivative!r}. Use 'jacobian', 'hessian' or 'grad'.")
    planned = Derivative(
        f,
        kinds[derivative],
        argnums,
        has_aux=has_aux,
        sparse=derivative != "grad",
        max_degree=max_degree,
        order=order,
        backend=backend,
        memory_limit=memory_limit,
    )
    return describe(planned.compiled(*args))
