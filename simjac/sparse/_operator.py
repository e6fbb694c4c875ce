"""Matrices known only by their product, and their algebra."""

import operator
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import scipy.sparse

from simjac._engine.extend import devices, shards
from simjac.sparse._entries import Sparse, as_sparse
from simjac.sparse._product import is_array, product


class _Static:
    """Holds an attribute in a pytree's structure, by identity if it has no hash."""

    def __init__(self, value: Any, owner: "Operator"):
        self.is_method = isinstance(value, MethodType) and value.__self__ is owner
        self.value = self.key = value.__func__ if self.is_method else value
        try:
            hash(self.key)
        except TypeError:
            self.key = id(value)

    def attribute_of(self, owner: "Operator") -> Any:
        return MethodType(self.value, owner) if self.is_method else self.value

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and bool(self.key == other.key)


def _holds_arrays(value: Any) -> bool:
    leaves = jax.tree.leaves(value)
    return any(map(is_array, leaves)) and all(is_array(x) or type(x) is float for x in leaves)


class Operator:
    """A matrix known only by its product with a vector.

    `A @ x` takes a vector, or a matrix or stack of matrices of columns. `A.T`, `A + B`, `A - B`,
    `c * A`, `A / c` and `A @ B` are operators too, and keep the pullbacks of their parts.
    An operator is a pytree of its `params`. So is a subclass, which may define `matvec` and
    `pullback` as methods and pass None; any arrays among its attributes are leaves as well.

    Args:
        matvec: `matvec(params, x)`, JAX code that is linear in the vector `x`.
        params: a pytree of what the matrix depends on.
        shape: (rows, columns).
        pullback: `pullback(params, x, y_bar) -> (params_bar, x_bar)`, in the convention of
            `jax.vjp`, with None for zero. If given, it is the derivative in every mode.
    """

    matvec: Callable[..., Any]
    pullback: Callable[..., Any] | None = None
    ndim = 2
    __array_ufunc__ = None  # NumPy then leaves `array @ operator` to __rmatmul__.

    def __init__(
        self,
        matvec: Callable[..., Any] | None,
        params: Any,
        shape: tuple[int, int],
        *,
        pullback: Callable[..., Any] | None = None,
    ):
        if matvec is not None:
            self.matvec = matvec
        if pullback is not None:
            self.pullback = pullback
        if not callable(getattr(self, "matvec", None)):
            raise TypeError(f"matvec must be a function of (params, x), but found {matvec!r}.")
        if not (self.pullback is None or callable(self.pullback)):
            raise TypeError(f"pullback must be a function of (params, x, y_bar), not {pullback!r}.")
        try:
            rows, columns = map(operator.index, shape)
        except (TypeError, ValueError):
            rows = columns = -1
        if min(rows, columns) < 0:
            raise ValueError(f"shape must be two sizes, (rows, columns), but found {shape!r}.")
        self.params, self.shape = params, (rows, columns)

    def __init_subclass__(cls, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        if "tree_flatten" not in vars(cls):  # A class that has one registers itself.
            jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], Any]:
        fields = dict(vars(self))
        # JAX rebuilds pytrees around placeholders, which must count as the arrays they stand for.
        rebuilt = fields.pop("_traced", ("params",))
        traced = tuple(n for n in sorted(fields) if n in rebuilt or _holds_arrays(fields[n]))
        children = [fields.pop(name) for name in traced]
        return children, (traced, tuple((n, _Static(fields[n], self)) for n in sorted(fields)))

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> "Operator":
        traced, static = structure
        self = object.__new__(cls)
        vars(self).update(zip(traced, children), _traced=traced)
        vars(self).update((name, held.attribute_of(self)) for name, held in static)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"

    @property
    def dtype(self) -> Any:
        """That of the product with a real vector as precise as the params."""
        arrays = filter(is_array, jax.tree.leaves(self))
        real = jnp.finfo(jnp.result_type(float, *(a.dtype for a in arrays if a.dtype.kind in "fc")))
        return jax.eval_shape(self._apply, jax.ShapeDtypeStruct(self.shape[1:], real.dtype)).dtype

    @property
    def _label(self) -> str:
        return "Operator" if type(self) is Operator else f"Operator[{type(self).__name__}]"

    def _apply(self, x: jax.Array) -> jax.Array:
        return product(self._label, self.matvec, self.pullback, self.params, x, self.shape[0])

    @property
    def T(self) -> "Operator":
        """The transpose, without a conjugate. Its product is the pullback's `x_bar`."""
        pullback = None if self.pullback is None else _swapped_pullback
        return _Transpose(None, self, (self.shape[1], self.shape[0]), pullback=pullback)

    def transpose(self) -> "Operator":
        return self.T

    def __matmul__(self, x: Any) -> Any:
        if isinstance(x, Operator | Sparse) or scipy.sparse.issparse(x):
            right = _as_operator(x)
            self._check_inner(right.shape, right.shape[0])
            return _Composition(None, (self, right), (self.shape[0], right.shape[1]))
        x = jnp.asarray(x)
        self._check_inner(x.shape, x.shape[-2:][0] if x.ndim else None)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            x = x.astype(self.dtype)
        apply = self._apply if x.ndim == 1 else jax.vmap(self._apply, 1, 1)
        for _ in x.shape[:-2]:
            apply = jax.vmap(apply)
        return apply(x)

    def _check_inner(self, shape: tuple[int, ...], inner: int | None) -> None:
        if inner != self.shape[1]:
            raise ValueError(
                f"Dimension mismatch: an operator of shape {self.shape} needs a vector or columns "
                f"of length {self.shape[1]}, but found the shape {shape}."
            )

    def __rmatmul__(self, x: Any) -> Any:
        if isinstance(x, Sparse) or scipy.sparse.issparse(x):
            return _as_operator(x) @ self
        x = jnp.asarray(x)
        return self.T @ x if x.ndim < 2 else (self.T @ x.mT).mT

    def __add__(self, other: Any) -> "Operator":
        if isinstance(other, int) and other == 0:  # The start of Python's sum.
            return self
        term = _as_operator(other)
        if term.shape != self.shape:
            raise ValueError(f"Cannot add operators of shapes {self.shape} and {term.shape}.")
        return _Sum(None, (self, term), self.shape)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Operator":
        return self + -_as_operator(other)

    def __rsub__(self, other: Any) -> "Operator":
        return -self + other

    def __mul__(self, factor: Any) -> "Operator":
        if isinstance(factor, Operator) or jnp.ndim(factor) != 0:
            raise TypeError("An operator can only be scaled by a scalar. For a product, use @.")
        return _Scaled(None, (factor, self), self.shape)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Operator":
        return self * (1 / divisor)

    def __neg__(self) -> "Operator":
        return self * -1.0

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An Operator has no elements. To form them, use A @ jnp.eye(A.shape[1]).")


