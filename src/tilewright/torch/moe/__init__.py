"""Mixture-of-experts layers.

A *choice* is one of a token's `top` experts. Sorted by expert, each choice has a *slot*: its row in the grouped
products. Skipped choices take the last slots, whose rows those products leave zero.
"""
