"""A kernel model: what is learned for one op from the rows that run the same kernels.

It is named for those, as in `gemm.16bit`. The manifest lists them under the key "heads".

It has constants and a forest at three levels: shared by all GPUs, for a family, and for one GPU.
Each level has an entry for all backends together, such as `gpu/L4`, and may have one for a single
backend, such as `gpu/L4@vllm`.
"""

from __future__ import annotations

import dataclasses
import math
import re
import zlib
from collections.abc import Callable
from typing import Any

from latpred.core.gpu_spec import GpuSpec
from latpred.core.locks import cached_property
from latpred.ops.base import Op
from latpred.predicting.model.forest import Forest
from latpred.predicting.model.formula import KNOTS_US

SHARED = "shared"
# Trees fitted to the shared constants' errors; see `FitHints.differs_by_gpu_class`.
TRANSFER = "transfer"
WHOLE_TIME = "time"  # in `KernelModel.factors`, in place of a constant's name


def kernels_of(op: Op, dtype: str, backend: object, variant: int) -> str:
    """A group of dtypes, and any backend that is modelled apart, such as `16bit+triton`."""
    group = op.dtype_group(dtype, backend)
    return f"{group}+{_as_word(str(backend))}" if op.is_apart(backend, variant) else group


def _as_word(backend: str) -> str:
    """A kernel model's name is also its file's, and a user may call a backend anything."""
    if re.fullmatch(r"\w{1,40}", backend, re.ASCII):
        return backend
    return f"own_{zlib.crc32(backend.encode(errors='replace')):08x}"


def tagged(kernels: str, tag: str) -> str:
    """The second half of a kernel model's name, with the tag of its cost model."""
    return f"{kernels}.{tag}" if tag else kernels


def without_backend(name: str) -> str:
    """The name of the typical kernel model, from that of a backend that is modelled apart."""
    return re.sub(r"\+\w+", "", name)


def family_key(family: str) -> str:
    return f"family/{family}"


def gpu_key(gpu: str) -> str:
    return f"gpu/{gpu}"


def vendor_key(vendor: str) -> str:
    return f"vendor/{vendor}"


def in_model_key(gpu: str) -> str:
    """The key of the trees that move a GPU's default answers towards its in-model rows."""
    return f"in_model/{gpu}"


def backend_key(level: str, backend: str | None) -> str:
    return f"{level}@{backend}" if backend else level


@dataclasses.dataclass
class Spread:
    """The 5th and 95th percentiles of log(measured / predicted) at each of the knots."""

    low: list[float]
    high: list[float]

    @classmethod
    def of_factor(cls, factor: float) -> Spread:
        return cls([-math.log(factor)] * len(KNOTS_US), [math.log(factor)] * len(KNOTS_US))

    def widest(self, other: Spread) -> Spread:
        return Spread(list(map(min, self.low, other.low)), list(map(max, self.high, other.high)))

    def at_most(self, factor: float) -> Spread:
        most = math.log(factor)
        return Spread([max(x, -most) for x in self.low], [min(x, most) for x in self.high])

    def with_independent(self, other: Spread) -> Spread:
        """The spread of the sum of two errors that have nothing to do with each other."""
        low, high = map(math.hypot, self.low, other.low), map(math.hypot, self.high, other.high)
        return Spread([-round(x, 4) for x in low], [round(x, 4) for x in high])

    def times(self, factor: float) -> Spread:
        return Spread([x * factor for x in self.low], [x * factor for x in self.high])

    def widened(self, other: Spread, share: float) -> Spread:
        """`share` of the way from this to the wider of the two."""

        def mix(a: float, b: float) -> float:
            return a + (b - a) * share

        wide = self.widest(other)
        return Spread(list(map(mix, self.low, wide.low)), list(map(mix, self.high, wide.high)))


def _with_spreads(fields: dict[str, Any]) -> dict[str, Any]:
    """Stored fields, with those named `*spread` and `*spreads` made objects again."""
    for name, value in fields.items():
        if name.endswith("spreads"):
            fields[name] = {key: Spread(**ends) for key, ends in value.items()}
        elif name.endswith("spread") and value:
            fields[name] = Spread(**value)
    return fields


@dataclasses.dataclass
class SeenGpu:
    """What a kernel model's rows of one GPU cover."""

    spec: dict[str, Any]  # the figures that they were fitted through
    rows: int
    dtypes: list[str]
    backends: list[str]
    caches: list[str]  # the cache states that its rows state
    variants: list[str]
    shortest_us: float  # its rows' first percentile
    ranges: dict[str, tuple[float, float]]
    spread: Spread | None = None  # on held-out shapes, with no backend named
    named_spreads: dict[str, Spread] = dataclasses.field(default_factory=dict)  # by backend
    unaligned_shapes: int = 0  # how many of its shape families are unaligned


