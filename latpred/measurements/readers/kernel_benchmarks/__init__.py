"""Harnesses and autotuners that time one kernel at a time."""
