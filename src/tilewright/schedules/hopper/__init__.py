"""The Hopper schedule: persistent blocks in which one warp feeds the matrix cores through TMA."""
