"""Stage 2: find the small scalar programs that a function repeats over its arrays."""
