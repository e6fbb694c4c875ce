"""A way towards a root from where Newton's steps lead nowhere: Levenberg and Marquardt's method."""

import numpy as np

from simjac.simulate._host import Asking, Point, hessian_at, sample
from simjac.simulate._jacobian import Jacobian
from simjac.sparse._factor import SingularError

_MOST_TRIALS = 20  # of one step
_MOST_IDLE = 5  # steps in a row that gain next to nothing


def approach(point: Point, budget: int) -> Asking[Point | None]:
    """Lessens the sum of squares until little damping is left, or gives None where it stalls.

    Each equation and each unknown is measured by the largest slopes that it has shown.
    """
    damping, idle, rows, columns = 1.0, 0, np.empty(0), np.empty(0)
    for _ in range(budget):
        matrix = yield from hessian_at(point)
        jacobian = Jacobian(matrix, point.gradient.shape, point.fixed, point.eps)
        if not rows.size:
            rows, columns = jacobian.units
        rows = rows / np.maximum(rows * (jacobian.absolute @ columns), 1)
        size = lambda p, rows=rows: np.linalg.norm(rows * p.gradient.ravel())
        for _ in range(_MOST_TRIALS):
            try:
                step = -jacobian.damped(rows, columns, damping)(point.gradient.ravel())
            except SingularError:
                return None
            there = yield from sample(point.x + step.reshape(point.x.shape), point.x)
            if size(there) < size(point):
                break
            damping *= 4
        else:
            return None
        share, point, damping = size(there) / size(point), there, damping / 2
        if share < 0.01 or damping < 1e-6:
            return point
        if (idle := idle + 1 if share > 0.999 else 0) == _MOST_IDLE:
            return None
    return None
