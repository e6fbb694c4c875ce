"""Kinds of matrix product for which the size alone does not say whether to write them out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from simjac._engine import tuning
from simjac._engine.ir.nodes import Node, reachable
from simjac._engine.ir.program import Call
from simjac._engine.passes.lanes import values
from simjac._engine.passes.lanes.scalariser import Scalariser


def _moving(s: Scalariser, arg: Any) -> list[Node]:
    return [node for node in values.nodes_of(s, arg) if node.active]


def _loads(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in reachable(nodes) if node.op == "load" and node.active]


def is_weighted_sum(s: Scalariser, eqn: Any, args: Sequence[Any]) -> bool:
    """A vector times a matrix that moves, whose derivative has no more entries than that matrix."""
    (summed, _), _ = eqn.params["dimension_numbers"]
    terms = eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[a] for a in summed)
    matrices = [arg for arg, var in zip(args, eqn.invars) if var.aval.size == terms]
    return terms <= s.budget.weighted and any(_moving(s, matrix) for matrix in matrices)


def _is_pooled(s: Scalariser, load: Node) -> bool:
    stage = s.program.producer.get(load.data[0])
    if stage is None or isinstance(stage, Call):
        return stage is not None
    return sum(term.lanes for term in stage.terms) > tuning.FILL_RATIO * stage.output.size


def is_best_whole(s: Scalariser, eqn: Any, args: Sequence[Any]) -> bool:
    return _is_on_pooled(s, eqn, args) or _is_on_shared(s, eqn, args)


def has_many_weights(s: Scalariser, eqn: Any, args: Sequence[Any]) -> bool:
    """Of a convolution. Written out, each pixel would add a whole dense Hessian by the filters."""
    size, groups = eqn.invars[1].aval.size, eqn.params["feature_group_count"]
    # A pixel meets only the filters of its group, but a large stack of images is slow to plan.
    if size // groups * eqn.outvars[0].aval.size <= tuning.MAX_GROUPED_PRODUCTS:
        size //= groups
    if size > s.budget.filter:
        return True
    if not _moving(s, args[1]) or s.budget.weights == math.inf and s.budget.layers:
        return False
    # An image that an earlier filter has made brings that one's weights to every pixel.
    loads = _loads(_moving(s, args[0]))
    weights = size + sum(not load.lanes for load in loads)
    return weights > tuning.MAX_MOVING_FILTER or any(_is_pooled(s, load) for load in loads)


def _is_on_shared(s: Scalariser, eqn: Any, args: Sequence[Any]) -> bool:
    """A wide layer of a network whose weights move. Its rows all read the same earlier weights.

    Each lane would add a whole dense Hessian, where matrix products sum over the rows at once.
    """
    (summed, batch), moving = eqn.params["dimension_numbers"], [_moving(s, arg) for arg in args]
    if batch[0] or not all(moving) or s.budget.weights == math.inf:
        return False
    side = eqn.invars[1].aval.size > eqn.invars[0].aval.size
    if eqn.invars[not side].aval.size < tuning.WIDE_LAYER:
        return False
    shape = eqn.invars[side].aval.shape
    rows = math.prod(n for axis, n in enumerate(shape) if axis not in summed[side])
    shared = 0
    for node in _loads(moving[side] if rows > tuning.SHORT else ()):
        if node.args[0].is_static:
            places = len(np.unique(node.args[0].data))
            shared += places * (not node.lanes or node.lanes >= rows * places)
    return shared > s.budget.weights


def _is_on_pooled(s: Scalariser, eqn: Any, args: Sequence[Any]) -> bool:
    """A wide layer on the results of sums or calls, as on an atom's descriptors.

    Its lanes would have as many inputs as it has, so they would save no work, and compile slowly.
    """
    (summed, batch), moving = eqn.params["dimension_numbers"], [_moving(s, arg) for arg in args]
    if batch[0] or all(moving) or not any(moving):
        return False
    side = bool(moving[0])
    weights = eqn.invars[side].aval
    depth = math.prod(weights.shape[axis] for axis in summed[side])
    if not (4 < depth < weights.size and tuning.WIDE_LAYER <= weights.size <= tuning.MAX_HIDDEN**2):
        return False
    return not s.budget.layers or any(_is_pooled(s, load) for load in _loads(moving[not side]))
