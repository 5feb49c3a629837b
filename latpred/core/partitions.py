"""Parts of a board that a driver presents as GPUs of their own: MIG slices and vGPUs."""

from __future__ import annotations

import csv
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from latpred.core import paths
from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec

# "NVIDIA A100-SXM4-40GB MIG 1g.5gb", or with dashes as in Kubernetes. "+me" adds media engines.
_MIG = re.compile(r"(.+?)[ _-]+MIG[ _-]*(\d+g\.(\d+)gb)(?:[+.-][a-z.]+)?", re.IGNORECASE)
# "NVIDIA A10-8Q" or "GRID T4-16C": the board, its memory in GB, and the kind of licence.
_VGPU = re.compile(r"(?:GRID )?(.+)-(\d{1,3})([QC])", re.IGNORECASE)
_LONGEST_NAME = 200


class _MigProfile(NamedTuple):
    sms: int
    # As NVIDIA's MIG user guide gives them. Bandwidth goes with the memory.
    memory_share: float
    l2_share: float
    memory_gib: float  # as CUDA reports it, which is less than the profile's name says


@functools.cache
def _profiles() -> dict[tuple[str, str], _MigProfile]:
    """By the board's id and the profile's name."""
    with (paths.packaged("_data") / "mig.csv").open(encoding="utf-8") as table:
        return {
            (board, row["profile"]): _MigProfile(
                int(row["sms"]), *(float(row[name]) for name in _MigProfile._fields[1:])
            )
            for row in csv.DictReader(table)
            for board in row["boards"].split("|")
        }


def mig_profiles(board: GpuSpec) -> list[str]:
    return [profile for gpu, profile in _profiles() if gpu == board.id]


def _mig_slice(board: GpuSpec, profile: str, mem_gb: float) -> GpuSpec | None:
    if (share := _profiles().get((board.id, profile))) is None:
        return None
    # It is taken to have its SMs' share of the power too, as when its neighbours are busy.
    by_sms = {dtype.rate for dtype in DTYPES.values()} | {"tdp_w"}
    scaled = {
        name: round(whole * share.sms / board.sms, 1)
        for name in by_sms
        if (whole := getattr(board, name))
    }
    return dataclasses.replace(
        board,
        id=f"{board.device_names[0]} MIG {profile}",
        sms=share.sms,
        mem_gb=mem_gb,
        mem_bw_gbs=board.mem_bw_gbs * share.memory_share,
        l2_mb=board.l2_mb * share.l2_share,
        link="",
        link_gbs=None,
        device_names=(),
        **scaled,
    )


def _vgpu(board: GpuSpec, mem_gb: int, licence: str) -> GpuSpec | None:
    """A time-sliced vGPU has all of the board's SMs while it runs, and part of its memory."""
    # Boards that have MIG come in variants, which their vGPUs' names spell in other ways.
    if not board.mem_gb or not 0 < mem_gb <= board.mem_gb or mig_profiles(board):
        return None
    if mem_gb == board.mem_gb:
        return board
    name = f"{board.id}-{mem_gb}{licence.upper()}"
    return dataclasses.replace(board, id=name, mem_gb=mem_gb, device_names=())


def find(name: str, board_of: Callable[[str], GpuSpec | None]) -> GpuSpec | None:
    """The spec of the MIG slice or vGPU that has this name, derived from its board's."""
    name = name.strip()
    if len(name) > _LONGEST_NAME:
        return None
    if (match := _MIG.fullmatch(name)) and (board := board_of(match[1])):
        return _mig_slice(board, match[2].lower(), float(match[3]))
    if (match := _VGPU.fullmatch(name)) and (board := board_of(match[1])):
        return _vgpu(board, int(match[2]), match[3])
    return None


def mig_memory_gib(spec: GpuSpec, board_of: Callable[[str], GpuSpec | None]) -> float | None:
    """The memory that CUDA reports for a MIG slice; None for any other GPU."""
    if len(spec.id) > _LONGEST_NAME or not (match := _MIG.fullmatch(spec.id)):
        return None
    if spec.mem_gb != float(match[3]):  # then the collector read it from the slice
        return spec.mem_gb
    board = board_of(match[1])
    profile = board and _profiles().get((board.id, match[2].lower()))
    return profile.memory_gib if profile else None


def is_vgpu(spec: GpuSpec) -> bool:
    match = _VGPU.fullmatch(spec.id[:_LONGEST_NAME])
    return match is not None and spec.mem_gb == int(match[2])


def advice(name: str, board_of: Callable[[str], GpuSpec | None]) -> str | None:
    """What to say of a name that `find` does not know, if it is a MIG slice's."""
    if len(name) > _LONGEST_NAME or not (match := _MIG.fullmatch(name.strip())):
        return None
    board = board_of(match[1])
    if board and (profiles := mig_profiles(board)):
        return f"The MIG slices of {board.id} are {', '.join(profiles)}."
    return "It is a MIG slice of unknown size; `nvidia-smi mig -lgip` gives its SMs."
