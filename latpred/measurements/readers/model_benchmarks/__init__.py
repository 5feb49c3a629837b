"""Benchmarks of whole models and layers, which give runs and no rows."""
