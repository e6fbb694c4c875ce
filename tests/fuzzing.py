"""Runs a seeded check for some minutes, from the command line: MINUTES [FIRST_SEED]."""

import sys
import time

import jax


def fuzz(check):
    """Prints each seed that fails, and exits with an error if any did."""
    jax.config.update("jax_enable_x64", True)
    deadline = time.monotonic() + 60 * float(sys.argv[1])
    first = seed = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
    failures = 0
    while time.monotonic() <= deadline:
        if seed % 20 == 0:
            jax.clear_caches()
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        seed += 1
    print(f"{failures} of {seed - first} seeds failed")
    sys.exit(failures > 0)
