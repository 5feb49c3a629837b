"""What carries an answer to a card without rows, and how far its interval reaches."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.core.catalog import listed_gpus, resolve_gpu
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.fitting.training.kernel_models import fit_model
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.ops import OPS, formula_parts
from latpred.ops.query import Context
from latpred.predicting.model import similar_gpus
from latpred.predicting.predictor import selector_of
from made_up import gemms, law_ms

POWER = SimpleNamespace(**{name: c.start for name, c in formula_parts.POWER_CONSTANTS.items()})
LARGE = {"M": 8192, "N": 8192, "K": 8192, "dtype": "fp16"}


def stretch(gpu, **changes):
    """Of a kernel that would run for ten seconds at the peak rate."""
    hw = hardware(dataclasses.replace(resolve_gpu(gpu), **changes), "fp16", COLD_COPIES)
    return formula_parts.throttle(np, 1e7, 1e7, hw, POWER)


def log_width(p):
    return math.log(p.high_ms / p.low_ms)


def test_a_starved_card_slows_with_its_power_and_one_near_its_boost_by_less():
    assert stretch("H100", tdp_w=1e5) == pytest.approx(1, abs=1e-3)
    assert stretch("H100", tdp_w=100) / stretch("H100", tdp_w=200) == pytest.approx(2, rel=0.01)
    assert 1.05 < stretch("H100", tdp_w=600) / stretch("H100", tdp_w=700) < 700 / 600 - 0.05


@pytest.mark.parametrize(("gpu", "tflops"), [("T4", 23), ("L4", 77)])
def test_the_small_cards_sustain_the_rates_that_were_measured(gpu, tflops):
    time_ms = latpred.predict("gemm", gpu=gpu, **LARGE).gpu_time_ms
    assert 2 * 8192**3 / time_ms / 1e9 == pytest.approx(tflops, rel=0.15)


def test_only_data_centre_cards_with_gddr_before_version_7_have_inline_ecc():
    cards = listed_gpus().values()
    with_ecc = {c.id for c in cards if hardware(c, c.default_dtype, COLD_COPIES).inline_ecc}
    assert with_ecc == {"P4", "T4", "A2", "A40", "A10", "A10G", "L2", "L4", "L20", "L40", "L40S"}


@pytest.mark.parametrize("gpu", ["RTX4090", "L40S"])
def test_a_cards_name_does_not_decide_its_memory_rate(gpu):
    copy = dataclasses.replace(resolve_gpu(gpu), id="mine", device_names=())
    real, mine = (latpred.predict("gemm", M=1, N=28672, K=8192, gpu=g) for g in (gpu, copy))
    assert mine.gpu_time_ms == pytest.approx(real.gpu_time_ms, rel=1e-6)


def test_the_distance_between_families_by_hand():
    a100 = resolve_gpu("A100-SXM4-40GB")
    sibling = dataclasses.replace(a100, id="sibling", tdp_w=200)
    other = dataclasses.replace(a100, id="other", compute_capability="9.0", sms=216)
    # The three cards lie one, two and one doubling from the nearest of another family.
    assert similar_gpus.distance_between_families([a100, sibling, other]) == pytest.approx(
        math.log(2)
    )


def test_the_interval_widens_with_distance_and_with_want_of_power():
    near = dataclasses.replace(resolve_gpu("H100"), id="next", compute_capability="15.0")
    starved = dataclasses.replace(near, tdp_w=150)
    far = dataclasses.replace(near, sms=1320, mem_bw_gbs=33520, l2_mb=500, tdp_w=7000)
    widths = [
        log_width(latpred.predict("gemm", M=16, N=32768, K=32768, gpu=spec))
        for spec in (near, starved, far)
    ]
    assert min(widths[1:]) > 1.15 * widths[0]


@pytest.mark.parametrize(
    ("gpus", "factor"), [(["A40", "H100"], 1.5), (["T4", "A100", "A40", "L4", "H100"], 1.199)]
)
def test_families_that_agree_do_not_make_an_unseen_one_certain(gpus, factor):
    rows = schema.check_measurements(gemms(gpus, sizes=(1, 2, 4, 8, 16)))
    predictor = latpred.Predictor(fit_model({"gemm": rows}, Settings()))
    p = predictor.predict("gemm", M=4, N=9984, K=4608, gpu="RTX5090", dtype="fp16")
    assert min(p.high_ms / p.gpu_time_ms, p.gpu_time_ms / p.low_ms) > factor - 1e-6


def test_no_bundled_head_is_surer_of_an_unseen_family_than_of_a_measured_card():
    heads = selector_of(latpred.load()).model.kernel_models.values()
    spreads = [head.unseen_spread for head in heads if head.unseen_spread]
    assert min(abs(end) for s in spreads for end in (*s.low, *s.high)) > math.log(1.15)


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
def test_the_doubt_about_a_pcie_host_is_bounded_and_widens_no_nvlink_cards_interval(op):
    nvlink, pcie = (latpred.predict(op, numel=2**25, gpus=4, gpu=g) for g in ("H20", "H100-PCIE"))
    assert nvlink.high_ms < 2 * nvlink.gpu_time_ms
    assert 2.4 < pcie.high_ms / pcie.gpu_time_ms < 3.5
    assert any("several times longer" in note for note in pcie.notes)


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
@pytest.mark.parametrize("gpu", ["H100", "H20", "L40S", "H100-PCIE"])
def test_the_link_that_is_asked_about_sizes_the_interval(op, gpu):
    has_bus = gpu in ("L40S", "H100-PCIE")
    asked = {"op": op, "numel": 2**25, "gpus": 4, "gpu": gpu}
    # Often enough, and in turn, to pass from plain Python to a route that is kept.
    links_gbs = [0.0, 32.0, 300.0] * 20
    answers = [latpred.predict(**asked, link_gbs=link_gbs) for link_gbs in links_gbs]
    assert answers == answers[:3] * 20
    own, bus, fabric = answers[:3]
    same, other = (bus, fabric) if has_bus else (fabric, bus)
    assert same.support == own.support and other.support == "unseen"
    assert [any("kind of link" in note for note in p.notes) for p in (same, other)] == [False, True]
    assert fabric.high_ms < 2.5 * fabric.gpu_time_ms
    assert 2.4 < bus.high_ms / bus.gpu_time_ms < 3.5  # even a measured card's host is not yours

    table = latpred.predict_many(pd.DataFrame(asked | {"link_gbs": links_gbs}))
    assert list(table["support"]) == [p.support for p in answers]
    assert list(table["high_ms"]) == pytest.approx([p.high_ms for p in answers], rel=1e-9)


@pytest.mark.parametrize(
    ("gpu", "vendor"),
    [
        *(("MI300X", name) for name in ("AMD", "AMD Inc.", "nvidia", "", None)),
        ("MI300X", "Advanced Micro Devices, Inc. [AMD/ATI]"),
        *(("H100", name) for name in ("NVIDIA", "NVIDIA Corporation", "", None)),
    ],
)
def test_the_vendors_spelling_or_default_changes_no_answer(gpu, vendor):
    real = dataclasses.replace(resolve_gpu(gpu), id="mine")
    spelt = dataclasses.replace(real, vendor=vendor)
    assert latpred.predict("gemm", gpu=spelt, **LARGE) == latpred.predict("gemm", gpu=real, **LARGE)


def test_a_slow_bf16_rate_does_not_speed_a_cards_fp16():
    half = resolve_gpu("MI100")
    full = dataclasses.replace(half, bf16_tflops=half.fp16_tflops)
    assert hardware(half, "fp16", COLD_COPIES) == hardware(full, "fp16", COLD_COPIES)


def test_another_vendors_wide_interval_gives_that_as_its_reason():
    notes = " ".join(latpred.predict("gemm", gpu="MI300X", **LARGE | {"dtype": "int4"}).notes)
    assert "another vendor" in notes and "Too little data" not in notes


def test_a_misspelt_vendor_is_named_in_the_note():
    spec = dataclasses.replace(resolve_gpu("H100"), id="mine", vendor="nvida")
    assert any("'nvida'" in note for note in latpred.predict("gemm", gpu=spec, **LARGE).notes)


@pytest.mark.parametrize(
    ("gpu", "backend", "dtype", "words"),
    [
        ("B200", "torch2023", "fp16", "has no fp16 gemm data from torch2023;"),
        ("MI300X", "torch", "fp8_block", "torch has no gemm data on MI300X;"),
        ("H100", "aiter", "fp8_block", "aiter has no gemm data on H100-SXM;"),
    ],
)
def test_a_card_that_lacks_only_a_backends_rows_is_not_said_to_have_none(
    gpu, backend, dtype, words
):
    p = latpred.predict("gemm", gpu=gpu, backend=backend, **LARGE | {"dtype": dtype})
    assert words in p.notes[0]


def test_amds_block_scaled_gemms_are_aiters():
    shape = {"M": 16384, "N": 5120, "K": 5120, "dtype": "fp8_block"}
    default, named = (
        latpred.predict("gemm", gpu="MI300X", backend=b, **shape) for b in (None, "aiter")
    )
    assert default.support == "seen" and default.gpu_time_ms == named.gpu_time_ms


def test_an_older_library_answers_under_its_own_name_and_leaves_the_default_alone():
    labels = {"sizes": range(64, 4097, 128), "cache": "cold"}
    current, old = (gemms(backend=backend, **labels) for backend in ("torch", "torch2023"))
    old["gpu_time_ms"] *= 1.6
    alone, both = (
        latpred.Predictor(fit_model({"gemm": schema.check_measurements(rows)}, Settings()))
        for rows in (current, pd.concat([current, old], ignore_index=True))
    )
    shape = {"M": 2112, "N": 5376, "K": 4608, "gpu": "A40", "dtype": "fp16"}
    default, named, older = (
        both.predict("gemm", backend=b, **shape) for b in (None, "torch", "torch2023")
    )
    assert default == alone.predict("gemm", **shape)
    assert named.high_ms < default.high_ms < 1.2 * default.gpu_time_ms
    assert older.support == "seen"
    assert older.gpu_time_ms == pytest.approx(1.6 * law_ms("A40", 2112, 5376, 4608), rel=0.05)


@pytest.mark.parametrize("gpu", ["A100-SXM4-80GB", "L40S", "B200"])
def test_attentions_trees_count_in_full_where_the_shortest_kernels_were_measured(gpu):
    asked = Context(OPS["attention"], resolve_gpu(gpu), "bf16", "sglang", "warm", 0)
    assert selector_of(latpred.load()).estimator(asked).parameters.floor_unmeasured == 0
