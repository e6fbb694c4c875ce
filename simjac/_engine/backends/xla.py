"""The XLA back end: a kernel as JAX operations on whole vectors of lanes. It runs on any device."""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from simjac._engine.backends import precision, strides
from simjac._engine.ir.kernel import Kernel, Loop, Store
from simjac._engine.ir.nodes import ELEMENTARY, INDEX, STEPS, Buffer, Node, reachable
from simjac._engine.passes.eliminate.labels import is_masked

_MAX_PLAIN_NODES = 64
# With more float64 nodes than this, a float32 kernel is compiled with them and without.
_MAX_ALWAYS_WIDE = 64
# These never round, so a strict one needs no care.
_EXACT = STEPS | {"const", "table", "load", "neg", "abs", "max", "min", "select", "stop"}

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "round_even": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "round_away": lax.round,
    "stop": lax.stop_gradient,
    "is_masked": is_masked,
    "select": lambda which, a, b: lax.select(which, *_same_shape(which, a, b)[1:]),
    "pow": lambda a, b: lax.pow(*_same_shape(a, b)),
}


def _same_shape(*values: Any) -> list[Any]:
    shape = max(map(np.shape, values))
    return [v if np.shape(v) == shape else lax.broadcast(v, shape) for v in values]


def _sealed(x: Any) -> Any:
    """x, behind a select that XLA does not rewrite and LLVM does not fuse a product through."""
    return lax.select(lax.eq(x, x), x, lax.add(x, x.dtype.type(1)))


def _with_short_digits(x: Any) -> Any:
    return lax.reduce_precision(x, np.finfo(np.float64).nexp, np.finfo(np.float32).nmant)


def _quotient(a: Any, b: Any) -> Any:
    """XLA would multiply by the reciprocal of a divisor that it knows, but not of one it loads."""
    a, b = _same_shape(a, b)
    return lax.div(a, lax.select(lax.eq(a, a), b, a))


def stored(x: Any) -> Any:
    """x, which XLA neither folds as a constant nor computes again: it never copies a division."""
    return _quotient(lax.optimization_barrier(x), x.dtype.type(1))


# XLA's own rsqrt is an estimate that depends on the width of the vector.
_STRICT: dict[str, Callable[..., Any]] = {
    "div": _quotient,
    "rsqrt": lambda x: lax.div(x.dtype.type(1), _sealed(lax.sqrt(x))),
}


class _Run(NamedTuple):
    """Values, (lanes, width), that go to consecutive places from `index + offset`."""

    index: Any
    offset: int
    values: Any


