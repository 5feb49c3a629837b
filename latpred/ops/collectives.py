"""Communication among the GPUs of one node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import ASSUMED, Hardware, Value
from latpred.ops import formula_parts
from latpred.ops.base import MAX_NUMEL, Constant, Constants, Cost, Field, Op, Shape, Work

# Below this a link is PCIe or a network, where latency and efficiency are far worse than NVLink's.
_FABRIC_BYTES_PER_US = 100e3


def _link_rate(xp: Any, s: Shape, hw: Hardware) -> Value:
    return xp.where(s.link_gbs > 0, s.link_gbs * 1e3, hw.link_bytes_per_us)


def _has_bus(spec: GpuSpec) -> bool:
    return (spec.link_gbs or ASSUMED["link_gbs"]) * 1e3 < _FABRIC_BYTES_PER_US


def link_class(spec: GpuSpec, *, other_link: bool = False) -> str:
    """The card's kind of link, "bus" or "fabric"; with `other_link`, the kind that it lacks.

    Over PCIe the host's topology can change the time tenfold, so each kind has its own interval.
    """
    return "bus" if _has_bus(spec) != other_link else "fabric"


def names_other_link(s: Shape, spec: GpuSpec) -> Value:
    """Where `link_gbs` is a bus's on a card that has a fabric, or a fabric's on one with a bus."""
    return (s.link_gbs > 0) & ((s.link_gbs * 1e3 < _FABRIC_BYTES_PER_US) != _has_bus(spec))


class Collective(Op):
    """`numel` is that of the whole buffer.

    `link_gbs` is each GPU's bandwidth to its peers in one direction; 0 takes the GPU's own.
    """

    kind = "collective"
    fields = (
        Field("numel", maximum=MAX_NUMEL),
        Field("gpus", maximum=2**20),
        Field("link_gbs", "real", 0.0, maximum=1e6),
    )
    family_fields = ("numel",)
    pools_dtypes = True
    constants = {
        "floor_us": Constant(4.0, 1.0, 60.0, "Time of the smallest kernel"),
        "peer_us": Constant(0.2, 0.005, 10.0, "Extra floor for each GPU"),
        "bus_latency_gain": Constant(2.5, 1.0, 10.0, "PCIe's floor over NVLink's"),
        "fabric_efficiency": Constant(0.7, 0.2, 1.0, "Share of NVLink's rate reached"),
        "bus_efficiency": Constant(0.55, 0.05, 1.0, "Share of PCIe's rate reached"),
        "bus_sharing": Constant(1.0, 0.01, 3.0, "How PCIe slows with the GPUs that share it"),
        "ramp_us": Constant(6.0, 0.1, 100.0, "Time that a stream takes to reach its rate"),
        "overlap": Constant(1.2, 1.0, 6.0, "Sharpness of max(compute, memory)"),
    }

    def __init__(self, name: str, *, sends: int, neighbours: tuple[str, ...] = ()) -> None:
        """A GPU sends all but its own share of the buffer `sends` times."""
        self.name = name
        self.sends = sends
        self.neighbours = neighbours

    def dispatch(self, backend: str | None, variant: int, dtype: str, spec: GpuSpec) -> str | None:
        """Serving engines have an all-reduce of their own, and leave the rest to NCCL."""
        return backend if self.sends > 1 else "nccl"

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield s.gpus < 2, "gpus={gpus} must be at least 2: one GPU has no peer."
        yield (
            (s.link_gbs > 0) & (s.link_gbs < 0.001),
            "link_gbs={link_gbs} must be at least 0.001, or 0 for the GPU's own link.",
        )

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        return Work(s.numel * (s.gpus - 1) / s.gpus, self.sends * s.numel * element_bytes)

    def transfer_us(self, xp: Any, s: Shape, hw: Hardware) -> Value:
        """Even where the switch reduces, a GPU sends the others' shares once."""
        return (s.gpus - 1) / s.gpus * s.numel * hw.element_bytes / _link_rate(xp, s, hw)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        link_rate = _link_rate(xp, s, hw)
        bus = link_rate < _FABRIC_BYTES_PER_US
        message = s.numel * hw.element_bytes
        wire_us = self.sends * (s.gpus - 1) / s.gpus * message / link_rate
        wire_us = wire_us / xp.where(bus, k.bus_efficiency, k.fabric_efficiency)
        wire_us = wire_us * xp.where(bus, xp.power(s.gpus / 2, k.bus_sharing), 1.0)
        floor_us = (k.floor_us + k.peer_us * s.gpus) * xp.where(bus, k.bus_latency_gain, 1.0)
        ramp_us = k.ramp_us * wire_us / (wire_us + k.ramp_us)
        time_us = formula_parts.blend(xp, floor_us, wire_us + ramp_us, k.overlap)
        features = {"floor_share": floor_us / time_us, "message_bytes": message}
        return Cost(time_us, 1.0, xp.ceil(s.numel / s.gpus), 1.0, features)


COLLECTIVES = (
    # A ring passes the buffer round twice: once to reduce and once to gather.
    Collective("all_reduce", sends=2),
    Collective("all_gather", sends=1, neighbours=("reduce_scatter", "all_reduce")),
    Collective("reduce_scatter", sends=1, neighbours=("all_gather", "all_reduce")),
    Collective("all_to_all", sends=1, neighbours=("all_gather", "all_reduce")),
)
