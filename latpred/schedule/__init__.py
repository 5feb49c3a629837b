"""What every workload is lowered to, and what is done with it.

    launches.py     a schedule: kernels launched on streams, with repeats folded
    pricing.py      the time of each distinct kernel, and their sum
    simulate.py     when each launch starts and ends, and so the wall time
    timeline.py     that, as a file for Perfetto

Whether a workload fits is decided by `core.memory.count_memory`, which single kernels use too.
"""
