"""Sums of kernels' times that are drawn at random, to check a total's interval against."""

import collections

import numpy as np

from latpred.schedule import interval

DRAWS = 40_000
END = 1.645  # of a normal's 90% interval


def drawn_sums(parts, own_factor=1.0):
    """Each kernel is log-normal on each side of its estimate, with the 90% interval of its part."""
    rng = np.random.default_rng(0)
    normals = collections.defaultdict(lambda: rng.normal(size=DRAWS) / END)
    across, in_op = interval.SHARED_ACROSS_OPS, interval.SHARED_IN_OP
    sums = np.zeros(DRAWS)
    for op, kernel, ms, low_ms, high_ms in parts:
        variances = {(): across, (op,): in_op - across, (op, kernel): 1 - in_op}
        z = sum(np.sqrt(variance) * normals[key] for key, variance in variances.items())
        sums += ms * np.where(z > 0, high_ms / ms, ms / low_ms) ** z
    return sums * own_factor ** normals["own"]


def drawn_ends(ops, own_factor):
    """The 90% interval of the sum of a result's `ops`."""
    kernels = ops["dtype"] + ops["shape"]
    parts = zip(ops["op"], kernels, ops["gpu_time_ms"], ops["low_ms"], ops["high_ms"], strict=True)
    return tuple(np.quantile(drawn_sums(parts, own_factor), [0.05, 0.95]))
