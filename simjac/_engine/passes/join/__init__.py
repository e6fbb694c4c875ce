"""Stage 4: the coarse graph, whose vertices are buffers and whose edges are matrices."""
