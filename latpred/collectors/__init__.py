"""Timing real kernels.

    sweeps/      What to time: sweep files, their shapes, and the order to run them in.
    misses.py    What to time, too: the queries that a prediction could not answer well.
    benchmarks/  The call that stands for each op, and the check of its output.
    timing/      How it is timed: the cache's state, the timers, and how many samples to take.
    workers/     Where it runs: subprocesses on this machine's devices, or on a Ray cluster's.

The calling process plans, hands out work and stores rows, and never imports torch. Kernels run in
a worker subprocess, which may crash or hang without taking anything else with it. The one
exception is `own_kernels.py`: a learned op's miss is timed in the process that has its kernel.
"""
