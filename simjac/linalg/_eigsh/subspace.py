"""The pairs at one end of the spectrum, by filtering a block of vectors with polynomials.

Each pass damps all that lies above the block's highest Ritz value, and amplifies an eigenvector the
more, the lower it is. So by the time that pair k has converged, every pair below it or tied with
it has too, however often it repeats: a random block wider than k holds some of each. That takes
more products than ARPACK, but they are much cheaper in blocks, and it needs no second search.
"""

from typing import Any

import numpy as np
import scipy.linalg

from simjac.linalg._eigsh.panels import WIDTH, Panels, kernel
from simjac.linalg._eigsh.pencil import EPS, Pairs, Pencil

_LEAST_PAIRS = 4  # For fewer, most of a panel would be wasted.
_LEAST_ROW = 30  # entries. For fewer, keeping the block orthogonal costs more than its products.
_MOST_GAIN = np.log(1e7)  # in one pass, which leaves the columns independent
_LANCZOS_STEPS = 20
_MOST_PASSES = 100
_MOST_ENTRIES = 2**26  # of the k vectors; the blocks take several times that


def _ceiling(matrix: Any, start: np.ndarray) -> tuple[float, float]:
    """A number that is very likely above the spectrum, by Lanczos; and the largest |w|, roughly."""
    x, previous, diagonal, beside = start / np.linalg.norm(start), 0 * start, [], [0.0]
    for _ in range(_LANCZOS_STEPS):
        y = matrix @ x - beside[-1] * previous
        diagonal.append(x @ y)
        y -= diagonal[-1] * x
        beside.append(scipy.linalg.norm(y))
        x, previous = y / (beside[-1] or 1), x
    w, v = scipy.linalg.eigh_tridiagonal(diagonal, beside[1:-1])
    return w[-1] + abs(beside[-1] * v[-1, -1]) + 0.02 * (w[-1] - w[0]), np.abs(w).max()


def _ritz(panels: Panels, block: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Ritz pairs of its span, ascending, and the residuals of the first k."""
    basis = scipy.linalg.qr(block, mode="economic", check_finite=False)[0]
    image = panels.times(basis)
    w, rotation = np.linalg.eigh(basis.T @ image)
    v = basis @ rotation
    return w, v, np.linalg.norm(image @ rotation[:, :k] - v[:, :k] * w[:k], axis=0)


def _lowest(pencil: Pencil, matrix: Any, k: int, tol: float, budget: float) -> Any:
    top, radius = _ceiling(matrix, pencil.random())
    if not radius:
        return None
    panels, top, aim = Panels(matrix / radius), top / radius, max(tol, 200 * EPS)
    block = pencil.random(-(-(k + max(k // 4, 4)) // WIDTH) * WIDTH)
    widest, wider, degree = min(4 * block.shape[1], pencil.n // 4), True, 4
    for _ in range(_MOST_PASSES):
        w, v, errors = _ritz(panels, block, k)
        if not w[-1] < top:
            return None
        if errors.max() <= aim:
            return w * radius, v, radius
        # The logarithm of each vector's gain, for each degree.
        rates = np.arccosh(1 + 2 * (w[-1] - w[:k]) / (top - w[-1])) + EPS
        needed = np.max(np.log(np.maximum(4 * errors / aim, 1)) / rates)
        # A block that ends inside a cluster would never resolve it.
        is_narrow = w[-1] - w[k - 1] < (w[-1] - w[k // 2]) / 4 or needed * len(w) > budget
        wider = is_narrow and not wider and len(w) + WIDTH <= widest
        if budget <= 0 or (needed * len(w) > budget and len(w) + WIDTH > widest):
            return None
        if wider:
            v = np.hstack([v, pencil.random(WIDTH)])
        degree = int(min(needed, _MOST_GAIN / rates[0], 2 * degree, budget / len(w))) + 1
        block, budget = panels.chebyshev(v, degree, w[-1], top), budget - degree * v.shape[1]
    return None


def at_one_end(pencil: Pencil, k: int, side: int, tol: float, budget: float) -> Pairs | None:
    """The k lowest pairs (side 1) or highest (side −1), and some rough ones that follow them.

    None if the problem does not suit, or as soon as it is seen to need over `budget` products.
    """
    is_standard = pencil.m is None or pencil.is_lumped
    fits = _LEAST_PAIRS <= k <= min(pencil.n // 16, _MOST_ENTRIES // pencil.n)
    is_worth_it = fits and pencil.a.nnz >= _LEAST_ROW * pencil.n
    if not (is_standard and pencil.dtype.kind == "f" and is_worth_it and kernel()):
        return None
    factors, matrix = pencil.weights**-0.5, pencil.a.copy()
    matrix.data *= np.repeat(side * factors, np.diff(matrix.indptr)) * factors[matrix.indices]
    if (found := _lowest(pencil, matrix, k, tol, budget)) is None:
        return None
    w, v, radius = found
    return pencil.measure(side * w, v * factors[:, None], 3 * radius)
