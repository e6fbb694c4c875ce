"""Lets a loop that works in place carry only what its last few steps wrote."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from simjac._engine import tuning


class Recent(NamedTuple):
    """The carry holds the writes of `depth` steps, the latest first.

    Attributes:
        is_written: for each step in turn and each of its reads, whether a step wrote that place.
        sources: where in the carry those reads lie; one row, if all steps agree.
    """

    depth: int
    width: int
    is_written: np.ndarray
    sources: np.ndarray

    def rows(self, reverse: bool) -> list[np.ndarray]:
        """To scan."""
        stacks = [own for own in (self.is_written, self.sources) if own.ndim == 2]
        return [own[:: -1 if reverse else 1] for own in stacks]

    def read(self, kept: Any, is_written: Any, sources: Any = None) -> tuple[Any, Any]:
        values = kept[self.sources if sources is None else sources]
        # A read that no write ever reaches must not seem to depend on one.
        return is_written, jnp.where(self.is_written.any(0), values, 0)

    def after(self, kept: Any, values: Any) -> Any:
        return jnp.concatenate([values, kept[: -self.width]])


def _last_writes(reads: np.ndarray, writes: np.ndarray, size: int) -> np.ndarray:
    """For each read, the last write to its place by an earlier step, counted flat; or -1."""
    keys = np.sort(writes.ravel().astype(np.int64) * writes.size + np.arange(writes.size))
    starts = np.arange(0, writes.size, writes.shape[1])[:, None]
    before = np.searchsorted(keys, reads.astype(np.int64) * writes.size + starts) - 1
    places, numbers = np.divmod(keys[before], writes.size)
    return np.where((before >= 0) & (places == reads) & (reads < size), numbers, -1)


def found(reads: np.ndarray, writes: np.ndarray, adds: np.ndarray, size: int) -> Recent | None:
    """Each step has a row of places; `size` is no place. A write that `adds` reads its place last.

    None if that would carry much of the array.
    """
    if reads.size > tuning.MAX_MAPPED_SIZE:  # too many to sort while planning
        return None
    (length, width), in_order = writes.shape, np.sort(writes)
    if not width or adds.any() and ((np.diff(in_order) == 0) & (in_order[:, 1:] < size)).any():
        return None
    if adds.any():
        reads = np.hstack([reads, np.where(adds, writes, size)])
    last = _last_writes(reads, writes, size)
    ages = np.arange(length)[:, None] - 1 - last // width
    depth = 1 + int(ages.max(initial=0, where=last >= 0))
    if depth * width > tuning.MAX_RECENT_SHARE * size:
        return None
    sources = np.where(last >= 0, ages * width + last % width, 0).astype(np.int32)
    is_steady = ((sources == sources.max(0)) | (last < 0)).all()
    return Recent(depth, width, last >= 0, sources.max(0) if is_steady else sources)
