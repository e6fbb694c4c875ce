"""Where elimination would fill in, sweeps coloured columns through the coarse graph instead."""
