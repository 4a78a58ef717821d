"""Devices: memory, compiling, and launching. They run programs, and know nothing of matrices."""
