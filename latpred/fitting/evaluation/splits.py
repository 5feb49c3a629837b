"""The named splits: which rows each trains on, and which it is scored on."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latpred.core import backends
from latpred.core.catalog import resolve_gpu
from latpred.fitting.evaluation import kernel_sets
from latpred.fitting.training import holdouts
from latpred.fitting.training.settings import Settings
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
_VENDORS_ORIGINS = ("aiter", "iree", "hipkittens", "cudnn-frontend", "deepbench")
_VENDORS_OPS = ("gemm", "attention", "moe", "conv2d")
_VENDORS_FOLDS = 3


@dataclasses.dataclass
class Fold:
    """One training and its test. Only the kernel models that the test needs are trained."""

    op: str
    train: pd.DataFrame
    test: pd.DataFrame
    as_measured: bool = True  # ask with each row's backend and cache state, not the default call
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    reveal: tuple[int, ...] = ()  # how many test rows to calibrate on, for each point of a curve
    # Of an op's neighbours' rows, those that the fold may learn from too.
    lends: Callable[[pd.DataFrame], Mask] | None = None
    lends_gemms: bool = False  # the block-scaled ones, which give another vendor's factors


Folds = Callable[[str, pd.DataFrame, int], Iterator[Fold]]  # from an op, its rows and a seed


def tuned_16bit(rows: pd.DataFrame) -> pd.DataFrame:
    """The tuned backends' 16-bit rows, and the old torch's, which may stand in for them."""
    apart = [name for name in backends.APART if name != backends.OLD_TORCH]
    return rows[rows["dtype"].isin(["bf16", "fp16"]) & ~rows["backend"].isin(apart)]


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
    pool, holdout = tuned_16bit(rows), holdouts.HoldOut.named(["qwen72b"])
    test = pool[holdouts.labelled_as(pool, holdout.models[0])]
    yield Fold(op, pool[~holdout.mask(op, pool)], test)


def one_gpu(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    pool = tuned_16bit(rows)
    for gpu in _SINGLE_GPUS:
        held = pool["gpu"] == gpu
        yield Fold(op, pool[~held], pool[held], as_measured=False)


def _vendors_tables(rows: pd.DataFrame) -> Mask:
    """The small tables that vendors publish of their own libraries."""
    block_gemms = (rows["op"] == "gemm") & (rows["dtype"] == "fp8_block")
    chosen: Mask = (rows["origin"].isin(_VENDORS_ORIGINS) & ~block_gemms).to_numpy()
    return chosen


def vendors_unseen(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    held = _vendors_tables(rows)
    yield Fold(op, rows[~held], rows[held], lends_gemms=True)


def vendors_shapes(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    """In folds, since a table may have only a handful of shape families."""
    tables = rows[_vendors_tables(rows)]
    for held in holdouts.shape_folds(tables, _VENDORS_FOLDS, seed):
        test = tables[held]
        yield Fold(op, rows[~_same_family(op, rows, test)], test, lends_gemms=True)


def other_vendor(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    """Every AMD card at once, so that nothing of that vendor's libraries is known."""
    amd = rows["gpu"].isin(
        [gpu for gpu in rows["gpu"].unique() if resolve_gpu(gpu).vendor == "amd"]
    )
    test = rows[amd & ~_vendors_tables(rows)]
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
    shared &= pool["backend"] != backends.OLD_TORCH
    for gpu, origin in pool.loc[shared, ["gpu", "origin"]].drop_duplicates().values:
        held = (pool["gpu"] == gpu) & (pool["origin"] == origin)
        # No other source has unaligned sizes, so they would not be a test of sources.
        test = pool[held][~features.unaligned(pool[held])]
        yield Fold(op, pool[~held], test, as_measured=False)


def other_tables(op: str, rows: pd.DataFrame, seed: int) -> Iterator[Fold]:
    public = rows[(rows["origin"] != own.ORIGIN) & (rows["backend"] != "triton")]
    public = public[~_vendors_tables(public)]
    test = public[holdouts.held_out_shapes(OPS[op], public, _TEST_SHARE, seed)]
    yield Fold(op, rows[~_same_family(op, rows, test)], test)