jax.tree_util.register_pytree_node(Operator, Operator._flatten, Operator._unflatten)


def _as_operator(a: Any) -> Operator:
    if isinstance(a, Operator):
        return a
    matrix: Any = as_sparse(a) if scipy.sparse.issparse(a) else a
    if not (is_array(matrix) or isinstance(matrix, Sparse)) or matrix.ndim != 2:
        raise TypeError(f"An operator combines with operators and matrices, but found {a!r}.")
    return Operator(operator.matmul, matrix, matrix.shape)


class _Combination(Operator):
    """Has no rule of its own, so that those of its parts are the ones used and reported."""

    def _apply(self, x: jax.Array) -> jax.Array:
        return self.matvec(self.params, x)


class _Sum(_Combination):
    def matvec(self, terms: tuple[Operator, Operator], x: jax.Array) -> jax.Array:
        return terms[0] @ x + terms[1] @ x

    @property
    def T(self) -> Operator:
        return self.params[0].T + self.params[1].T


class _Scaled(_Combination):
    def matvec(self, params: tuple[Any, Operator], x: jax.Array) -> jax.Array:
        return params[0] * (params[1] @ x)

    @property
    def T(self) -> Operator:
        return self.params[1].T * self.params[0]


class _Composition(_Combination):
    def matvec(self, factors: tuple[Operator, Operator], x: jax.Array) -> jax.Array:
        return factors[0] @ (factors[1] @ x)

    @property
    def T(self) -> Operator:
        return self.params[1].T @ self.params[0].T


class _Transpose(Operator):
    def matvec(self, a: Operator, y: jax.Array) -> jax.Array:
        origin = devices.origin(a._apply, a.shape[1], jnp.result_type(a.dtype, y), y)
        result, pull = jax.vjp(a._apply, origin)
        return pull(shards.varied(y.astype(result.dtype), shards.varying([jax.typeof(result)])))[0]

    @property
    def T(self) -> Operator:
        return self.params

    @property
    def _label(self) -> str:
        return f"{self.params._label}.T"


def _swapped_pullback(a: Operator, y: jax.Array, x_bar: jax.Array) -> tuple[Any, jax.Array]:
    """Since x_bar · Aᵀy = y · A x_bar, the pullback of Aᵀ is that of A with its vectors swapped."""
    leaves, layout = jax.tree.flatten(a)
    moving = {i: x for i, x in enumerate(leaves) if is_array(x) and x.dtype.kind in "fc"}
    rebuilt = lambda moving: jax.tree.unflatten(
        layout, [moving.get(i, x) for i, x in enumerate(leaves)]
    )
    y_bar, pull = jax.vjp(lambda moving: rebuilt(moving) @ x_bar, moving)
    (bars,) = pull(y.astype(y_bar.dtype))
    return jax.tree.unflatten(layout, [bars.get(i) for i in range(len(leaves))]), y_bar
