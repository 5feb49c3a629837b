"""Seeded properties that any true time has, and the mechanisms that the bundled model knows."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.core.catalog import listed_gpus
from latpred.measurements import schema
from latpred.measurements.audit import physics
from latpred.ops import OPS
from random_queries import random_queries

GPUS = ["H100", "H200", "A100", "A100-80GB", "B200", "L40S", "L4", "A40", "RTX4090", "T4"]


def times_ms(rows):
    return latpred.predict_many(rows)["gpu_time_ms"].to_numpy()


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("step", [1, 16])
def test_one_more_row_is_seldom_much_faster(backend, step):
    rows = random_queries("gemm", 6000, seed=0, gpus=GPUS).assign(backend=backend)
    rows["M"] = -(-rows["M"] // step) * step
    assert (times_ms(rows.assign(M=rows["M"] + 1)) < 0.9 * times_ms(rows)).mean() <= 0.005


@pytest.mark.parametrize("backend", [None, "sglang", "torch"])
def test_doubling_a_size_of_attention_keeps_most_of_its_time(backend):
    rows = random_queries("attention", 1500, seed=1, gpus=GPUS).assign(backend=backend)
    # Leaving multi-head attention is a change of kernel. vLLM on an A100 splits the keys only for
    # grouped heads: 8 heads on 32,768 keys measure 764 us, and 16 heads on the same keys 105 us.
    grouped = rows["n_heads"] > rows["kv_heads"]
    before = times_ms(rows)
    for names in (
        ["bs"],
        ["kv_len"],
        ["head_dim"],
        ["n_heads"],
        ["n_heads", "kv_heads"],
        ["seq", "kv_len"],
    ):
        ratio = times_ms(rows.assign(**{name: 2 * rows[name] for name in names})) / before
        least = np.where(~grouped & (names == ["n_heads"]), 0.6, 0.85)
        assert (ratio >= least).all(), (names, rows.iloc[ratio.argmin()])


def test_three_draft_tokens_cost_little_more_than_one():
    rows = random_queries("attention", 3000, seed=2, gpus=GPUS).query("seq == 1 and kv_len >= 256")
    ratio = times_ms(rows.assign(seq=3)) / times_ms(rows)
    assert ratio.min() >= 1 and ratio.max() <= 1.6


@pytest.mark.parametrize("op", OPS)
def test_no_interval_reaches_below_what_physics_allows(op):
    rows = random_queries(op, 400, seed=3, gpus=["H100", "L4", "MI300X"])
    low_ms = latpred.predict_many(rows)["low_ms"]
    assert (
        physics.impossible(schema.check_measurements(rows.assign(gpu_time_ms=low_ms))).isna().all()
    )


@pytest.mark.parametrize(
    ("query", "dram_bytes"),
    [
        # Cold weights come from DRAM even where they would fit L2.
        ({"op": "gemm", "M": 1, "N": 28672, "K": 8192, "dtype": "int4"}, 28672 * 8192 / 2),
        ({"op": "gemm", "M": 1, "N": 6144, "K": 4096, "dtype": "fp16"}, 6144 * 4096 * 2),
        ({"op": "rms_norm", "rows": 2**20, "hidden": 4096, "dtype": "fp32"}, 0.99 * 2**35),
        (
            {"op": "attention", "bs": 512, "seq": 1, "kv_len": 16384, "n_heads": 32, "kv_heads": 8}
            | {"head_dim": 128, "dtype": "fp16", "kv_dtype": "int8"},
            0.99 * 2**34,
        ),
    ],
)
def test_no_card_is_said_to_beat_its_memory(query, dram_bytes):
    cards = [c for c in listed_gpus().values() if c.supports(query["dtype"])]
    answers = latpred.predict_many(pd.DataFrame([query | {"gpu": card.id} for card in cards]))
    assert (answers["low_ms"] >= [dram_bytes / card.mem_bw_gbs / 1e6 for card in cards]).all()


@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_no_collective_is_said_to_beat_its_link(op):
    sent_bytes = 3 / 4 * 2**26
    for gpu, link_gbs in (("T4", 16), ("H100-PCIE", 64), ("H100", 450)):
        p = latpred.predict(op, numel=2**25, gpus=4, dtype="fp16", gpu=gpu)
        assert p.low_ms >= sent_bytes / link_gbs / 1e6


@pytest.mark.parametrize("op", ["gemm", "attention", "layer_norm", "softmax", "conv2d", "moe"])
@pytest.mark.parametrize("figure", ["sms", "boost_mhz"])
def test_fewer_sms_or_a_lower_clock_is_never_faster(op, figure):
    for gpu in ("H100-SXM", "A100-SXM4-80GB", "L4"):
        spec = listed_gpus()[gpu]
        rows = random_queries(op, 300, seed=4, gpus=[spec])
        for name, share in ((gpu, 0.5), ("mine", 0.8)):
            weaker = dataclasses.replace(
                spec, id=name, **{figure: int(share * getattr(spec, figure))}
            )
            assert (times_ms(rows.assign(gpu=weaker)) >= times_ms(rows) * (1 - 1e-9)).all()


def test_the_time_does_not_spike_at_a_size_of_an_old_sources_grid():
    times = times_ms(
        pd.DataFrame({"op": "gemm", "gpu": "H100", "M": [527, 528, 529], "N": 8192, "K": 8192})
    )
    assert times.max() < 1.05 * times.min()


@pytest.mark.parametrize(
    ("change", "tflops"),
    [
        ({}, 760),
        ({"N": 8194}, 250),
        ({"K": 4098}, 250),
        ({"N": 8193}, 120),
        ({"M": 8193}, 760),
        ({"K": 4097, "layout": "tn"}, 760),
        ({"M": 8194, "layout": "tn"}, 250),
    ],
)
def test_an_unaligned_contiguous_side_falls_off_a_cliff(change, tflops):
    p = latpred.predict("gemm", gpu="H100", **{"M": 8192, "N": 8192, "K": 4096} | change)
    assert p.flops / p.gpu_time_ms / 1e9 == pytest.approx(tflops, rel=0.25)
    assert any("Padded" in note for note in p.notes) == (tflops < 760)


@pytest.mark.parametrize("gpu", ["H100", "A100", "B200"])
def test_the_note_gives_the_padded_size_and_its_time(gpu):
    odd, padded = (latpred.predict("gemm", M=4096, N=n, K=768, gpu=gpu) for n in (50257, 50264))
    stated_ms = re.search(r"Padded to N=50264, it takes ([\d.]+) ms", " ".join(odd.notes))[1]
    assert float(stated_ms) == pytest.approx(padded.gpu_time_ms, rel=1e-3)
    assert odd.gpu_time_ms > 1.4 * padded.gpu_time_ms


def test_a_softmax_row_too_long_for_shared_memory_is_read_again():
    def gbs(hidden):
        p = latpred.predict("softmax", rows=8192, hidden=hidden, dtype="fp32", gpu="H100")
        return p.bytes / p.gpu_time_ms / 1e6

    assert gbs(128256) < 0.7 * gbs(10240)


def test_moe_takes_at_least_the_time_to_read_its_weights():
    layer = {"tokens": 128, "hidden": 2048, "inter": 5120, "experts": 512, "top_k": 22, "skew": 0}
    for gated, matrices in ((True, 3), (False, 2)):
        p = latpred.predict("moe", gpu="B200", backend="sglang", gated=gated, **layer)
        read_ms = 512 * matrices * 2048 * 5120 * 2 / listed_gpus()["B200"].mem_bw_gbs / 1e6
        assert read_ms <= p.gpu_time_ms < 1.6 * read_ms


def test_a_users_own_column_is_no_slip_for_a_field_of_another_op():
    own = {"group": "a", "grade": 1.5, "training": "run 7", "width": "wide"}
    table = pd.DataFrame([{"op": "gemm", "gpu": "H100", "M": 8, "N": 64, "K": 64} | own])
    assert np.isfinite(times_ms(table)).all()


def test_torch_skips_nothing_for_a_sliding_window():
    prompt = {
        "op": "attention",
        "gpu": "H100",
        "bs": 2,
        "seq": 4096,
        "n_heads": 32,
        "head_dim": 128,
    }
    for backend, saves in (("torch", False), ("sglang", True)):
        whole, banded = (latpred.predict(**prompt, backend=backend, window=w) for w in (0, 256))
        assert (banded.gpu_time_ms < whole.gpu_time_ms) == saves


def test_a_format_for_weights_is_refused_where_there_are_none():
    with pytest.raises(latpred.LatpredError, match="int4 is a format for weights"):
        latpred.predict("add", numel=4096, gpu="H100", dtype="int4")
