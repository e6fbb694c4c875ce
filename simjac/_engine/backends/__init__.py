"""Stage 5: run scheduled kernels, through XLA or as native code."""
