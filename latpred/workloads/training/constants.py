"""What is fitted to whole training runs. `benchmarks/training.py --update` writes the values."""

from __future__ import annotations

from typing import NamedTuple

from latpred.schedule.power import POWER_LOSS


class TrainingConstants(NamedTuple):
    # The host's time for each kernel, with the framework's Python around it. FSDP and
    # `transformers` call torch's operators directly, and take an eager step's time.
    megatron_launch_us: float = 54.6
    nanotron_launch_us: float = 89.0
    # The error that none of a step's kernels has, as a factor each way.
    own_factor: float = 1.21
    power_loss: float = POWER_LOSS