class _Emitter:
    def __init__(self, kernel: Kernel, wide: Container[Node]) -> None:
        self.kernel, self.wide = kernel, wide
        self.strided = functools.cache(lambda table: strides.as_strided(table.data))

    def read(self, node: Node, known: dict[Any, Any], is_wide: bool = False) -> Any:
        if node.dtype != np.float32 or is_wide == (node in self.wide):
            return known[node]
        with jax.enable_x64(True):
            return lax.convert_element_type(known[node], np.float64 if is_wide else np.float32)

    def evaluate(self, node: Node, known: dict[Any, Any]) -> Any:
        args = [self.read(arg, known, node in self.wide) for arg in node.args]
        if node.is_static:
            return node.data
        if node.op == "load":
            (buffer, offset), index = node.data, node.args[0]
            if index.op == "const":
                at = min(max(int(index.data) + offset, 0), buffer.size - 1)
                return lax.index_in_dim(known[buffer], at, keepdims=False)
            at_strides = self.strided(index) if index.op == "table" else None
            return strides.take(known[buffer], args[0], offset, at_strides)
        if node.op == "convert":
            # On a GPU, XLA drops a rounding that is widened again.
            is_rounded = node.args[0].op == "convert" and node.args[0].dtype == np.float32
            return lax.convert_element_type(_sealed(*args) if is_rounded else args[0], node.dtype)
        if node.op == "integer_pow":
            return lax.integer_pow(args[0], node.data)
        if node.op in _STRICT and node in self.kernel.strict:
            return _STRICT[node.op](*args)
        return (_OPERATIONS.get(node.op) or getattr(lax, node.op))(*args)

    def runs(
        self, stores: Sequence[Store], loop: Loop, known: dict[Any, Any], fill: float
    ) -> list[_Run]:
        lanes, is_long = loop.lanes, len(loop.nodes) > _MAX_PLAIN_NODES
        by_index: dict[Node, dict[int, Any]] = {}
        for store in stores:
            own = by_index.setdefault(store.index, {})
            value = self.read(store.value, known)
            own[store.offset] = jnp.add(own[store.offset], value) if store.offset in own else value
        found = []
        for index, own in by_index.items():
            repeats = self.strided(index) if index.op == "table" else None
            if index.op == "const":
                repeats = strides.Strided(int(index.data), (lanes,), (0,))
            for _, run in itertools.groupby(enumerate(sorted(own)), lambda pair: pair[1] - pair[0]):
                offsets = [offset for _, offset in run]
                columns = [jnp.broadcast_to(own[offset], lanes) for offset in offsets]
                at = known[index] if index.is_static else jnp.broadcast_to(known[index], lanes)
                if repeats is not None and 0 in repeats.steps:
                    at = repeats.without_repeats()
                    columns = [_summed(column, repeats, fill) for column in columns]
                if is_long and len(columns) > 1:
                    # On a GPU, XLA would compute all that a column needs again for each.
                    columns = lax.optimization_barrier(columns)
                found.append(_Run(at, offsets[0], jnp.stack(columns, axis=1)))
        return found

    def values(self, inputs: Sequence[jax.Array], nodes: Sequence[Node]) -> dict[Any, Any]:
        """Of the kernel's inputs, and of these nodes, whose operands come first."""
        kernel = self.kernel
        known: dict[Any, Any] = dict(zip(kernel.inputs, inputs))
        decisive = {node.data[0] for node in kernel.strict if node.op == "load"}
        known |= {b: stored(known[b]) for b in kernel.inputs if b in decisive or b.is_computed_once}
        for node in nodes:
            if node not in known:
                known[node] = self.evaluate(node, known)
                if node in kernel.strict and node.op not in _EXACT:
                    settle = _with_short_digits if node in self.wide else _sealed
                    known[node] = settle(known[node])
        return known

    def __call__(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        kernel = self.kernel
        known = self.values(inputs, [node for loop in kernel.loops for node in loop.nodes])
        runs: dict[Buffer, list[_Run]] = {buffer: [] for buffer in kernel.outputs}
        for loop in kernel.loops:
            for buffer, fill in zip(kernel.outputs, kernel.fills):
                own = [store for store in loop.stores if store.buffer is buffer]
                runs[buffer] += self.runs(own, loop, known, fill)
        bases = {buffer: known[base] for buffer, base in kernel.bases.items()}
        return [_written(b, f, runs[b], bases.get(b)) for b, f in zip(kernel.outputs, kernel.fills)]


def _summed(column: Any, repeats: strides.Strided, fill: float) -> Any:
    axes = tuple(axis for axis, step in enumerate(repeats.steps) if not step)
    column = column.reshape(repeats.shape)
    if all(repeats.shape[axis] == 1 for axis in axes):
        return column.reshape(-1)
    total = column.any(axes) if column.dtype == bool else column.sum(axes, dtype=column.dtype)
    if np.signbit(fill) and column.dtype.kind == "f":
        # XLA starts a sum at +0.0.
        total = jnp.where(is_masked(column).all(axes), -0.0, total)
    return total.reshape(-1)


def _gathered(buffer: Buffer, fill: Any, runs: Sequence[_Run]) -> Any | None:
    """The buffer as a rearrangement of the values, if no two of them meet."""
    count = sum(run.values.size for run in runs)
    if buffer.size > 8 * count or not all(isinstance(run.index, np.ndarray) for run in runs):
        return None
    places = np.concatenate(
        [
            (
                run.index.astype(np.int64)[:, None] + run.offset + np.arange(run.values.shape[1])
            ).ravel()
            for run in runs
        ]
    )
    kept = np.flatnonzero((places >= 0) & (places < buffer.size))
    source = np.full(buffer.size, count, INDEX)
    source[places[kept]] = kept
    written = int(np.count_nonzero(source != count))
    if written < len(kept):
        return None
    pieces = [run.values.reshape(-1) for run in runs] + [fill[None]] * (written < buffer.size)
    return strides.take(jnp.concatenate(pieces), source, 0, strides.as_strided(source))


def _written(buffer: Buffer, start: float, runs: Sequence[_Run], base: Any) -> jax.Array:
    fill = jnp.asarray(np.array(start).astype(buffer.dtype))
    if (total := _gathered(buffer, fill, runs) if runs else None) is not None:
        return total if base is None else jnp.add(base, total)
    total = jnp.full(buffer.size, fill) if base is None else base
    for run in runs:
        (lanes, width), at = run.values.shape, run.index
        if isinstance(at, np.ndarray) and at[0] >= 0 and (np.diff(at) == width).all():
            before = int(at[0]) + run.offset
            edges = (before, buffer.size - before - lanes * width, 0)
            total = jnp.add(total, lax.pad(run.values.reshape(-1), fill, [edges]))
            continue
        places = jnp.asarray(at)[:, None] + np.arange(width, dtype=INDEX) + np.int32(run.offset)
        slots = total.at[places]
        combine = slots.max if buffer.dtype == bool else slots.add
        total = combine(run.values, mode="drop", wrap_negative_indices=False)
    return total


def compile_kernel(kernel: Kernel) -> Callable[[Sequence[jax.Array]], list[jax.Array]]:
    """A function from flat arrays for `kernel.inputs` to flat arrays for `kernel.outputs`."""
    wide = {node for loop in kernel.loops for node in precision.wide(loop)}
    if len(wide) <= _MAX_ALWAYS_WIDE:
        return _Emitter(kernel, wide)
    signs = [sign for loop in kernel.loops for sign in precision.signs(loop)]
    narrow = _Emitter(kernel, ())

    def run(inputs: Sequence[jax.Array]) -> list[jax.Array]:
        known = narrow.values(inputs, reachable(sign.value for sign in signs))
        shown = [sign.shows(jnp.abs(known[sign.value])).any() for sign in signs]
        return lax.cond(jnp.stack(shown).any(), _Emitter(kernel, wide), narrow, list(inputs))

    return run


def is_plain(kernel: Kernel) -> bool:
    """Whether this is short elementwise code, which XLA fuses with its neighbours just as well."""
    nodes = [node for loop in kernel.loops for node in loop.nodes]
    stores = [store for loop in kernel.loops for store in loop.stores]
    if len(nodes) > _MAX_PLAIN_NODES or len(stores) > 2 * len(kernel.outputs):
        return False
    # The back ends agree on arithmetic, but each has its own elementary functions.
    if any(node.op in ELEMENTARY for node in kernel.strict):
        return False
    indices = {store.index for store in stores} | {n.args[0] for n in nodes if n.op == "load"}
    return all(
        index.op == "const" or (index.op == "table" and strides.as_strided(index.data) is not None)
        for index in indices
    )
