"""A sparse matrix times sixteen vectors at once, in machine code.

SciPy's product waits on memory for each entry. Here one entry serves a whole row of a panel, which
makes a vector several times cheaper.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from simjac._engine.extend import load_llvm

WIDTH = 16

# y = alpha · A x + beta · x − y, for CSR with int64 bounds and int32 columns.
_SOURCE = """
declare ROW @llvm.fmuladd.v16f64(ROW, ROW, ROW)

define internal ROW @splat(double %x) alwaysinline {
  %first = insertelement ROW poison, double %x, i32 0
  %all = shufflevector ROW %first, ROW poison, <16 x i32> zeroinitializer
  ret ROW %all
}

define void @recur(i64 %n, ptr %bounds, ptr %cols, ptr %data, double %alpha, double %beta,
                   ptr %x, ptr %y) {
entry:
  %alphas = call ROW @splat(double %alpha)
  %betas = call ROW @splat(double %beta)
  br label %row
row:
  %i = phi i64 [0, %entry], [%i.next, %finish]
  %start = phi i64 [0, %entry], [%stop, %finish]
  %i.next = add i64 %i, 1
  %stop.at = getelementptr i64, ptr %bounds, i64 %i.next
  %stop = load i64, ptr %stop.at
  br label %test
test:
  %k = phi i64 [%start, %row], [%k.next, %term]
  %sum = phi ROW [zeroinitializer, %row], [%sum.next, %term]
  %more = icmp slt i64 %k, %stop
  br i1 %more, label %term, label %finish
term:
  %col.at = getelementptr i32, ptr %cols, i64 %k
  %col = load i32, ptr %col.at
  %a.at = getelementptr double, ptr %data, i64 %k
  %a = load double, ptr %a.at
  %as = call ROW @splat(double %a)
  %other.at = getelementptr ROW, ptr %x, i32 %col
  %other = load ROW, ptr %other.at, align 8
  %sum.next = call ROW @llvm.fmuladd.v16f64(ROW %as, ROW %other, ROW %sum)
  %k.next = add i64 %k, 1
  br label %test
finish:
  %own.at = getelementptr ROW, ptr %x, i64 %i
  %own = load ROW, ptr %own.at, align 8
  %y.at = getelementptr ROW, ptr %y, i64 %i
  %old = load ROW, ptr %y.at, align 8
  %minus = fneg ROW %old
  %part = call ROW @llvm.fmuladd.v16f64(ROW %betas, ROW %own, ROW %minus)
  %new = call ROW @llvm.fmuladd.v16f64(ROW %alphas, ROW %sum, ROW %part)
  store ROW %new, ptr %y.at, align 8
  %again = icmp slt i64 %i.next, %n
  br i1 %again, label %row, label %done
done:
  ret void
}
""".replace("ROW", "<16 x double>")


@cache
def kernel() -> Any:
    """The compiled recurrence, or None where this process cannot run code of its own making."""
    try:
        library = load_llvm(_SOURCE, ["recur"], {}, "optimised")
    except (ImportError, OSError, RuntimeError):
        return None
    pointer, real = ctypes.c_void_p, ctypes.c_double
    arguments = ctypes.c_int64, pointer, pointer, pointer, real, real, pointer, pointer
    function: Any = ctypes.CFUNCTYPE(None, *arguments)(library["recur"])
    function.library = library  # which would unload the code when freed
    return function


def _panel(n: int) -> np.ndarray:
    """Zeros whose rows straddle no more cache lines than they must."""
    room = np.zeros(n * WIDTH + 8)
    return room[-room.ctypes.data % 64 // 8 :][: n * WIDTH].reshape(n, WIDTH)


class Panels:
    """Polynomials of a real, square CSR matrix, applied to a multiple of `WIDTH` columns."""

    def __init__(self, matrix: Any):
        self.n = matrix.shape[0]
        parts = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, np.float64)
        self._parts = [np.ascontiguousarray(*part) for part in parts]

    def chebyshev(self, columns: np.ndarray, degree: int, low: float, high: float) -> np.ndarray:
        """T(A) columns, for the Chebyshev polynomial that stays within ±1 from `low` to `high`."""
        recur, matrix = kernel(), [part.ctypes.data for part in self._parts]
        alpha, beta = 2 / (high - low), -(high + low) / (high - low)
        result = np.empty(columns.shape)
        for first in range(0, columns.shape[1], WIDTH):
            x, y = _panel(self.n), _panel(self.n)
            x[:] = columns[:, first : first + WIDTH]
            for twice in [1] + [2] * (degree - 1):
                recur(self.n, *matrix, twice * alpha, twice * beta, x.ctypes.data, y.ctypes.data)
                x, y = y, x
            result[:, first : first + WIDTH] = x
        return result

    def times(self, columns: np.ndarray) -> np.ndarray:
        return self.chebyshev(columns, 1, -1.0, 1.0)
