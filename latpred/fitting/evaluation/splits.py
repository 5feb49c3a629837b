"""Which rows each split trains on, and which it is scored on."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from latpred.core import backends
from latpred.core.catalog import resolve_gpu
from latpred.fitting.training import holdouts
from latpred.fitting.training.command import HoldOut, tagged
from latpred.measurements import features
from latpred.measurements.schema import LABELS, Mask
from latpred.measurements.sources import neusight, own
from latpred.ops import OPS

FOUR_GPUS = ("A100-SXM4-80GB", "H100-SXM", "L40S", "B200")
REVEALED = (8, 16, 32, 64, 128, 256, 512)

_TEST_SHARE = 0.2
_BEYOND_M = 8192
_SINGLE_GPUS = ("RTX3090", "RTX4090", "A40", "L4", "T4")
_FP32_GPUS = ("H100-SXM", "L4", "A100-PCIE-80GB")
_FP32_LEAST_MS = 0.5


@dataclasses.dataclass
class Fold:
    """Only the heads that answer the test rows are trained."""

    op: str
    train: pd.DataFrame
    test: pd.DataFrame
    as_measured: bool = True  # ask with each row's backend and cache state, not the default call
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    reveal: tuple[int, ...] = ()  # how many test rows to calibrate on, for each point of a curve
    # Of an op's neighbours' rows, those that the fold may learn from too.
    lends: Callable[[pd.DataFrame], Mask] | None = None


Folds = Callable[[str, pd.DataFrame, int], Iterator[Fold]]  # from an op, its rows and a seed


def tuned_16bit(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["dtype"].isin(["bf16", "fp16"]) & ~rows["backend"].isin(backends.APART)]


def sglang_tables(rows: pd.DataFrame) -> Mask:
    """AIConfigurator's SGLang bf16 rows; for attention, causal with no window and a bf16 cache."""
    mask = (rows["origin"] == "aiconfigurator") & (rows["backend"] == "sglang")
    if "window" in rows:
        mask &= (rows["window"] == 0) & (rows["kv_dtype"] == "bf16") & (rows["causal"] == 1)
    if "skew" in rows:
        mask &= rows["skew"] == 1.2
    chosen: Mask = mask.to_numpy()
    return chosen


def four_tables(rows: pd.DataFrame) -> Mask:
    chosen: Mask = sglang_tables(rows) & rows["gpu"].isin(FOUR_GPUS).to_numpy()
    return chosen


def _pool(rows: pd.DataFrame, plain: bool) -> tuple[pd.DataFrame, Mask]:
    """The rows to split, and which are the four tables'. Plain rows have no labels at all."""
    pool = tuned_16bit(rows)
    if not plain:
        return pool, four_tables(pool)
    pool = pool[sglang_tables(pool)]
    blank = dict.fromkeys([*LABELS, "weight_copies"], float("nan"))
    return pool.assign(**blank), four_tables(pool)


