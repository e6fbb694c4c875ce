"""Operator edges: calls that can only be applied, forwards or backwards, to columns.

Where a call acts on a batch, columns that touch different elements share one application.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import INDEX, Buffer
from simjac._engine.ir.program import Call, Linearisation
from simjac._engine.passes.eliminate.labels import unsigned
from simjac._engine.passes.join import applications, calls, dense, layers, masked
from simjac._engine.passes.join.matrix import Dense, Entry, Matrix, add, collect, identity
from simjac._engine.passes.join.products import multiply
from simjac._engine.passes.join.storage import Storage


class Operator:
    """The Jacobian of a call, or with `reverse` its transpose, from `sources` to `targets`."""

    def __init__(self, storage: Storage, about: Linearisation, reverse: bool) -> None:
        self._storage, self._about, self._reverse = storage, about, reverse
        ends = (
            [about.call.inputs[i] for i in about.moving],
            [about.call.outputs[i] for i in about.kept],
        )
        self.sources, self.targets = ends[::-1] if reverse else ends
        inputs, outputs = calls.layouts(about)
        self._batch = math.prod(inputs[0].batch_shape)
        self._layouts = (outputs, inputs) if reverse else (inputs, outputs)

    def _core(self, buffers: Sequence[Buffer]) -> int:
        return sum(buffer.size for buffer in buffers) // self._batch

    def _apply(
        self, seeds: Sequence[Buffer | None], slots: int, views: Sequence[Any]
    ) -> list[Buffer]:
        """`views` make (slots, size) arrays of the seeds; the results are like those, flat.

        Both keep masks if the storage does.
        """
        about, dtype = self._about, self._storage.algebra.dtype
        known = calls.coefficients(about.call)
        for buffer in (*self.sources, *self.targets):
            self._storage.check(slots * buffer.size, dtype.itemsize)
        scratch = slots * applications.kept_entries(about.call)
        scratch += self._reverse * applications.history_entries(about.call)
        self._storage.check(scratch, dtype.itemsize)
        self._storage.spend(slots * about.call.work)

        def applied(about: Linearisation, *args: Any) -> list[Any]:
            # XLA would apply the operator to constant seeds while it compiles, and slowly.
            given = iter(jax.lax.optimization_barrier(args[len(known) :]))
            stacks = [seed and view(next(given)) for seed, view in zip(seeds, views)]
            results = on_columns(about, args[: len(known)], self._reverse)(stacks)
            return [
                jnp.full(out.size, -0.0, dtype) if result is None else result.astype(dtype).ravel()
                for result, out in zip(results, outputs)
            ]

        on_columns = masked.of_call if self._storage.keeps_masks else applications.on_columns
        inputs = known + [seed for seed in seeds if seed is not None]
        outputs = [Buffer(slots * target.size, dtype) for target in self.targets]
        call = Call(functools.partial(applied, about), inputs, outputs, slots * about.call.flops)
        if about.call.has_fine_masks:
            call.hasty = Call(functools.partial(applied, about.hasty), inputs, outputs)
        call.scratch = scratch * dtype.itemsize
        return self._storage.program.add_call(call)

    def _seed(self, is_masked: bool, view: Callable[[Any], Any]) -> Callable[[Any], Any]:
        is_plain = self._storage.keeps_masks and not is_masked
        return (lambda flat: view(unsigned(flat))) if is_plain else view

    def _on_whole_columns(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        storage = self._storage
        blocks = [m.dense + dense.of_groups(storage, m) for m in matrices]
        columns = functools.reduce(np.union1d, [block.columns for own in blocks for block in own])
        seeds = [
            dense.total(storage, own, np.arange(source.size), columns) if own else None
            for own, source in zip(blocks, self.sources)
        ]
        views = [seed and self._seed(seed.masked, seed.transposed().view) for seed in seeds]
        results = self._apply([seed and seed.buffer for seed in seeds], len(columns), views)
        width, is_masked = matrices[0].shape[1], storage.keeps_masks
        return [
            Matrix((t.size, width), dense=[Dense(np.arange(t.size), columns, own, is_masked, True)])
            for t, own in zip(self.targets, results)
        ]

    def _touches(self, matrices: Sequence[Matrix]) -> tuple[np.ndarray, list[np.ndarray | None]]:
        """The sorted keys of the (batch element, column) pairs, and each stored entry's key."""
        keys: list[np.ndarray | None] = []
        for matrix, layout in zip(matrices, self._layouts[0]):
            stored = self._storage.static(matrix)
            if stored is None:
                keys.append(None)
                continue
            element = layout.elements().astype(np.int64)
            row, column, _ = stored.tiles(1, 1)
            keys.append(element[row] * matrix.shape[1] + column)
        return np.unique(np.concatenate([own for own in keys if own is not None])), keys

    def _on_shared_columns(self, matrices: Sequence[Matrix], most: float) -> list[Matrix] | None:
        """None if that takes more than `most` applications."""
        storage, nodes, width = self._storage, self._storage.nodes, matrices[0].shape[1]
        pairs, keys = self._touches(matrices)
        element, column = np.divmod(pairs, width)
        slot = np.arange(len(pairs)) - np.searchsorted(element, element)
        slots = int(slot.max()) + 1
        if slots > most:
            return None
        seeds: list[Buffer | None] = []
        views: list[Any] = []
        for matrix, own in zip(matrices, keys):
            stored = storage.static(matrix)
            seeds.append(stored and stored.buffer)
            if stored is None or own is None:
                views.append(None)
                continue
            row, _, at = stored.tiles(1, 1)
            storage.check(slots * matrix.shape[0], 16)
            source = np.full((slots, matrix.shape[0]), len(at), INDEX)
            source[slot[np.searchsorted(pairs, own)], row] = at
            view = functools.partial(jnp.take, indices=source, mode="fill", fill_value=-0.0)
            views.append(self._seed(stored.masked, view))
        results = []
        for target, layout, buffer in zip(
            self.targets, self._layouts[1], self._apply(seeds, slots, views)
        ):
            storage.check(len(pairs) * target.size // self._batch)
            rows = layout.by_batch()[element]
            cuts = (
                range(rows.shape[1]) if rows.shape[1] <= tuning.MAX_UNROLLED_CORE else [slice(None)]
            )
            entries = []
            for cut in cuts:
                own = rows[:, cut].reshape(len(pairs), -1)
                load = nodes.load(buffer, *nodes.positions(own + slot[:, None] * target.size))
                across = nodes.positions(np.broadcast_to(column[:, None], own.shape))
                if label := storage.algebra.decode(load, storage.keeps_masks):
                    entries.append(Entry(own.size, *nodes.positions(own), *across, label))
            results.append(collect(storage.algebra, (target.size, width), entries))
        return results

    def _directly(self, matrices: Sequence[Matrix], most: float) -> list[Matrix] | None:
        if self._batch > 1 and all(m.is_static and not m.dense for m in matrices):
            return self._on_shared_columns(matrices, tuning.SPARE_APPLICATIONS * most)
        columns = np.count_nonzero(sum(matrix.T.row_counts for matrix in matrices))
        return self._on_whole_columns(matrices) if columns <= most else None

    def _blocks(self) -> list[list[Matrix]]:
        """The whole operator: for each source, its matrix to each target."""
        blocks = []
        for i, source in enumerate(self.sources):
            seeds = [Matrix((other.size, source.size)) for other in self.sources]
            seeds[i] = identity(self._storage.algebra, source.size)
            results = self._directly(seeds, math.inf)
            assert results is not None
            blocks.append(results)
        return blocks

    def times(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        """Takes a matrix with the rows of each source, and gives one with those of each target."""
        storage = self._storage
        layer = layers.find(self._about, self._reverse)
        if layer and layer.is_quicker_for(matrices[0]):
            return [multiply(storage, layer.edge(storage), matrices[0])]
        supported = calls.directions(self._about)
        here, opposite = supported[::-1] if self._reverse else supported
        costs = [
            self._core(self.sources) if here else math.inf,
            self._core(self.targets) if opposite else math.inf,
        ]
        if self._about.call.needs_cotangents and supported[1]:
            # Columns of the identity would show a guard cotangents that the user never asked for.
            costs = [math.inf, math.inf] if self._reverse else [math.inf, 0]
            here = self._reverse
        if here and (results := self._directly(matrices, min(costs))) is not None:
            return results
        if costs[0] <= costs[1]:
            blocks = self._blocks()
        else:
            flipped = Operator(storage, self._about, not self._reverse)._blocks()
            blocks = [[matrix.T for matrix in own] for own in zip(*flipped)]
        results = [Matrix((target.size, matrices[0].shape[1])) for target in self.targets]
        for matrix, own in zip(matrices, blocks):
            for i, block in enumerate(own):
                results[i] = add(storage.algebra, results[i], multiply(storage, block, matrix))
        return results
