"""Products with any epilogue, as one operator with gradients."""
