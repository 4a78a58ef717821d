"""Schedules for CPUs. A block is one task, run by one thread with wide vectors and its own scratch."""
