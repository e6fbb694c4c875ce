"""Factorisations and solves of one small matrix, whose entries are nodes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from simjac._engine.ir.builder import Builder, equals
from simjac._engine.ir.nodes import HARMLESS, INDEX, Node
from simjac._engine.jaxpr import determinants

# Arrays of nodes.
Matrix: TypeAlias = np.ndarray
Vector: TypeAlias = np.ndarray


class Factors(NamedTuple):
    """L and U in one matrix. Step k swapped row k with row `pivots[k]`."""

    matrix: Matrix
    pivots: list[Node]


class Factoriser:
    """Zeros that are known while planning stay zeros, and cost nothing."""

    def __init__(self, nodes: Builder, dtype: np.dtype) -> None:
        self._nodes, self._dtype, self._apply = nodes, dtype, nodes.apply
        self._scale = functools.cache(self._power_of_scale)
        self._factors: dict[tuple[Node, ...], Factors] = {}

    def _const(self, value: float) -> Node:
        return self._nodes.const(value, self._dtype)

    def _times(self, *factors: Node) -> Node:
        return functools.reduce(functools.partial(self._apply, "mul"), factors)

    def _less(self, total: Node, a: Node, b: Node) -> Node:
        if equals(a, 0) or equals(b, 0):
            return total
        product = self._times(a, b)
        return (
            self._apply("neg", product) if equals(total, 0) else self._apply("sub", total, product)
        )

    def _power_of_scale(self, x: Node, power: float) -> Node:
        """The scale of x is 1, or for a very large or small x a power of 2 that brings it nearer 1.

        The second derivative of 1 / x would otherwise leave the range of floats on its own, before
        the factors that it meets bring it back.
        """
        apply, const, top = self._apply, self._const, np.finfo(self._dtype).maxexp
        size, found = apply("abs", x), const(1)
        for bits in (top // 2, top // 4):
            is_large = apply("gt", size, const(2.0**bits), data=HARMLESS)
            is_small = apply("lt", size, const(2.0**-bits), data=HARMLESS)

            def step(k: float, is_large: Node = is_large, is_small: Node = is_small) -> Node:
                up = apply("select", is_small, const(2.0**k), const(1))
                return apply("select", is_large, const(2.0**-k), up)

            size, found = self._times(size, step(bits)), self._times(found, step(bits * power))
        return found

    def _in_range(self, entries: Matrix) -> tuple[Matrix, Node]:
        """The entries times the scale of the one that is nearest to 1 in size; and that size.

        Elimination may multiply the partials of two pivots, whose own scales then do not help.
        """
        apply, const = self._apply, self._const
        sizes = [apply("abs", x) for x in dict.fromkeys(entries.flat) if not equals(x, 0)]
        least, most = const(np.inf), const(0)
        for size in sizes:
            is_less = apply("lt", size, least, data=HARMLESS)
            is_less = apply("and", is_less, apply("gt", size, const(0), data=HARMLESS))
            least = apply("select", is_less, size, least)
            most = apply("select", apply("gt", size, most, data=HARMLESS), size, most)
        size = apply("select", apply("gt", least, const(1), data=HARMLESS), least, const(1))
        size = apply("select", apply("lt", most, const(1), data=HARMLESS), most, size)
        return self._each_times(entries, self._scale(size, 1)), size

    def _each_times(self, entries: Matrix, factor: Node) -> Matrix:
        scaled = [x if equals(x, 0) else self._times(x, factor) for x in entries.flat]
        return np.array(scaled, object).reshape(entries.shape)

    def _over(self, a: Node, b: Node) -> Node:
        scale = self._scale(b, 1)
        return self._apply("div", self._times(a, scale), self._times(b, scale))

    def _is(self, position: Node, k: int) -> Node:
        return self._apply("eq", position, self._nodes.const(k, INDEX))

    def _largest(self, entries: Sequence[Node], start: int = 0) -> tuple[Node, Node]:
        """The position, from `start`, of the first that is largest in size; and that size."""
        apply = self._apply
        chosen, largest = self._nodes.const(start, INDEX), apply("abs", entries[0])
        for i, entry in enumerate(entries[1:], start + 1):
            if not equals(entry, 0):
                is_larger = apply("gt", apply("abs", entry), largest)
                chosen = apply("select", is_larger, self._nodes.const(i, INDEX), chosen)
                largest = apply("select", is_larger, apply("abs", entry), largest)
        return chosen, largest

    def _swap(self, rows: Matrix, k: int, chosen: Node) -> None:
        for i in range(k + 1, len(rows)):
            is_chosen = self._is(chosen, i)
            for j, pair in enumerate(zip(rows[i], rows[k])):
                rows[k, j] = self._apply("select", is_chosen, *pair)
                rows[i, j] = self._apply("select", is_chosen, *pair[::-1])

    def _eliminate(self, a: Matrix, k: int, pivot: Node) -> None:
        """Clears column k below the diagonal, and leaves the multipliers there."""
        for row in a[k + 1 :]:
            if not equals(row[k], 0):
                row[k] = self._over(row[k], pivot)
                row[k + 1 :] = [
                    self._less(x, row[k], y) for x, y in zip(row[k + 1 :], a[k, k + 1 :])
                ]

    def _sign(self, chosen: Node, k: int) -> Node:
        return self._apply("select", self._is(chosen, k), self._const(1), self._const(-1))

    def _unless_zero(self, x: Node, other: Node) -> Node:
        return self._apply("select", self._apply("eq", x, self._const(0)), other, x)

    def factored(self, matrix: Matrix) -> Factors:
        if (key := tuple(matrix.flat)) not in self._factors:
            a, pivots = matrix.copy(), []
            for k in range(len(a)):
                pivots.append(self._largest(list(a[k:, k]), k)[0])
                self._swap(a, k, pivots[k])
                # A column of zeros is left as it is. The root marks that it has no derivative.
                root = self._apply("sqrt", self._apply("abs", a[k, k]))
                self._eliminate(
                    a, k, self._unless_zero(a[k, k], self._apply("add", self._const(1), root))
                )
            self._factors[key] = Factors(a, pivots)
        return self._factors[key]

    def _permuted(self, b: Sequence[Node], pivots: Sequence[Node]) -> Vector:
        column = np.array(b, object)[:, None]
        for k, chosen in enumerate(pivots):
            self._swap(column, k, chosen)
        return column[:, 0]

    def lu(self, a: Matrix) -> list[Any]:
        a, size = self._in_range(a)
        factors, pivots = self.factored(a)
        upper = self._each_times(factors, self._scale(size, -1))
        factors = np.where(np.tri(len(a), k=-1), factors, upper)
        order = self._permuted([self._nodes.const(i, INDEX) for i in range(len(a))], pivots)
        return [factors, pivots, order]

    def substituted(self, a: Matrix, b: Vector, lower: bool, unit_diagonal: bool = False) -> Vector:
        x, done = b.copy(), list[int]()
        for i in range(len(a))[:: 1 if lower else -1]:
            for j in done:
                x[i] = self._less(x[i], a[i, j], x[j])
            x[i] = x[i] if unit_diagonal else self._over(x[i], a[i, i])
            done.append(i)
        return x

    def solved(self, a: Matrix, b: Vector) -> Vector:
        (a, size_a), (b, size_b) = self._in_range(a), self._in_range(b)
        factors, pivots = self.factored(a)
        forward = self.substituted(factors, self._permuted(list(b), pivots), True, True)
        unit = self._times(self._scale(size_a, 1), self._scale(size_b, -1))
        return self._each_times(self.substituted(factors, forward, False), unit)

    def cholesky(self, matrix: Matrix) -> Matrix:
        """From the lower triangle. It is all NaN unless that is of a positive definite matrix."""
        zero: Any = self._const(0)
        a, size = self._in_range(np.where(np.tri(len(matrix)), matrix, zero))
        flag = self._scale(size, -0.5)
        for j, row in enumerate(a):
            for i in range(j, len(a)):
                for k in range(j):
                    a[i, j] = self._less(a[i, j], a[i, k], row[k])
            pivot, row[j + 1 :] = row[j], self._const(0)
            is_positive = self._apply("gt", pivot, self._const(0), data=HARMLESS)
            flag = self._apply("select", is_positive, flag, self._const(np.nan))
            root = self._apply("sqrt", self._times(pivot, self._scale(pivot, 1)))
            row[j] = self._times(root, self._scale(pivot, -0.5))
            for below in a[j + 1 :]:
                if not equals(below[j], 0):
                    below[j] = self._apply(
                        "div", self._times(below[j], self._scale(pivot, 0.5)), root
                    )
        lower = np.tril_indices(len(a))
        a[lower] = [self._times(entry, flag) for entry in a[lower]]
        return a

    def _diagonal(self, a: Matrix) -> list[Node]:
        """Numbers whose product is the determinant."""
        factors, pivots = self.factored(a)
        return [
            self._times(factors[k, k], self._sign(chosen, k)) for k, chosen in enumerate(pivots)
        ]

    def slogdet(self, a: Matrix) -> list[Node]:
        a, size = self._in_range(a)
        apply, diagonal = self._apply, self._diagonal(a)
        logarithms = [apply("log", apply("abs", x)) for x in diagonal]
        logarithms.append(self._times(self._const(len(a)), apply("log", self._scale(size, -1))))
        sign = self._times(*(apply("sign", x) for x in diagonal))
        return [sign, functools.reduce(functools.partial(apply, "add"), logarithms)]

    def det(self, matrix: Matrix) -> Node:
        """As in `determinants`, the pivoting is complete and the last block is expanded."""
        apply, a, product = self._apply, matrix.copy(), self._const(1)
        while len(a) > determinants.EXPANDED:
            row = self._largest([self._largest(own)[1] for own in a])[0]
            self._swap(a, 0, row)
            column = self._largest(a[0])[0]
            self._swap(a.T, 0, column)
            self._eliminate(a, 0, self._unless_zero(a[0, 0], self._const(1)))
            product = self._times(
                product, a[0, 0], self._times(self._sign(row, 0), self._sign(column, 0))
            )
            a = a[1:, 1:]
        polynomial = determinants.expanded(a, apply)
        value = apply("stop", self._times(*self._diagonal(a)))
        zero = apply("sub", polynomial, apply("stop", polynomial))
        return self._times(product, apply("add", value, zero))
