"""Seeded random products that qualify a device: `tilewright check --random`."""
