"""Stage 5: schedule the program into kernels, and run them through XLA or as native code."""
