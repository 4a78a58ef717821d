"""Chooses a schedule for a problem."""