class Split(NamedTuple):
    held_out: str
    ops: Sequence[str]
    folds: Folds
    pools_sets: bool = False  # also scores `kernel_sets`, with the backend and without


_BOTH = ("gemm", "attention")
_NO_TREES = {
    name: forest._replace(trees=1, min_leaf_rows=10**9)
    for name, forest in Settings().forests().items()
}
_SHAPES = "a fifth of the (N, K) pairs or head geometries, on every GPU"
_FAMILY = "the GPU and all of its compute capability"
_BEYOND = "every GEMM with M >= 8192"
_PLAIN = "; trained on the plain columns of SGLang's tables alone"

_GEMM = ("gemm",)

SPLITS = {
    "off-grid": Split(
        "a fifth of our own random shapes, by shape family. They are asked about with their "
        "backend, and under `default` without it; `sets` and `default` pool like kernels",
        kernel_sets.OPS,
        off_grid,
        pools_sets=True,
    ),
    "new-sizes": Split(
        "a tenth of the values of N and of K, or a fifth of the (group, head_dim) pairs",
        _BOTH,
        new_sizes,
    ),
    "source": Split(
        "one project's rows of a GPU that another measured too; the default call on them",
        _BOTH,
        one_source,
    ),
    "tables": Split(
        "a fifth of the shape families of the op's public tables, on every GPU",
        ("conv2d", "mla", "linear_attention", "all_gather", "reduce_scatter", "all_to_all"),
        other_tables,
    ),
    "shapes": Split(_SHAPES, _BOTH, unseen_shapes()),
    "shapes-plain": Split(_SHAPES + _PLAIN, _BOTH, unseen_shapes(plain=True)),
    "family": Split(_FAMILY, _BOTH, unseen_family()),
    "family-plain": Split(_FAMILY + _PLAIN, _BOTH, unseen_family(plain=True)),
    "beyond": Split(_BEYOND, _GEMM, beyond_the_range()),
    "beyond-plain": Split(_BEYOND + _PLAIN, _GEMM, beyond_the_range(plain=True)),
    "calibration": Split(
        f"{_FAMILY}; calibrated on as many of its GEMMs as the name says, and scored on the rest",
        _GEMM,
        calibration,
    ),
    "moe": Split("a fifth of the MoE models, scored at skew 1.2", ("moe",), unseen_shapes()),
    "qwen72b": Split("Qwen-72B's shapes; Vidur's rows of it, as `torch2023`", _GEMM, qwen72b),
    "gpu": Split(
        "one GPU; the default call on its in-model rows",
        (*_BOTH, "rms_norm", "silu_mul"),
        one_gpu,
    ),
    "vendor": Split(
        "every AMD card; the default call on its rows, of NeuSight's those whose baseline is over "
        "0.5 ms",
        ("gemm", "bmm", "conv2d"),
        other_vendor,
    ),
    "vendors-unseen": Split(
        "all of the vendors' small tables at once; asked with their backend and cache state",
        _VENDORS_OPS,
        vendors_unseen,
    ),
    "vendors-shapes": Split(
        "a third of those tables' shape families in turn, on every GPU",
        (*_VENDORS_OPS, "recurrent"),
        vendors_shapes,
    ),
    "fp32": Split(
        "H100, L4 and A100-PCIE-80GB; NeuSight's rows whose baseline is over 0.5 ms",
        ("bmm", "gemm"),
        fp32,
    ),
}
for _name, _make, _held in (("shapes", unseen_shapes, _SHAPES), ("family", unseen_family, _FAMILY)):
    SPLITS[f"{_name}-no-tiles"] = Split(
        f"{_held}{_PLAIN}, with the tile features hidden from the trees",
        _BOTH,
        _make(plain=True, tile_features=False),
    )
    SPLITS[f"{_name}-no-trees"] = Split(
        f"{_held}{_PLAIN}, with the fitted analytic time and no trees",
        _BOTH,
        _make(plain=True, **_NO_TREES),
    )


def split_of(label: str) -> str:
    """The split that scored rows belong to. Each point of a curve has a label of its own."""
    return label if label in SPLITS else label.rpartition("-")[0]