def unseen_shapes(*, plain: bool = False, **settings: Any) -> Folds:
    def folds(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
        pool, scored = _pool(rows, plain)
        test = pool[scored]
        test = test[holdouts.held_out_shapes(OPS[op], test, _TEST_SHARE, seed)]
        yield Fold(op, pool[~_same_family(op, pool, test)], test, settings=settings)

    return folds


def unseen_family(*, plain: bool = False, **settings: Any) -> Folds:
    def folds(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
        pool, scored = _pool(rows, plain)
        for gpu in FOUR_GPUS:
            kept = pool[~holdouts.of_family(pool, resolve_gpu(gpu))]
            test = pool[scored & (pool["gpu"] == gpu)]
            yield Fold(op, kept, test, settings={"own_levels": False, **settings})

    return folds


def calibration(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    for fold in unseen_family()(op, rows, seed):
        yield dataclasses.replace(fold, reveal=REVEALED)


def beyond_the_range(*, plain: bool = False) -> Folds:
    def folds(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
        pool, scored = _pool(rows, plain)
        held = pool["M"] >= _BEYOND_M
        yield Fold(op, pool[~held], pool[held & scored])

    return folds


def qwen72b(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    pool, holdout = tuned_16bit(rows), HoldOut.named(["qwen72b"])
    test = pool[tagged(pool, holdout.models[0])]
    yield Fold(op, pool[~holdout.mask(op, pool)], test, as_measured=False)


def one_gpu(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    pool = tuned_16bit(rows)
    for gpu in _SINGLE_GPUS:
        held = pool["gpu"] == gpu
        yield Fold(op, pool[~held], pool[held], as_measured=False)


def other_vendor(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    """Every AMD card at once, so that nothing of that vendor's libraries is known."""
    amd = rows["gpu"].isin(
        [gpu for gpu in rows["gpu"].unique() if resolve_gpu(gpu).vendor == "amd"]
    )
    test = rows[amd]
    test = test[(test["origin"] != neusight.ORIGIN) | _hides_the_host(test)]
    yield Fold(op, rows[~amd], test, as_measured=False)


def _hides_the_host(rows: pd.DataFrame) -> Mask:
    """NeuSight's times include the host's, which only a long kernel hides."""
    long: Mask = features.baseline_ms(rows) > _FP32_LEAST_MS
    return long


def fp32(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    pool = rows[rows["dtype"] == "fp32"]
    held = pool["gpu"].isin(_FP32_GPUS)
    test = pool[held & (pool["origin"] == neusight.ORIGIN)]
    yield Fold(op, pool[~held], test[_hides_the_host(test)], as_measured=False)


def _same_family(op: str, rows: pd.DataFrame, test: pd.DataFrame) -> Mask:
    fields = list(OPS[op].family_fields)
    families = pd.MultiIndex.from_frame(test[fields].drop_duplicates())
    held: Mask = pd.MultiIndex.from_frame(rows[fields]).isin(families)
    return held


def off_grid(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    def kept(table: pd.DataFrame) -> Mask:
        return ~holdouts.shape_folds(table, round(1 / _TEST_SHARE), seed)[0]

    ours = rows[rows["origin"] == own.ORIGIN]
    test = ours[~kept(ours)]
    yield Fold(op, rows[~_same_family(op, rows, test)], test, lends=kept)


def new_sizes(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    """Whole values of N and of K, or whole pairs of a group and a head width."""
    pool, scored = _pool(rows, plain=False)
    rng = np.random.default_rng(seed)

    def held_values(values: pd.Series, share: float) -> Mask:
        distinct = np.unique(values[scored])
        held: Mask = values.isin(
            rng.choice(distinct, math.ceil(share * len(distinct)), replace=False)
        ).to_numpy()
        return held

    if op == "gemm":
        held = held_values(pool["N"], _TEST_SHARE / 2) | held_values(pool["K"], _TEST_SHARE / 2)
    else:
        pairs = pool.groupby([pool["n_heads"] / pool["kv_heads"], "head_dim"]).ngroup()
        held = held_values(pairs, _TEST_SHARE)
    yield Fold(op, pool[~held], pool[held & scored])


def one_source(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    """Each project's in-model rows of a GPU that AIConfigurator measured too."""
    pool = tuned_16bit(rows)
    benched = pool["origin"] == "aiconfigurator"
    shared = ~benched & pool["gpu"].isin(pool["gpu"][benched].unique())
    shared &= ~pool["origin"].isin(backends.OLD_LIBRARY_ORIGINS)
    for gpu, origin in pool.loc[shared, ["gpu", "origin"]].drop_duplicates().values:
        held = (pool["gpu"] == gpu) & (pool["origin"] == origin)
        # No other source has unaligned sizes, so they would not be a test of sources.
        test = pool[held][~features.unaligned(pool[held])]
        yield Fold(op, pool[~held], test, as_measured=False)


def other_tables(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    public = rows[(rows["origin"] != own.ORIGIN) & (rows["backend"] != "triton")]
    test = public[holdouts.held_out_shapes(OPS[op], public, _TEST_SHARE, seed)]
    yield Fold(op, rows[~_same_family(op, rows, test)], test)
