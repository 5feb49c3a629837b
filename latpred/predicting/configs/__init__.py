"""Choosing among a kernel's configurations.

given       the caller's configurations and shape, as checked columns
unmeasured  the times of Triton's usual matmul, with no measurements
ranking     `rank`, for that matmul or for a learned op
pruning     `pruner`, which does it inside Triton's autotuner
"""
