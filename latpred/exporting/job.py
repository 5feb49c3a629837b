"""What a simulator's writer is given, and what it returns."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from latpred.architectures.architecture import Architecture
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import ASSUMED
from latpred.core.memory import GIB, device_bytes
from latpred.errors import QueryError
from latpred.exporting.grids import TableLimits
from latpred.exporting.tally import Tally
from latpred.schedule.kernel import Kernel, as_op
from latpred.schedule.launches import count_kernels
from latpred.workloads.serving.deployment import Batch, Deployment, Layout
from latpred.workloads.serving.memory import Footprint
from latpred.workloads.serving.step import Step

_NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,99}", re.ASCII)
_LONGEST_STEM = 80  # leaves a name room for a suffix
_ASSUMED_MEM_GIB = 80.0


@dataclass
class Profile:
    """Files by their paths within the export."""

    tables: dict[str, pd.DataFrame]
    usage: str  # how to give them to the simulator
    texts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    deployment: Deployment  # its layout is replaced by each of `ranks`
    gpu: GpuSpec
    ranks: list[int]  # the tensor-parallel sizes
    limits: TableLimits
    tally: Tally
    out: Path
    hardware_name: str
    model_name: str

    @property
    def model(self) -> Architecture:
        return self.deployment.model

    @property
    def activations(self) -> str:
        return self.deployment.precision.activations

    @property
    def link_gbs(self) -> float:
        return self.deployment.engine.link_gbs or self.gpu.link_gbs or ASSUMED["link_gbs"]

    @property
    def mem_gib(self) -> float:
        """As CUDA reports it. The simulators take their own reserves from that."""
        total = device_bytes(self.gpu)
        return _ASSUMED_MEM_GIB if total is None else round(total / GIB, 2)

    @property
    def memory_notes(self) -> list[str]:
        """For a simulator that cannot run without the memory's size."""
        if self.gpu.mem_gb:
            return []
        return [f"{self.gpu.id} has no mem_gb, so the export says {self.mem_gib:g} GiB. Add it."]

    def fit_notes(self) -> list[str]:
        """The sizes at which an engine would not start, whatever a simulator makes of them."""
        deployments = {tp: replace(self.deployment, layout=Layout(tp=tp)) for tp in self.ranks}
        sizes = [
            str(tp)
            for tp, deployment in deployments.items()
            if Footprint(deployment, 1).memory(self.gpu, 1).fits is False
        ]
        if not sizes:
            return []
        return [
            f"It does not fit: with tp={','.join(sizes)} and one pipeline stage, {self.model.name} "
            f"leaves {self.gpu.id} no room to serve. The times are as if it did."
        ]

    def kernels(self, tp: int, batch: Batch, ep: int = 1) -> Counter[Kernel]:
        """One rank's calls in a step."""
        deployment = replace(self.deployment, layout=Layout(tp=tp, ep=ep))
        return Counter(count_kernels(Step(deployment, batch).schedule))

    def collective(self, op: str, backend: str = "") -> Kernel:
        """One over the deployment's link, whose `numel` and `gpus` are still to be given."""
        link = {"link_gbs": self.deployment.engine.link_gbs}
        return as_op(op, op, self.activations, link)._replace(backend=backend)


def file_name(text: str) -> str:
    """A GPU's or a model's name, made safe as one part of a path."""
    return re.sub(r"[^A-Za-z0-9.+-]+", "_", text).strip("_.+-")[:_LONGEST_STEM] or "unnamed"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise QueryError(
            f"{name!r:.110} cannot name a folder. Use up to 100 letters, digits, '_', '.', '+' "
            "and '-', with a letter or a digit first."
        )
    return name
