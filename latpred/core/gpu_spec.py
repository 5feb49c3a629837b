"""The datasheet figures of one GPU."""

from __future__ import annotations

import dataclasses
import json
import numbers
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latpred.core.dtypes import DTYPES, resolve_dtype
from latpred.core.paths import expanded
from latpred.core.text import read_text
from latpred.errors import QueryError, suggest

_MAX_FILE_BYTES = 1 << 20
_FIGURE_RANGE = (1e-3, 1e7)
_TEXT_FIELDS = ("id", "vendor", "arch", "compute_capability", "link")
_REMARKS = ("checked_against", "notes", "ops_with_data", "catalog_edition")
# As compilers write a compute capability: sm_90a, or just 90.
_SM_NAME = re.compile(r"(?:sm_?)?([3-9]|1\d)(\d)[af]?", re.IGNORECASE)
_CAPABILITY = re.compile(r"|\d+(?:\.\d+)?|gfx\w+")
# As drivers and lspci begin them: "NVIDIA Corporation", "Advanced Micro Devices, Inc. [AMD/ATI]".
_VENDORS = {"nvidia": re.compile(r"nvidia\b"), "amd": re.compile(r"(amd|advanced micro devices)\b")}


def read_figures(path: Path) -> dict[str, Any]:
    """The table of fields in a TOML or JSON file, unchecked."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError("it is over 1 MB")
    text = read_text(path)
    figures = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    if isinstance(figures, list) and len(figures) == 1:  # from `latpred gpus NAME --json`
        [figures] = figures
    if not isinstance(figures, dict):
        raise ValueError("it does not hold a table of fields")
    return figures


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuSpec:
    """A GPU, listed or not. Tensor rates are dense, with FP32 accumulation; None means absent.

    Give `compute_capability` where it is known: the card then borrows from its measured siblings.
    """

    id: str
    sms: int
    mem_bw_gbs: float
    l2_mb: float
    fp32_tflops: float
    fp16_tflops: float | None = None
    bf16_tflops: float | None = None
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None
    tf32_tflops: float | None = None
    int8_tops: float | None = None
    vendor: str = "nvidia"
    arch: str = ""
    compute_capability: str = ""
    boost_mhz: float | None = None
    mem_gb: float | None = None
    smem_per_sm_kb: float | None = None
    tdp_w: float | None = None
    link: str = ""
    link_gbs: float | None = None  # to a peer GPU, in one direction
    device_names: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in _TEXT_FIELDS:
                value = "" if value is None else str(value).strip()
            elif field.name == "device_names":
                value = self._names(value)
            elif value is not None or field.default is dataclasses.MISSING:
                value = self._figure(field.name, value)
            object.__setattr__(self, field.name, value)
        if not self.id:
            raise QueryError("A GpuSpec needs an id, such as id='my-card'.")
        # In a table's gpu column, these would mean a processor or a file.
        if self.id.lower() == "cpu" or self.id.lower().endswith((".toml", ".json")):
            raise QueryError(f"{self.id!r} cannot name a GPU. Choose another id.")
        if sm := _SM_NAME.fullmatch(self.compute_capability):
            object.__setattr__(self, "compute_capability", ".".join(sm.groups()))
        # A misspelt one would quietly become a family of its own, with no siblings.
        if not _CAPABILITY.fullmatch(self.compute_capability):
            raise QueryError(
                f"GPU {self.id}: compute_capability={self.compute_capability!r} must be like "
                "'9.0', 'sm_90' or 'gfx942'. Leave it out for a new architecture."
            )
        # The vendor decides whose libraries run, so its spelling must not, nor its default.
        vendor = self.vendor.lower() or "nvidia"
        vendor = next((name for name, spelt in _VENDORS.items() if spelt.match(vendor)), vendor)
        if vendor == "nvidia" and self.compute_capability.startswith("gfx"):
            vendor = "amd"
        object.__setattr__(self, "vendor", vendor)

    def _names(self, value: Any) -> tuple[str, ...]:
        names = value.split("|") if isinstance(value, str) else () if value is None else value
        if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
            raise QueryError(f"GPU {self.id}: device_names must be a list of names, not {value!r}.")
        return tuple(filter(None, names))

    def _figure(self, name: str, value: Any) -> float:
        low, high = _FIGURE_RANGE
        if isinstance(value, bool) or not isinstance(value, numbers.Real | float):
            raise QueryError(f"GPU {self.id}: {name} must be a number, not {value!r}.")
        if value < low or not value <= high:
            raise QueryError(
                f"GPU {self.id}: {name}={value!r} is not between {low:g} and {high:g}. "
                "Check its unit, or leave out a figure that the card does not have."
            )
        if name != "sms":
            return float(value)
        if not float(value).is_integer():
            raise QueryError(f"GPU {self.id}: sms must be a whole number, not {value!r}.")
        return int(float(value))

    @classmethod
    def from_dict(cls, figures: Mapping[str, Any]) -> GpuSpec:
        """A spec from a mapping with the fields' names; `name` may stand for `id`."""
        given = {key: value for key, value in figures.items() if key not in _REMARKS}
        if "name" in given:
            given.setdefault("id", given.pop("name"))
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for key in given.keys() - fields.keys():
            raise QueryError(f"A GPU has no field {key!r}. {suggest(key, fields)}")
        required = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
        if missing := [name for name in required if name not in given]:
            raise QueryError(f"The GPU's spec lacks {', '.join(missing)}. Add them.")
        return cls(**given)

    @classmethod
    def from_file(cls, path: str | Path) -> GpuSpec:
        """A spec from a TOML or JSON file."""
        path = expanded(path)
        try:
            return cls.from_dict(read_figures(path))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise QueryError(f"Cannot read the GPU spec {path}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """The figures that `from_dict` reads."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value}

    @property
    def family(self) -> str:
        """GPUs that run the same kernels: a compute capability, or all of 10.x or of 12.x."""
        capability = self.compute_capability
        if capability.isdigit():
            capability += ".0"
        major = capability.partition(".")[0]
        return f"{major}.0" if major in ("10", "12") else capability

    @property
    def default_dtype(self) -> str:
        return "bf16" if self.bf16_tflops else "fp16" if self.fp16_tflops else "fp32"

    def supports(self, dtype: str) -> bool:
        return getattr(self, DTYPES[resolve_dtype(dtype)].rate) is not None

    def peak_tflops(self, dtype: str) -> float:
        """The rate that a GEMM in `dtype` can approach."""
        if not self.supports(dtype):
            has = ", ".join(name for name in DTYPES if self.supports(name))
            raise QueryError(f"{self.id} has no {dtype} units. Use one of: {has}.")
        # Without tensor cores, half-precision GEMMs accumulate on the fp32 units.
        if self.family.startswith("6."):
            return self.fp32_tflops
        return float(getattr(self, DTYPES[resolve_dtype(dtype)].rate))
