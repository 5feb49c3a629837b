"""Seeded properties that hold on every listed card."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.core.catalog import listed_gpus
from latpred.ops import OPS
from random_queries import random_queries

CARDS = list(listed_gpus().values())
DATA_CENTRE = [card for card in CARDS if "RTX" not in card.id or "Server" in card.id]
SHAPES = 100


def figures(card):
    rates = card.fp32_tflops, card.peak_tflops(card.default_dtype), card.mem_bw_gbs
    return (*rates, card.sms, card.boost_mhz, card.l2_mb, card.tdp_w, card.link_gbs or 0)


BETTER_AND_WORSE = [
    (a.id, b.id)
    for a, b in itertools.permutations(CARDS, 2)
    if a.family == b.family and all(np.greater_equal(figures(a), figures(b)))
]


@functools.cache
def answers(op):
    """The same random shapes on every card."""
    shapes = random_queries(op, SHAPES, seed=11, gpus=[None])
    return latpred.predict_many(pd.concat([shapes.assign(gpu=card.id) for card in CARDS]))


def better_over_worse(op):
    times_ms = {gpu: rows.to_numpy() for gpu, rows in answers(op).groupby("gpu")["gpu_time_ms"]}
    return np.array([times_ms[a] / times_ms[b] for a, b in BETTER_AND_WORSE])


def test_a_better_card_of_a_family_is_seldom_slower_and_never_twice_as_slow():
    ratios = {op: better_over_worse(op) for op in OPS}
    assert {op for op in OPS if ratios[op].max() >= 2} == set()
    shares = {op: (ratios[op] > 1.25).mean() for op in OPS}
    assert {op: share for op, share in shares.items() if share > 0.005} == {}


def test_hardly_any_interval_spans_ten_times():
    assert max((answers(op)["high_ms"] > 10 * answers(op)["low_ms"]).mean() for op in OPS) <= 0.02


@pytest.mark.parametrize(
    ("op", "large"),
    [
        ("gemm", {"M": 8192, "N": 8192, "K": 8192}),
        ("bmm", {"bs": 16, "M": 4096, "N": 4096, "K": 4096}),
        ("grouped_gemm", {"groups": 8, "M": 65536, "N": 8192, "K": 8192}),
        ("attention", {"bs": 8, "seq": 16384, "kv_len": 16384, "head_dim": 128}),
        ("mla", {"bs": 8, "seq": 16384, "kv_len": 16384}),
        ("moe", {"tokens": 65536, "hidden": 8192, "inter": 8192}),
        ("conv2d", {"bs": 128, "c_in": 1024, "c_out": 1024, "height": 64, "width": 64}),
    ],
)
def test_no_data_centre_card_beats_its_peak_rate(op, large):
    shapes = random_queries(op, 30, seed=12, gpus=[None])
    shapes = pd.concat([shapes, shapes.assign(**large)])
    dtypes = ["fp16", "bf16", *["fp8", "int8", "tf32", "fp32"] * (op == "gemm")]
    tables = [
        shapes.assign(gpu=card.id, dtype=dtype, peak=card.peak_tflops(dtype))
        for card in DATA_CENTRE
        for dtype in dtypes
        if card.supports(dtype)
    ]
    p = latpred.predict_many(rows := pd.concat(tables, ignore_index=True))
    assert (latpred.featurize(rows)["flops"] / p["low_ms"] / 1e9 <= p["peak"]).all()


@pytest.mark.parametrize(
    ("query", "bytes_a_key"),
    [
        ({"op": "attention", "n_heads": 8, "head_dim": 128}, 2 * 8 * 128 * 2),
        ({"op": "mla", "n_heads": 32}, 576 * 2),
    ],
)
def test_no_card_reads_a_cache_faster_than_its_memory(query, bytes_a_key):
    rows = [
        query | {"gpu": card.id, "bs": 1, "seq": 1, "kv_len": kv_len, "gbs": card.mem_bw_gbs}
        for card in CARDS
        for kv_len in (4096, 32768, 131072)
    ]
    p = latpred.predict_many(pd.DataFrame(rows))
    assert ((p["kv_len"] - 1) * bytes_a_key / p["low_ms"] / 1e6 <= p["gbs"]).all()


@pytest.mark.parametrize(
    ("better", "worse", "query"),
    [
        (
            "A100-SXM4-80GB",
            "A100-PCIE-40GB",
            {"op": "mla", "bs": 2, "seq": 1, "kv_len": 32768, "n_heads": 32},
        ),
        (
            "H200",
            "H100",
            {"op": "linear_attention", "bs": 117, "seq": 7227, "n_heads": 8, "head_dim": 128},
        ),
    ],
)
def test_which_engines_a_card_was_measured_on_does_not_rank_it(better, worse, query):
    first, second = (latpred.predict(gpu=gpu, **query).gpu_time_ms for gpu in (better, worse))
    assert first <= second


@pytest.mark.parametrize("gpu", ["GB200", "H200", "A100", "MI300X"])
@pytest.mark.parametrize("backward", [False, True])
def test_only_a_window_that_is_given_as_a_mask_skips_no_blocks(gpu, backward):
    def time_ms(**how):
        shape = {"bs": 2, "seq": 32768, "n_heads": 128, "head_dim": 64, "backward": backward}
        return latpred.predict("attention", gpu=gpu, **shape, **how).gpu_time_ms

    for backend in (None, "cudnn", "flash"):
        assert time_ms(window=128, backend=backend) < 0.1 * time_ms(backend=backend)
    for how in ({"backend": "torch"}, {"backend": "efficient"}, {"backend": "cudnn", "mask": True}):
        assert time_ms(window=128, **how) > 0.9 * time_ms(backend=how["backend"])
    assert time_ms(window=128, backend="torch") == time_ms(window=128, backend="torch", mask=True)


def test_a_windowed_backward_pass_takes_what_cudnn_takes_on_a_gb200():
    shape = {"bs": 2, "seq": 32768, "n_heads": 128, "head_dim": 64, "window": 128}
    p = latpred.predict("attention", gpu="GB200", backward=True, **shape)
    assert p.gpu_time_ms == pytest.approx(3.7, rel=0.1)


def test_eight_cards_on_pcie_get_an_interval_that_a_person_can_use():
    step = latpred.predict_model("llama70b", gpu="RTX4090", tp=8, bs=32)
    assert step.high_ms < 2.5 * step.low_ms


@pytest.mark.parametrize("gpu", ["MI300X", "MI355X"])
def test_an_amd_cards_8_bit_formats_read_long_weights_alike(gpu):
    shape = {"M": 1, "N": 28672, "K": 8192}
    own, *borrowed = (
        latpred.predict("gemm", gpu=gpu, dtype=dtype, **shape)
        for dtype in ("fp8_block", "fp8", "int8")
    )
    at_peak_ms = 28672 * 8192 / listed_gpus()[gpu].mem_bw_gbs / 1e6
    for p in borrowed:
        assert p.support == "unseen" and at_peak_ms < p.gpu_time_ms < 1.7 * at_peak_ms
        assert p.gpu_time_ms == pytest.approx(own.gpu_time_ms, rel=0.05)


def test_an_mi300xs_fp8_experts_take_about_half_the_time_of_its_16_bit_ones():
    layer = {"tokens": 1, "hidden": 4096, "inter": 14336, "experts": 8, "top_k": 2}
    narrow, wide = (latpred.predict("moe", gpu="MI300X", dtype=x, **layer) for x in ("fp8", "bf16"))
    assert 0.45 < narrow.gpu_time_ms / wide.gpu_time_ms < 0.65


LONG_PROMPTS = {"bs": 4, "seq": 8192, "n_heads": 32, "kv_heads": 8, "head_dim": 128}


@pytest.mark.parametrize("gpu", ["H100", "V100", "MI355X"])
@pytest.mark.parametrize("use", [{}, {"backward": True}, {"mask": True}, {"window": 512}])
def test_the_old_torchs_attention_is_todays_with_a_note(gpu, use):
    old, new = (
        latpred.predict("attention", gpu=gpu, backend=backend, **LONG_PROMPTS, **use)
        for backend in ("torch2023", "torch")
    )
    assert old.gpu_time_ms == pytest.approx(new.gpu_time_ms, rel=0.02)
    assert any(note.startswith("torch2023 has no attention data") for note in old.notes)


@pytest.mark.parametrize(
    ("gpu", "use", "lacking"),
    [("B200", {"backward": True}, "the backward pass"), ("MI355X", {"seq": 1}, "decode")],
)
def test_a_note_names_the_use_that_a_card_has_no_rows_of(gpu, use, lacking):
    p = latpred.predict("attention", gpu=gpu, **LONG_PROMPTS | {"kv_len": 8192} | use)
    assert p.notes[0].startswith(f"{gpu} has no bf16 attention data for {lacking};")
