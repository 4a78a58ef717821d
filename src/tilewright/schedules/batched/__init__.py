"""Batches of small matrices on a GPU. Many tiles share a block, and go from memory straight into registers."""
