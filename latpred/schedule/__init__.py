"""What every workload is lowered to, and what is done with it.

    launches.py     a schedule: kernels (kernel.py) on streams, with repeats (folding.py)
    pricing.py      each distinct kernel's time and their sum, with its interval (interval.py)
    network.py      what a collective takes between nodes, and host_link.py a copy to the host
    simulate.py     when each launch starts and ends, and so the wall time
    timeline.py     that, as a file for Perfetto
    ops_table.py    the prices as a DataFrame
    own_data.py     how much of them rests on the user's measurements

Whether a workload fits is decided by `core.memory.count_memory`.

To price a schedule is to predict its kernels' times. To play it is to simulate when each runs.
"""
