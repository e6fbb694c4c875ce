"""Derivatives of the selected inverse, of any order, by carrying them through the fronts.

A jet holds the 2ᵏ coefficients of a polynomial in t₁ … tₖ with every tᵢ² = 0; bit i of a
coefficient's number says whether it has tᵢ. The last coefficient of (A + Σ tᵢEᵢ)⁻¹ is the k-th
derivative of the inverse along E₁ … Eₖ. Nothing here assumes symmetric values.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from simjac.sparse._memory import require_memory
from simjac.sparse._progress import through
from simjac.sparse._tree import Tree


def _splits(whole: int) -> Iterator[tuple[int, int]]:
    return ((part, whole ^ part) for part in range(whole + 1) if part & whole == part)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In SciPy's BLAS, whose threads would otherwise compete with those of NumPy's."""
    return blas.dgemm(1.0, b.T, a.T).T


def _take_product(total: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    for whole in range(len(total)):
        for i, j in _splits(whole):
            total[whole] -= _dot(a[i], b[j])


def _divide(factor: Any, a: np.ndarray, b: np.ndarray, transpose: int = 0) -> np.ndarray:
    """a⁻¹ b, given the LU factor of a's constant term, or of its transpose."""
    x = b.copy()
    for whole in range(len(x)):
        for i, j in _splits(whole):
            if i:
                x[whole] -= _dot(a[i], x[j])
        x[whole] = lapack.dgetrs(*factor, x[whole], trans=transpose)[0]
    return x


def inverse_derivative(tree: Tree, matrices: np.ndarray) -> np.ndarray:
    """The derivative of the inverse of `matrices[0]` along all the other matrices.

    A matrix is `(2, entries)`: its values on the upper triangle's pattern, and at their mirror
    images. So is the result.
    """
    terms, linear = 2 ** (len(matrices) - 1), [0, *(1 << i for i in range(len(matrices) - 1))]
    require_memory(16 * terms * (tree.size + tree.workspace), "This derivative of an inverse")
    given = matrices[..., tree.source]
    given = np.where(tree.flipped, given[:, ::-1], given)

    steps, children, squares = [], {}, {}  # type: ignore[var-annotated]
    for number, front in through(tree, "Factorising"):
        w, size = front.width, front.width + len(front.below)
        row, col = np.divmod(tree.target[front.entries], w)
        a = np.zeros((terms, size, size))
        for term, (lower, upper) in zip(linear, given[..., front.entries]):
            a[term, row, col], a[term, col, row] = lower, upper
        for child in children.get(number, []):
            places = tree.fronts[child].places
            flat = (places[:, None] * size + places).ravel()
            for term, square in zip(a, squares.pop(child)):
                np.add.at(term.ravel(), flat, square.ravel())
        pivot, right, left = a[:, :w, :w], None, None
        factor = lapack.dgetrf(pivot[0])[:2]
        identity = np.zeros_like(pivot)
        identity[0] = np.eye(w)
        if size > w:
            right = _divide(factor, pivot, a[:, :w, w:])
            left = _divide(factor, pivot.mT, a[:, w:, :w].mT, 1).mT
            squares[number] = a[:, w:, w:].copy()
            _take_product(squares[number], a[:, w:, :w], right)
            children.setdefault(front.parent, []).append(number)
        steps.append((_divide(factor, pivot, identity), left, right))

    found = np.empty(given.shape[1:])
    for number, front in through(tree, "Inverting", -1):
        w, size = front.width, front.width + len(front.below)
        z = np.zeros((terms, size, size))
        z[:, :w, :w], left, right = steps.pop()
        if left is not None and right is not None:
            z[:, w:, w:] = rest = squares.pop(number)
            _take_product(z[:, w:, :w], rest, left)
            _take_product(z[:, :w, w:], right, rest)
            _take_product(z[:, :w, :w], right, z[:, w:, :w])
        row, col = np.divmod(tree.target[front.entries], w)
        found[:, front.entries] = z[-1, row, col], z[-1, col, row]
        for child in children.get(number, []):
            places = tree.fronts[child].places
            squares[child] = z.take(places, axis=1).take(places, axis=2)
    result = np.empty_like(found)
    result[:, tree.source] = np.where(tree.flipped, found[::-1], found)
    return result
