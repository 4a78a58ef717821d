"""Reductions in epilogues: in registers, then across lanes, then across tiles in a fixed order."""
