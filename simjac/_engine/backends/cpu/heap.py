"""Lets a large result reuse the memory of the one before it.

XLA takes each result from `malloc`. glibc raises its thresholds by itself until it keeps blocks of
the sizes that a program frees, but stops at 32 MiB. Past that every call gets fresh pages, and
clearing them can take longer than the kernel. So the same rule is carried further here.
"""

import ctypes
import os
import platform

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC_BYTES = 2**25
_MOST_BYTES = 2**28  # a process holds on to a few freed blocks, so they must not be huge
_SLACK_BYTES = 2**20  # for malloc's header and XLA's alignment

_threshold = _GLIBC_BYTES


def keep_blocks_of(sizes: list[int]) -> None:
    """Has glibc keep freed blocks of these sizes, in bytes. This holds for the whole process."""
    global _threshold
    wanted = max((size + _SLACK_BYTES for size in sizes if size <= _MOST_BYTES), default=0)
    if not _is_allowed() or platform.libc_ver()[0] != "glibc":
        return
    # Freeing a block, untouched, moves glibc's own rule. This one leaves room for scratch buffers.
    np.empty(min(2 * max(sizes), _GLIBC_BYTES - _SLACK_BYTES), np.uint8)
    if wanted > _threshold:
        mallopt = ctypes.CDLL(None).mallopt
        # Before 2.35 glibc refuses, and setting only the second would stop it adapting.
        if mallopt(_M_MMAP_THRESHOLD, wanted):
            mallopt(_M_TRIM_THRESHOLD, 2 * wanted)
        _threshold = wanted


def _is_allowed() -> bool:
    setting = os.environ.get("SIMJAC_MALLOC", "").lower() or "system"
    if setting not in ("reuse", "system"):
        raise ValueError(
            f"SIMJAC_MALLOC is {setting!r}; set it to 'reuse' or 'system', or unset it"
        )
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_", "MALLOC_TOP_")) for name in os.environ
    )
    return setting == "reuse" and not is_tuned
