"""A profiler trace on another GPU. In the order that it is worked out:

recording.py    the trace's kernels, in groups that did the same work
activity.py     who waited for whom in the trace
lowering.py     that, as a schedule
ratios.py       a call of known shape, on the other GPU
rules.py        any other kernel, on the other GPU
wall_time.py    the schedule, played with those times
predict.py      `replay`: all of that, with its `notes`
"""
