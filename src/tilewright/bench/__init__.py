"""Measures Tilewright beside the best peer installed. Every kernel is checked before it is timed."""
