"""Gives a sum lanes only for the terms that vary, as when all pairs meet an adjacency matrix."""

from collections.abc import Iterator, Sequence

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.builder import equals
from simjac._engine.ir.nodes import INDEX, Node
from simjac._engine.ir.zeros import Zeros

Use = tuple[Node, np.ndarray]  # a value, and the place of each of its lanes


def _is_zero_outside(value: Node, mask: Node) -> bool:
    return value.op == "select" and value.args[0] is mask and equals(value.args[2], 0)


def thinned(zeros: Zeros, uses: Sequence[Use]) -> Iterator[Use]:
    """The other lanes keep their values, which may be NaN, but have no derivative."""
    nodes, loops = zeros.nodes, dict[int, list[Node]]()
    is_long = lambda value: value.lanes >= tuning.LEAST_THINNED and not value.linear
    for value in filter(is_long, (value for value, _ in uses)):
        loops.setdefault(value.lanes, []).append(value)
    masks = {lanes: zeros.either(zeros.varying, own) for lanes, own in loops.items()}
    is_thin = lambda m: m.lanes and np.count_nonzero(m.data) <= tuning.MAX_DENSITY * m.lanes
    kept = {
        n: np.flatnonzero(mask.data).astype(INDEX) for n, mask in masks.items() if is_thin(mask)
    }
    for value, places in uses:
        if not (is_long(value) and value.active and value.lanes in kept):
            yield value, places
            continue
        mask, lanes = masks[value.lanes], kept[value.lanes]
        yield nodes.remap(value, nodes.table(lanes)), places.flat[lanes]
        if not _is_zero_outside(value, mask):
            nothing = nodes.const(-0.0, value.dtype)
            yield nodes.apply("select", mask, nothing, nodes.apply("stop", value)), places