@dataclasses.dataclass
class KernelModel:
    """Its fields are the keys of the manifest, so their names cannot change."""

    op: str
    kernels: str
    inputs: list[str]  # of the trees, in order
    backends: list[str]
    gpus: dict[str, SeenGpu]
    constants: dict[str, dict[str, float]]  # by key
    ranges: dict[str, tuple[float, float]]
    unaligned_shapes: int  # how many shape families are unaligned
    rows: int
    sampled_rows: int = 0
    carry_over: float = 1.0  # how much of `unseen_forest` holds on an unseen family
    unseen_spread: Spread | None = None  # on held-out GPU families
    # The same on those of each `link_class`, for a collective.
    class_spreads: dict[str, Spread] = dataclasses.field(default_factory=dict)
    # A card takes at least this share of its family's constants and trees, however unlike its
    # sibling it is.
    least_family_weight: float = 0.5
    least_family_trees_weight: float = 0.0  # the same for the trees alone, if it is more
    # How far the held-out families lay from the others, as `similar_gpus.distance`; 0 if unknown.
    held_out_distance: float = 0.0
    unaligned_spread: Spread | None = None  # on held-out unaligned shapes
    # Whether `similar_gpus.real_card` compares SMs and clocks too, as version 1 of the format did.
    anchors_by_sms: bool = False
    # Whose libraries the shared level has learned. Another vendor's rows fit only their own levels.
    vendors: list[str] = dataclasses.field(default_factory=list)
    # For a card without rows, by the key of its vendor, its family or itself: factors on the shared
    # constants, from what that card's other kernels or its whole steps show.
    factors: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    # By vendor, the errors that those factors leave on kernels that they were not fitted to.
    vendor_spreads: dict[str, Spread] = dataclasses.field(default_factory=dict)
    other_vendor_factor: float = 2.0  # what the interval spans each way, for any other vendor
    widest_factor: float = 3.0  # and the most that it spans on an unseen family
    # With no backend named, a family's cards share one answer; see `FitHints.backends_disagree`.
    one_default_by_family: bool = False
    reads_usual_floor: bool = True  # version 1 of the format predates `FitHints.usual_floor_us`
    fp16_apart: bool = True  # False in version 1 models, which use the bf16 rate for fp16
    # Read only when a query needs them: LightGBM's text by key, and the JSON of the formula for
    # this op and for each that may borrow from it.
    texts: dict[str, Callable[[], str]] = dataclasses.field(default_factory=dict, repr=False)
    formulas: dict[str, Callable[[], str]] = dataclasses.field(default_factory=dict, repr=False)
    parsed: dict[str, Forest] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return f"{self.op}.{self.kernels}"

    @cached_property
    def specs(self) -> dict[str, GpuSpec]:
        return {gpu: GpuSpec.from_dict(seen.spec) for gpu, seen in self.gpus.items()}

    def has_family_of(self, spec: GpuSpec) -> bool:
        return any(card.family == spec.family for card in self.specs.values())

    def scales_another_vendors(self, spec: GpuSpec) -> bool:
        """Whether the card gets another vendor's constants, with factors on them."""
        foreign = spec.vendor not in self.vendors and not self.has_family_of(spec)
        return foreign and bool(self.factors_of(spec).keys() - {WHOLE_TIME})

    def factors_of(self, spec: GpuSpec) -> dict[str, float]:
        """The most specific factor on each constant."""
        keys = (vendor_key(spec.vendor), family_key(spec.family), gpu_key(spec.id))
        return {name: x for key in keys for name, x in self.factors.get(key, {}).items()}

    def scaled(self, constants: dict[str, float], spec: GpuSpec) -> dict[str, float]:
        factors = self.factors_of(spec)
        return {name: x * factors.get(name, 1.0) for name, x in constants.items()}

    def key(self, level: str, backend: str | None) -> str:
        """`backend`'s own entry at a level, or failing that the one for all backends."""
        key = backend_key(level, backend)
        return key if key in self.constants else level

    def unseen_forest(self, backend: str | None) -> str:
        """The key of the trees for a GPU family with no rows."""
        keys = (backend_key(TRANSFER, backend), TRANSFER)
        return next((key for key in keys if key in self.texts), self.key(SHARED, backend))

    def unseen_constants(self, backend: str | None) -> dict[str, float]:
        """The constants whose errors `unseen_forest` learned."""
        _, _, own_backend = self.unseen_forest(backend).partition("@")
        return self.constants[backend_key(SHARED, own_backend)]

    def own_forests(self, gpu: str, backend: str | None) -> list[str]:
        """The forests that a seen GPU's rows were fitted through, in order."""
        spec = self.specs[gpu]
        # A GPU that was measured on one backend has no entry for that backend.
        own = backend if self.key(gpu_key(gpu), backend) != gpu_key(gpu) else None
        levels = (SHARED, family_key(spec.family or spec.id), gpu_key(gpu))
        return [self.key(level, own) for level in levels]

    def forest(self, key: str) -> Forest:
        if key not in self.parsed:
            forest = Forest.parse(self.texts[key]())
            if forest.width > len(self.inputs):
                raise ValueError("a tree reads a feature that does not exist")
            self.parsed[key] = forest
        return self.parsed[key]

    def describe(self) -> dict[str, Any]:
        """For the manifest: the names of the forests and formulas, and all of the rest."""
        described = dataclasses.asdict(dataclasses.replace(self, texts={}, formulas={}, parsed={}))
        del described["texts"], described["parsed"]
        return described | {"forests": sorted(self.texts), "formulas": sorted(self.formulas)}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> KernelModel:
        gpus = {name: SeenGpu(**_with_spreads(seen)) for name, seen in described["gpus"].items()}
        return cls(**_with_spreads(described | {"gpus": gpus}))
