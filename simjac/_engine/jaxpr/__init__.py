"""Stage 1: everything that asks JAX about a function, at the level of whole arrays."""
