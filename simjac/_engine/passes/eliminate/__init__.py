"""Stage 3: vertex elimination on the scalar graph of one loop."""
