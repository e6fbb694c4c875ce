"""Chooses what a load reads in the lanes that constant masks discard, as at the edge of a grid.

Any entry will do there, so each vector of lanes reads consecutive ones where it can.
"""

import numpy as np

from simjac._engine.ir.kernel import Loop
from simjac._engine.ir.nodes import Node


def read_lanes(loop: Loop) -> dict[Node, np.ndarray]:
    """For each load that some lanes discard, a mask of the others."""
    masks = {node.args[0] for node in loop.nodes if node.op == "select"}
    # Sets of lanes are the bits of an integer, since a long loop has one for each node.
    packed = {mask: int.from_bytes(np.packbits(mask.data)) for mask in masks if mask.op == "table"}
    if not packed:
        return {}
    size = -(-loop.lanes // 8)
    every = 2 ** (8 * size) - 1
    read = {node: every for store in loop.stores for node in (store.index, store.value)}
    found = {}
    for node in reversed(loop.nodes):
        own = read.pop(node)
        shares = [own] * len(node.args)
        if node.op == "select" and node.args[0] in packed:
            shares[1:] = own & packed[node.args[0]], own & ~packed[node.args[0]]
        for arg, share in zip(node.args, shares):
            read[arg] = read.get(arg, 0) | share
        if node.op == "load" and node.lanes and own != every:
            bits = np.frombuffer(own.to_bytes(size), np.uint8)
            found[node] = np.unpackbits(bits, count=loop.lanes).view(bool)
    return found


def filled(table: np.ndarray, is_read: np.ndarray, width: int, least: int, most: int) -> np.ndarray:
    """The same indices where they are read. New ones lie from `least` to `most`."""
    whole, steps, table = len(table) // width * width, np.arange(width), table.copy()
    vectors, read = (own[:whole].reshape(-1, width) for own in (table, is_read))
    first = read.argmax(axis=1)
    starts = vectors[np.arange(len(first)), first] - first
    starts[~read.any(axis=1)] = max(least, 0)
    runs = starts[:, None] + steps
    fits = ((vectors == runs) | ~read).all(axis=1) & (least <= starts) & (runs[:, -1] <= most)
    vectors[fits] = runs[fits]
    return table
