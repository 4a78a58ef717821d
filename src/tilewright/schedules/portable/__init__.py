"""Schedules for the ordinary cores of any GPU. No value is wider than four lanes, which every language has."""
