"""Each op's collector entry: what it runs on, what it refuses, and what its random shapes are.

Nothing here needs torch, so planning a sweep stays quick. The calls themselves are one folder up.
"""

from latpred.collectors.benchmarks.entries import attention, images, layers, matmul, vector

BUILT_IN = matmul.COLLECTORS | attention.COLLECTORS | images.COLLECTORS | vector.COLLECTORS
BUILT_IN |= layers.COLLECTORS
