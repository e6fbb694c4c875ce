"""The decompositions of a program, each restated so that the knobs can widen its gaps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from simjac._engine.extend import jaxprs, triangles
from simjac.linalg._clusters import tolerances
from simjac.linalg._decompose import decompose
from simjac.linalg._limit.accuracy import Accuracy, Survey
from simjac.linalg._limit.alike import Each
from simjac.linalg._limit.reach import Power, log_size
from simjac.linalg._limit.rules import attach
from simjac.linalg._limit.widen import Factors, Form, gaps_of, widen
from simjac.linalg._matrices import adjoint, is_small
from simjac.linalg._series import series_p
from simjac.linalg._signs import fix_signs

_STRETCHED = 16


@dataclass(eq=False)
class Value:
    """A value of the program.

    Attributes:
        moved: what it is at the given knobs.
        sources: a bit for each operand whose derivative reaches it.
        base: what it is at zero knobs, or None if the knobs do not move it.
        made: the primitive and the operands that it came from.
        power: how it depends on eigenvalues, for finding their reach.
        widened: the kind of decomposition that has widened its gaps, with any metric.
        each: stands in for `moved`, while eigenvalues are treated alike.
    """

    moved: Any
    sources: int = 0
    base: Any = None
    made: tuple[Any, Sequence["Value"]] | None = None
    power: Power | None = None
    widened: Any = None
    each: Each | None = None

    @property
    def still(self) -> Any:
        """It never has a derivative, so the engine need keep no masks for what it selects."""
        value = self.moved if self.base is None else self.base
        return lax.stop_gradient(value) if isinstance(value, Tracer) else value


def sources_of(values: Sequence[Value]) -> int:
    return reduce(int.__or__, (value.sources for value in values), 0)


@dataclass
class Site:
    """What is needed of one decomposition to tell whether its gaps are small."""

    factors: Factors
    poles: int
    reaches: list[Array] = field(default_factory=list)

    @property
    def accuracy(self) -> Accuracy:
        return Accuracy(float(jnp.finfo(self.factors.w.dtype).eps), max(self.poles, 1))

    def survey(self) -> Array:
        w, scale, bases = self.factors
        gap, n = gaps_of(w, len(bases) == 2), w.shape[-1]
        norm = jnp.max(scale, axis=-1, keepdims=True)
        reach = reduce(jnp.maximum, self.reaches, jnp.zeros((), float))
        unit = jnp.maximum(norm, reach.astype(w.dtype))
        risky = gap <= tolerances(n, w.dtype).cluster * norm
        harmless = self.accuracy.harmless_gap(n) if self.poles else 0
        risky |= gap < harmless * unit
        is_tiny = (gap < harmless) & (unit > 0) & (unit < 1 / _STRETCHED)
        tininess = jnp.max(jnp.where(is_tiny, 1 / unit, 0))
        closeness = jnp.where(jnp.isnan(gap), 0, (unit / gap) ** self.accuracy.poles)
        counts = (jnp.sum(x.astype(float)) for x in (risky, closeness, unit > _STRETCHED * norm))
        return Survey._make([*counts, reach, tininess]).packed()


def is_ours(eqn: Any) -> bool:
    return eqn.primitive is series_p and eqn.params["program"].name == "eigh"


def is_decomposition(eqn: Any) -> bool:
    """Of those that need knobs. The mode "mask" asks for no checks."""
    if is_ours(eqn):
        program = eqn.params["program"]
        wanted = not program.is_derivative and program.about[1] != "mask"
    elif wanted := eqn.primitive in (lax.linalg.eigh_p, lax.linalg.svd_p):
        whole = 0, min(eqn.invars[0].aval.shape[-2:])
        wanted = eqn.params["subset_by_index"] in (None, whole)
    is_svd = eqn.primitive is lax.linalg.svd_p
    return wanted and eqn.invars[0].aval.size > 0 and (is_svd or eqn.invars[0].aval.shape[-1] > 1)


def _unsymmetrised(matrix: Value) -> Value | None:
    """x, if the matrix is (x + x^H) / 2."""

    def operands(value: Value | None, name: str) -> Sequence[Any]:
        is_named = value and value.made and value.made[0].primitive.name == name
        return value.made[1] if is_named else (None, None)  # type: ignore[union-attr,index]

    x, mirrored = operands(operands(matrix, "div")[0], "add")
    if x is None or getattr(matrix.made[0].invars[1], "val", None) != 2:  # type: ignore[index]
        return None
    if jnp.iscomplexobj(x.moved):
        mirrored = operands(mirrored, "conj")[0]
    if operands(mirrored, "transpose")[0] is not x:
        return None
    *batch, row, column = range(x.moved.ndim)
    return x if tuple(mirrored.made[0].params["permutation"]) == (*batch, column, row) else None


def _cancelled(matrix: Value) -> list[Array]:
    """The size of any constant in a matrix such as (c - 1) / 2, whose digits go only that far."""
    if matrix.made is None:
        return []
    name, operands = matrix.made[0].primitive.name, matrix.made[1]
    fixed = [x for x in operands if not x.sources]
    if name not in ("add", "sub", "mul", "div") or len(fixed) != 1:
        return []
    size = jnp.exp(log_size(fixed[0].still))
    if name in ("add", "sub"):
        return [size]
    inner = _cancelled(next(x for x in operands if x.sources))
    return [x * size if name == "mul" else x / size for x in inner]


class Decomposition(NamedTuple):
    """One equation, in terms that JAX's two primitives and `sj.linalg.eigh` share."""

    eqn: Any
    operands: Sequence[Value]
    has_vectors: bool  # whether the program reads any

    @property
    def is_svd(self) -> bool:
        return self.eqn.primitive is lax.linalg.svd_p

    @property
    def given(self) -> dict[str, Value]:
        names = self.eqn.params["program"].about[0] if is_ours(self.eqn) else "a"
        return dict(zip(names, self.operands))

    @property
    def small_matrices(self) -> list[Value]:
        """The matrix and any metric, if only eigenvalues are read and a kernel finds them."""
        if self.is_svd or self.has_vectors or not is_small(self.eqn.invars[0].aval):
            return []
        if is_ours(self.eqn):
            return [self.given[name] for name in "ab" if name in self.given]
        return list(filter(None, [_unsymmetrised(self.operands[0])]))

    def _factors(self, is_symmetrised: bool) -> Factors:
        eqn, a = self.eqn, lax.stop_gradient(self.operands[0].still)
        if is_ours(eqn):
            w, v, scale = (value.still for value in self.operands[-3:])
            return Factors(w, scale if "b" in self.given else jnp.abs(w), [v])
        if self.is_svd:
            is_full = eqn.params["full_matrices"] and eqn.params["compute_uv"]
            params = eqn.params | dict(compute_uv=True, full_matrices=is_full)
            w, u, vh = eqn.primitive.bind(a, **params)
            return Factors(w, w, [u, adjoint(vh)])
        # Vectors that the program reads must have the signs that LAPACK gives them.
        if is_small(a) and is_symmetrised and not self.has_vectors:
            w, v, _ = decompose("eigh", a, None)
        else:
            v, w = jaxprs.bind(eqn, a)
        return Factors(w, jnp.abs(w), [v])

    def _results(self, w: Array, bases: Sequence[Array], reference: Any) -> list[Array]:
        if self.is_svd:
            return [w, bases[0], adjoint(bases[1])][: len(self.eqn.outvars)]
        if not is_ours(self.eqn):
            return [bases[0], w]
        v = fix_signs(bases[0], reference) if jnp.iscomplexobj(bases[0]) else bases[0]
        return [w, v][: len(self.eqn.outvars)]

    def restated(self, knobs: Array, poles: int) -> tuple[list[Value], Site | None]:
        """The results, and the site unless no gap can matter."""
        given, is_jaxs = self.given, not is_ours(self.eqn)
        matrices = [given[name] for name in "ab" if name in given]
        inner = _unsymmetrised(matrices[0]) if is_jaxs and not self.is_svd else None
        root, still = inner or matrices[0], self._factors(inner is not None)
        moved, sources = [value.moved for value in matrices], sources_of(self.operands)
        is_chained = any(value.base is not None for value in matrices)
        triangle, read = None, moved
        if is_jaxs and not self.is_svd and inner is None:
            triangle = "lower" if self.eqn.params["lower"] else "upper"
            read = [triangles.mirrored(moved[0], self.eqn.params["lower"])]
        if is_jaxs and not (poles or is_chained):
            w, *bases = attach(read, still.w, jnp.ones_like(still.w), 0 * still.w, still.bases)
            return [Value(x, sources) for x in self._results(w, bases, None)], None

        kind = self.is_svd, given.get("b")
        form = Form(self.is_svd, "b" in given, triangle, is_chained, root.widened == kind)
        others = [value.still for value in matrices[1:]] + (moved if is_chained else [])
        change, w, slope, offset, turned = widen(knobs, form, still, others)
        # In one kernel, the large terms of two decompositions could multiply before they cancel.
        w, *bases = attach(read, w, slope, offset, turned, fuses=not is_chained)
        # From here on, code that reads the matrix itself sees the one that was decomposed.
        root.base, root.moved, root.widened = root.still, root.moved + change, kind

        reference = given.get("reference", Value(None))
        pairs = zip(
            self._results(w, bases, reference.moved),
            self._results(still.w, still.bases, reference.still),
        )
        results = [Value(x, sources, base) for x, base in pairs]
        site = Site(still, poles, root.power.reaches if form.widened and root.power else [])
        if self.has_vectors:
            site.reaches += _cancelled(root)
            root.power = Power(site.reaches, is_matrix=True)
        results[is_jaxs and not self.is_svd].power = Power(site.reaches)
        return results, site if poles or not is_jaxs else None
