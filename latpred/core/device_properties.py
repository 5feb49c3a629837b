"""Which listed card a device is, by what its driver reports besides its name.

ROCm often has no name for a card, and one name can cover boards of several sizes.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from latpred.core import catalog
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError

# A name made of these alone is what a driver says of a card that its tables lack.
_GENERIC_WORD = re.compile(
    r"amd|ati|nvidia|radeon|instinct|tm|graphics|device|gpu|accelerator|series|unknown|n|a|vf|oam|"
    r"gfx\w+|sramecc|xnack|(0x)?7[0-9a-f]{3}"
)
# What a driver reports, in GiB, over the datasheet's GB. ECC and firmware take up to a tenth.
_REPORTED_SHARE = (0.87, 1.05)
# A compute partition has at most half of its board's SMs, and a MIG slice of 4 in 7 about as many.
_LARGEST_PARTITION = 0.6


class DeviceProperties(NamedTuple):
    """What a profiler recorded of a device. Whatever it left out is empty."""

    name: str = ""
    architecture: str = ""  # "gfx942", or the major and minor version, such as "9.0"
    sms: int | None = None
    memory_bytes: int | None = None

    @property
    def is_nameless(self) -> bool:
        return all(map(_GENERIC_WORD.fullmatch, re.findall(r"[^\W_]+", self.name.lower())))

    def describe(self) -> str:
        figures = [
            self.architecture and f"architecture {self.architecture}",
            self.sms and f"{self.sms} SMs or CUs",
            self.memory_bytes and f"{self.memory_bytes / 2**30:.0f} GiB",
        ]
        return ", ".join(map(str, filter(None, figures)))

    def allow(self, spec: GpuSpec) -> bool:
        """Whether the device could be this card."""
        architecture = self.architecture.partition(":")[0]  # as in gfx942:sramecc+:xnack-
        if architecture and spec.compute_capability and architecture not in _architectures(spec):
            return False
        if self.sms and self.sms != spec.sms:
            return False
        if not (self.memory_bytes and spec.mem_gb):
            return True
        low, high = _REPORTED_SHARE
        return low <= self.memory_bytes / 2**30 / spec.mem_gb <= high


def _architectures(spec: GpuSpec) -> tuple[str, ...]:
    """HIP gives a target's digits but the last as its version: gfx942 is 9.4, and gfx90a 9.0."""
    if target := re.fullmatch(r"gfx(\d+)(\d)\w", spec.compute_capability):
        return spec.compute_capability, ".".join(target.groups())
    return (spec.compute_capability,)


def listed_like(device: DeviceProperties) -> list[GpuSpec]:
    """The listed cards that have its figures. None do if it lacks the architecture or the SMs."""
    if not (device.architecture and device.sms):
        return []
    return list(filter(device.allow, catalog.listed_gpus().values()))


def _by_figures_alone(device: DeviceProperties) -> GpuSpec | None:
    if not (device.architecture and device.sms):
        return None
    alike = listed_like(device)
    if len(alike) == 1:
        return alike[0]
    cards = f"{' and '.join(spec.id for spec in alike)} alike" if alike else "no listed card"
    raise QueryError(f"it names no GPU, and its figures ({device.describe()}) fit {cards}")


def _variant(device: DeviceProperties, named: GpuSpec) -> GpuSpec | None:
    """The one variant of the named card that has the device's figures."""
    if device.sms and device.sms <= _LARGEST_PARTITION * named.sms:
        raise QueryError(
            f"its {device.name} has {device.sms} of that card's {named.sms} SMs or CUs, "
            "so it is a partition"
        )
    others = catalog.other_variants(device.name)
    variants = [
        spec
        for spec in catalog.listed_gpus().values()
        if spec != named and (spec.id in others or spec.id.startswith(named.id))
    ]
    if device.allow(named):
        # An exact name outranks a sibling with the same figures, which a short name does not.
        variants = [spec for spec in variants if spec.id in others]
    fitting = [spec for spec in (named, *variants) if device.allow(spec)]
    return fitting[0] if len(fitting) == 1 else None


def identify(device: DeviceProperties) -> GpuSpec | None:
    """The one card that has the device's figures and its name, if it has one.

    None leaves it to the name alone. Raises `QueryError`, with a clause that gives the cause, if
    the figures show that no name will do.
    """
    if named := device.name and catalog.identify(device.name):
        return _variant(device, named)
    return _by_figures_alone(device) if device.is_nameless else None
