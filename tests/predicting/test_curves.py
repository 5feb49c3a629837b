"""Predictions must bend as hardware does: simulators and optimisers follow every dip."""

import dataclasses

import numpy as np
import pytest

import latpred
from latpred.core.catalog import listed_gpus
from latpred.ops import OPS
from latpred.predicting.model import model_folder
from random_queries import random_queries

ARITHMETIC = ("fp32_tflops", "fp16_tflops", "bf16_tflops")
# Sizes by which the library chooses among kernels that are far apart. On an H100, a softmax of a
# few rows measures 6.1 us at 1,281 values and 2.6 us at 3,072, and a sum 6.8 us at 4,864 and 2.8 us
# at 8,192. A wider image can align a convolution, and a longer cache turns a prompt into a decode.
CHOOSES_THE_KERNEL = {
    **dict.fromkeys(["softmax", "log_softmax", "reduction"], ("hidden",)),
    "conv2d": ("height", "width", "kernel_size", "c_in", "c_out"),
    "mla": ("kv_len", "seq"),
}


def imagined_gpus():
    rng = np.random.default_rng(0)
    return [
        latpred.GpuSpec(
            id=f"imagined-{number}",
            compute_capability=capability,
            sms=int(rng.integers(20, 300)),
            mem_bw_gbs=rng.uniform(300, 12000),
            l2_mb=rng.uniform(4, 200),
            fp32_tflops=rng.uniform(10, 150),
            bf16_tflops=rng.uniform(150, 4000),
            tdp_w=[None, rng.uniform(100, 1500)][number % 2],
        )
        for number, capability in enumerate(["", "", "8.0", "8.9", "9.0", "13.0"])
    ]


GPUS = [*list(listed_gpus().values())[::3], *imagined_gpus()]


def times_ms(rows):
    return latpred.predict_many(rows)["gpu_time_ms"].to_numpy()


def scaled(spec, names, factor):
    figures = {name: getattr(spec, name) * factor for name in names if getattr(spec, name)}
    return dataclasses.replace(spec, **figures)


@pytest.mark.parametrize("op", OPS)
def test_doubling_a_size_cuts_the_time_by_a_tile_effect_at_most(op):
    rows = random_queries(op, 1500, seed=3, gpus=GPUS)
    before = times_ms(rows)
    # More KV heads, experts, tensors or groups of a norm share out the same work.
    shared_out = ["kv_heads", "experts", "tensors", *["groups"] * (op == "group_norm")]
    no_sizes = ["op", "gpu", "dims", "transposed", "stride"]
    for name in rows.columns.difference([*no_sizes, *shared_out]):
        grown = [name, *(n for n in rows if name == "numel" and n.startswith("bytes_"))]
        doubled = rows.assign(**{each: 2 * rows[each] for each in grown})
        if name == "seq" and "kv_len" in rows:
            doubled["kv_len"] = doubled[["seq", "kv_len"]].max(axis=1)
        if name == "kernel_size" and op == "pool":
            # Without padding, a wider window would have fewer places to go.
            doubled[["height", "width"]] = rows[["height", "width"]].add(rows[name], axis=0)
        if name == "n_heads" and "kv_heads" in rows:
            # Leaving multi-head attention is no tile effect. vLLM on an A100 splits the keys only
            # for grouped heads: 8 heads on 32,768 keys measure 764 us, and 16 heads 105 us.
            doubled["kv_heads"] *= 1 + (rows["kv_heads"] == rows["n_heads"])
        ratio = times_ms(doubled) / before
        if name in CHOOSES_THE_KERNEL.get(op, ()):
            assert ratio.min() > 0.1 and np.median(ratio) > 0.99, name
            continue
        # A switch of kernel can fill twice the SMs; in measured tables it seldom gains a quarter.
        assert ratio.min() > 0.5, rows.iloc[ratio.argmin()]
        assert np.quantile(ratio, 0.01) > 0.75 and np.median(ratio) > 0.99, name


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("names", [("mem_bw_gbs",), ARITHMETIC, ("mem_bw_gbs", *ARITHMETIC)])
def test_a_card_with_higher_rates_is_never_slower(op, names):
    rows = random_queries(op, 600, seed=4, gpus=GPUS)
    slower = times_ms(rows)
    for factor in (1.05, 2):
        cards = {spec: scaled(spec, names, factor) for spec in GPUS}
        faster = times_ms(rows.assign(gpu=rows["gpu"].map(cards)))
        assert (faster <= slower * 1.001).all(), rows.iloc[(faster / slower).argmax()]
        slower = faster


def test_a_copy_under_another_name_gets_the_same_time_and_a_wider_interval():
    spec = listed_gpus()["H100-SXM"]
    real, copy = (
        latpred.predict("gemm", M=300, N=4096, K=4096, gpu=gpu)
        for gpu in (spec, dataclasses.replace(spec, id="mine"))
    )
    assert copy.gpu_time_ms == real.gpu_time_ms and copy.support == "unseen"
    assert copy.high_ms - copy.low_ms > real.high_ms - real.low_ms


def test_twice_the_rate_that_bounds_a_kernel_about_halves_its_time():
    spec = listed_gpus()["A100-SXM4-80GB"]
    for m, names in ((1, ["mem_bw_gbs"]), (16384, [*ARITHMETIC, "tdp_w", "sms"])):
        slow, fast = (
            latpred.predict("gemm", M=m, N=28672, K=8192, gpu=gpu).gpu_time_ms
            for gpu in (spec, scaled(spec, names, 2))
        )
        assert 0.45 < fast / slow < 0.7


@pytest.mark.parametrize("op", ["gemm", "attention", "rms_norm", "silu_mul", "moe"])
def test_nothing_jumps_at_the_edge_of_the_training_range(op):
    heads = model_folder.load(model_folder.bundled_folder()).kernel_models
    ranges = (heads.get(f"{op}.16bit") or heads[f"{op}.any"]).ranges
    rows = random_queries(op, 200, seed=5, gpus=GPUS)
    for name in {"M", "N", "K", "kv_len", "rows", "numel", "tokens"} & set(rows):
        edge = int(ranges[name][1])
        # Both sizes are whole tiles, so that any step between them is the model's own.
        inside, outside = (
            latpred.predict_many(rows.assign(**{name: size}))
            for size in (edge // 256 * 256, edge // 256 * 256 + 256)
        )
        assert not outside["in_range"].any()
        for column in ("gpu_time_ms", "low_ms", "high_ms"):
            ratio = outside[column] / inside[column]
            assert 0.98 < ratio.median() < 1.04 and ratio.between(0.85, 1.2).all(), name
