"""Sorts the steps of a loop that works in place into groups, each of which can run at once."""

import numpy as np


def groups(reads: np.ndarray, writes: np.ndarray, size: int, most: int) -> list[np.ndarray] | None:
    """None if they are more than `most`. Each step has a row of places; `size` is no place.

    A group reads what the groups before it left, and then writes in the order of its steps.
    """
    written, touched = np.full(size + 1, -1), np.zeros(size + 1, int)
    levels = np.empty(len(reads), int)
    for step, (read, write) in enumerate(zip(reads, writes)):
        levels[step] = level = max(written[read].max(initial=-1) + 1, touched[write].max(initial=0))
        if level >= most:
            return None
        touched[read] = np.maximum(touched[read], level)
        touched[write] = written[write] = level
        touched[size], written[size] = 0, -1
    return [np.flatnonzero(levels == level) for level in range(levels.max() + 1)]
