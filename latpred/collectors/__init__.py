"""Timing real kernels.

The calling process plans, schedules and stores, and never imports torch. Kernels run in `worker`,
a subprocess that may crash or hang without taking anything else with it.
"""
