"""Writes a planned product as files that need no Python: kernels, a manifest, and a wrapper made from that manifest."""
