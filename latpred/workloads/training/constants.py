"""What is fitted to whole training runs. `benchmarks/training.py --update` writes the values."""

from __future__ import annotations

from typing import NamedTuple


class TrainingConstants(NamedTuple):
    # The host's time for each kernel, with the framework's Python around it. FSDP and
    # `transformers` call torch's operators directly, and take an eager step's time.
    megatron_launch_us: float = 40.0
    nanotron_launch_us: float = 60.0
    # Kernels are timed in short bursts. For minutes on end a card is held to its power limit, and
    # its GEMMs and attention take this much longer.
    sustained_slowdown: float = 1.10
    # The error that none of a step's kernels has, as a factor each way.
    own_factor: float = 1.15
