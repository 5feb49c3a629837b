"""`latpred.predict`: what an answer promises, and what is refused."""

import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latpred
from latpred import LatpredError, MissError
from latpred.core.catalog import listed_gpus, resolve_gpu
from latpred.measurements.store import store
from latpred.ops import OPS

GEMM = {"op": "gemm", "gpu": "H100", "M": 128, "N": 4096, "K": 4096}
DECODE = {"op": "attention", "gpu": "H100", "bs": 8, "seq": 1, "kv_len": 4096, "n_heads": 32}
DECODE |= {"kv_heads": 8, "head_dim": 128}
NORM = {"op": "layer_norm", "gpu": "H100", "rows": 4096, "hidden": 4096}


def predict(query, **changes):
    return latpred.predict(**query | changes)


def noted(p, *words):
    return any(all(word in note for word in words) for note in p.notes)


def remember(query, *timings):
    store.append(pd.DataFrame([query | timing for timing in timings]))


def test_the_example():
    p = latpred.predict(op="gemm", M=1, N=28672, K=8192, gpu="A100")
    assert (p.op, p.gpu, p.dtype, p.source) == ("gemm", "A100-SXM4-40GB", "bf16", "model")
    assert 0 < p.low_ms < p.gpu_time_ms < p.high_ms
    assert float(p) == p.gpu_time_ms
    assert (p.flops, p.bytes) == (2 * 28672 * 8192, 2 * (28672 * 8192 + 28672 + 8192))
    assert (p.intensity, p.bound, p.in_range) == (pytest.approx(1, rel=0.001), "memory", True)
    # 470 MB at the datasheet's 1555 GB/s.
    assert 0.302 < p.gpu_time_ms < 2 * 0.302
    assert [type(size) for size in p.tile] == [int, int]
    assert json.loads(json.dumps(p.to_dict(), allow_nan=False))["support"] == p.support


def test_a_large_square_gemm_is_compute_bound():
    p = predict(GEMM, M=8192, N=8192, K=8192)
    # 1.1 TFLOP at the datasheet's 989 TFLOP/s.
    assert p.bound == "compute" and 1.11 < p.gpu_time_ms < 2 * 1.11


@pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))
@settings(max_examples=10)
@given(data=st.data(), gpu=st.sampled_from(["H100", "MI300X"]))
def test_any_valid_query_gets_an_ordered_finite_answer(op, data, gpu):
    sizes = {
        field.name: data.draw(st.integers(2, 4096) | st.just(field.maximum), label=field.name)
        for field in op.fields
        if field.required
    }
    limits = [("top_k", "experts"), ("tensors", "numel")]
    for small, large in [*limits, ("kernel_size", "height"), ("kernel_size", "width")]:
        if small in sizes:
            sizes[small] = min(sizes[small], sizes[large])
    if {"groups", "channels"} <= sizes.keys():
        sizes["groups"] = int(np.gcd(sizes["groups"], sizes["channels"]))
    p = latpred.predict(op.name, gpu=gpu, **sizes)
    assert 0 < p.low_ms <= p.gpu_time_ms <= p.high_ms < np.inf
    assert p.notes or (p.in_range and p.support == "seen")


def test_every_listed_gpu_answers_and_none_beats_its_datasheet_by_much():
    for spec in listed_gpus().values():
        p = predict(GEMM, gpu=spec.id, M=8192, N=8192, K=8192)
        assert p.gpu == spec.id
        assert p.gpu_time_ms > 0.75 * p.flops / spec.peak_tflops(p.dtype) / 1e9, spec.id


BAD = [
    (GEMM | {"M": 0}, "M=0 must be a whole number from 1"),
    (GEMM | {"N": -8}, "N=-8"),
    (GEMM | {"K": 1.5}, "K=1.5"),
    (GEMM | {"M": float("nan")}, "M=nan"),
    (GEMM | {"M": float("inf")}, "M=inf"),
    (GEMM | {"M": 10**15}, "to 2,147,483,648"),
    (GEMM | {"M": 10**5000}, "M=inf"),
    (GEMM | {"M": True}, "M=True"),
    (GEMM | {"M": "4k"}, "M='4k'"),
    (GEMM | {"M": [1, 2]}, "whole number"),
    (GEMM | {"M": np.array([1, 2])}, "whole number"),
    (GEMM | {"bias": "maybe"}, "true or false"),
    (GEMM | {"K": None}, "needs K. Give all of: M, N, K"),
    (GEMM | {"K": None, "k": 64}, "no field 'k'. Did you mean K"),
    (GEMM | {"rows": 4}, "no field 'rows'"),
    (DECODE | {"kv_head": 8}, "Did you mean kv_heads"),
    (DECODE | {"kv_heads": 7}, "kv_heads=7 must divide n_heads=32"),
    (DECODE | {"kv_dtype": "int3"}, "Unknown dtype 'int3'"),
    (GEMM | {"op": "gem"}, "Unknown op 'gem'. Did you mean gemm"),
    (GEMM | {"op": ["gemm"]}, "Unknown op"),
    (GEMM | {"op": None}, "needs an op"),
    (GEMM | {"gpu": None}, "and a gpu"),
    (GEMM | {"gpu": "H1000"}, "Unknown GPU 'H1000'. Did you mean H100"),
    (GEMM | {"gpu": {"sms": 1}}, "GpuSpec"),
    (GEMM | {"dtype": "complex64"}, "Unknown dtype 'complex64'. .*: fp32, fp16"),
    (GEMM | {"dtype": "float64"}, "Unknown dtype"),
    (GEMM | {"gpu": "A100", "dtype": "fp8"}, "no fp8 units. Use one of: fp32, fp16, bf16"),
    (GEMM | {"gpu": "T4", "dtype": "bf16"}, "T4 has no bf16"),
    (GEMM | {"dtype": "nvfp4"}, "H100-SXM has no nvfp4"),
    (GEMM | {"backend": "vlm"}, "Unknown backend 'vlm'. Did you mean vllm"),
    (GEMM | {"cache": "hot"}, "'cold'.* or 'warm'"),
    (GEMM | {"on_miss": "mesure"}, "Did you mean measure"),
    (GEMM | {"tolerance": -1}, "tolerance=-1"),
    (GEMM | {"tolerance": "10%"}, "such as 0.1"),
    (GEMM | {"gpu": "cpu"}, "no model of a cpu.*on_miss='measure'"),
]


@pytest.mark.parametrize(("query", "words"), BAD, ids=[words for _, words in BAD])
def test_bad_input_names_the_cause_and_the_fix(query, words):
    with pytest.raises(LatpredError, match=words):
        predict(query)


@pytest.mark.parametrize("size", [128.0, "128", np.int32(128), np.float32(128)], ids=repr)
def test_a_whole_number_of_any_type_is_a_size(size):
    assert predict(GEMM, M=size) == predict(GEMM)


def test_dtype_spellings():
    spellings = {
        "fp32": ["float32", "FP32", np.float32],
        "fp16": ["half", "float16", np.dtype("float16")],
        "bf16": [None, "BF16", "bfloat16", "torch.bfloat16"],
        "fp8": ["e4m3", "float8_e4m3fn"],
        "fp8_block": ["FP8-block"],
        "nvfp4": ["fp4"],
    }
    for name, written in spellings.items():
        assert {predict(GEMM, gpu="B200", dtype=each).dtype for each in written} == {name}
    assert predict(GEMM, gpu="T4").dtype == "fp16"


def test_torch_dtypes():
    torch = pytest.importorskip("torch")
    dtypes = [torch.float32, torch.half, torch.bfloat16, torch.float8_e4m3fn]
    assert [predict(GEMM, dtype=each).dtype for each in dtypes] == ["fp32", "fp16", "bf16", "fp8"]


@pytest.mark.parametrize("field", ["M", "N"])
def test_far_beyond_the_grid_time_keeps_scaling_and_says_so(field):
    near, far, further = (predict(GEMM | {"M": 4096}, **{field: 2**n}) for n in (14, 20, 23))
    assert near.in_range and not far.in_range
    assert noted(far, "outside", f"{field}=1,048,576")
    assert far.gpu_time_ms / near.gpu_time_ms == pytest.approx(64, rel=0.3)
    assert further.gpu_time_ms / far.gpu_time_ms == pytest.approx(8, rel=0.1)


@pytest.mark.parametrize("gpu", ["T4", "A100", "L40S", "H100", "B200", "RTX5090"])
def test_a_tiny_gemm_still_takes_a_microsecond(gpu):
    assert 0.001 <= predict(GEMM, gpu=gpu, M=16, N=8, K=8).gpu_time_ms < 0.05


def test_seven_kv_heads_of_96_get_an_answer_in_line_with_their_bytes():
    odd, usual = predict(DECODE, n_heads=28, kv_heads=7, head_dim=96), predict(DECODE)
    assert odd.bytes == 2 * (2 * 8 * 28 * 96 + 2 * 8 * 4096 * 7 * 96)
    assert 0.4 < odd.gpu_time_ms / usual.gpu_time_ms < 1.3


@pytest.mark.parametrize("gpu", ["H100", "A100", "MI300X"])
@pytest.mark.parametrize(
    ("query", "field", "sizes"),
    [
        (GEMM, "M", [8, 512, 2048, 8192, 32768]),
        (DECODE, "bs", [1, 8, 32, 128, 512]),
        (DECODE | {"seq": 4096}, "bs", [1, 2, 4, 8, 16]),
        (NORM, "rows", [16, 2048, 8192, 32768]),
    ],
    ids=["gemm", "decode", "prefill", "layer_norm"],
)
def test_time_grows_with_batch(gpu, query, field, sizes):
    times = [predict(query, gpu=gpu, **{field: size}).gpu_time_ms for size in sizes]
    assert (np.diff(times) > 0).all(), times


def test_an_unaligned_size_gets_a_note_and_an_interval_that_admits_it():
    # Only the H100 has rows of unaligned sizes.
    assert predict(GEMM, N=50257).in_range
    odd, padded = (predict(GEMM, N=n, gpu="A100-80GB") for n in (50257, 50304))
    assert noted(odd, "alignment") and not odd.in_range
    assert not noted(padded, "alignment") and padded.in_range
    assert odd.high_ms >= 1.5 * padded.gpu_time_ms


def test_a_warm_cache_may_beat_the_dram_roofline():
    cold, warm = (predict(GEMM, gpu="L40S", M=1, cache=cache) for cache in ("cold", "warm"))
    roofline_ms = 2 * 4096**2 / 864e6
    assert warm.gpu_time_ms < roofline_ms < 1.1 * cold.gpu_time_ms


def test_what_is_borrowed_is_said():
    seen = predict(GEMM)
    assert (seen.support, seen.in_range) == ("seen", True) and not noted(seen, "borrows")
    unseen = predict(GEMM, gpu="MI210")
    assert unseen.support == "unseen" and noted(unseen, "MI210", "borrows")
    assert noted(predict(GEMM, gpu="MI300X"), "warm caches", "can take longer")
    assert unseen.high_ms / unseen.low_ms > seen.high_ms / seen.low_ms
    other_dtype = predict(NORM, op="softmax", gpu="L4")
    assert other_dtype.support == "unseen" and noted(other_dtype, "bf16", "borrows", "fp32")
    assert noted(predict(GEMM, backend="inductor"), "inductor", "borrows")
    assert not noted(predict(GEMM, backend="SGLang"), "borrows")


def test_operands_that_do_not_fit_are_noted():
    assert noted(predict(GEMM, gpu="T4", N=2**17, K=2**17), "34 GB", "has 16")


def test_a_card_that_is_not_built_follows_its_figures(tmp_path):
    figures = {"id": "next", "sms": 200, "l2_mb": 64, "fp32_tflops": 100, "bf16_tflops": 2000}
    path, times = tmp_path / "next.json", []
    for mem_bw_gbs in (4000, 8000):
        path.write_text(json.dumps(figures | {"mem_bw_gbs": mem_bw_gbs}))
        p = predict(GEMM, gpu=str(path), M=1, N=2**16, K=2**14)
        assert p == predict(GEMM, gpu=latpred.GpuSpec.from_file(path), M=1, N=2**16, K=2**14)
        assert (p.gpu, p.support) == ("next", "unseen") and noted(p, "tdp_w")
        times.append(p.gpu_time_ms)
    assert times[0] / times[1] == pytest.approx(2, rel=0.25)


def test_a_stored_measurement_answers_exactly_its_query():
    modelled = predict(GEMM)
    remember(GEMM, *({"gpu_time_ms": ms} for ms in (0.7, 0.5, 3.0)))
    p = predict(GEMM, gpu="NVIDIA H100 80GB HBM3", bias=False, on_miss="raise", tolerance=0)
    assert (p.source, p.gpu_time_ms, p.low_ms, p.high_ms) == ("measured", 0.7, 0.5, 3.0)
    assert (p.flops, p.bytes, p.bound) == (modelled.flops, modelled.bytes, modelled.bound)
    assert latpred.load(use_measurements=False).predict(**GEMM) == modelled
    what_if = dataclasses.replace(resolve_gpu("H100"), mem_bw_gbs=5000)
    others = [{"M": 129}, {"bias": True}, {"dtype": "fp16"}, {"gpu": "H200"}, {"gpu": what_if}]
    for other in (*others, {"cache": "warm"}, {"backend": "vllm"}):
        assert predict(GEMM, **other).source == "model", other


def test_stored_conditions_choose_among_measurements():
    remember(
        GEMM,
        {"gpu_time_ms": 1.0, "backend": "vllm", "timer": "profiler"},
        {"gpu_time_ms": 2.0, "backend": "torch", "timer": "host"},
        {"gpu_time_ms": 3.0, "backend": "triton"},
        {"gpu_time_ms": 4.0, "backend": "my-kernel", "cache": "warm"},
        {"gpu_time_ms": 5.0, "backend": "vllm", "status": "quarantined"},
    )
    asked = [{}, {"backend": "torch"}, {"backend": "triton"}]
    asked += [{"backend": "my-kernel", "cache": "warm"}]
    assert [predict(GEMM, **each).gpu_time_ms for each in asked] == [1, 2, 3, 4]
    assert noted(predict(GEMM, backend="torch"), "launch overhead")


def test_a_change_to_the_store_shows_at_once():
    for time_ms in (1.0, 2.0):
        remember(GEMM, {"gpu_time_ms": time_ms})
        assert predict(GEMM).gpu_time_ms == time_ms
        store.remove(*store.batches())
        assert predict(GEMM).source == "model"


@pytest.mark.parametrize(
    ("change", "words"),
    [({"M": 2**24}, "out of range"), ({"gpu": "MI210"}, "not seen"), ({"tolerance": 0}, "wider")],
)
def test_a_miss_is_raised_only_when_asked(change, words, home):
    with pytest.raises(MissError, match=words):
        predict(GEMM, on_miss="raise", **change)
    assert predict(GEMM, **change).source == "model"
    assert not home.exists()


def test_tolerance_is_a_fraction_of_the_time_on_either_side():
    p = predict(GEMM, on_miss="raise")
    reach = max(p.high_ms / p.gpu_time_ms - 1, 1 - p.low_ms / p.gpu_time_ms)
    assert predict(GEMM, on_miss="raise", tolerance=1.01 * reach) == p
    with pytest.raises(MissError):
        predict(GEMM, on_miss="raise", tolerance=0.99 * reach)


def test_answers_share_nothing_between_calls_or_threads():
    predict(GEMM, gpu="MI300X").notes.clear()
    assert predict(GEMM, gpu="MI300X").notes
    queries = [GEMM | {"M": m, "gpu": gpu} for m in range(1, 100) for gpu in ("H100", "A100")]
    predictor = latpred.load()
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda query: predictor.predict(**query), queries))
    assert answers == list(map(predict, queries))


def test_predicting_imports_nothing_heavy(tmp_path):
    script = f"import sys, latpred; latpred.predict(**{GEMM}); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    loaded = set(done.stdout.split())
    assert "latpred.predicting.predictor" in loaded, done.stderr
    assert not loaded & {"torch", "triton", "pandas", "lightgbm", "sklearn", "requests", "openpyxl"}


def test_speculative_decoding_is_unseen_and_says_how_it_is_priced():
    draft = latpred.predict(**DECODE | {"seq": 2})
    assert draft.support == "unseen" and any("reads the cache once" in note for note in draft.notes)


@pytest.mark.parametrize("gpu", ["A100-PCIE-80GB", "T4", "H100"])
def test_a_softmax_over_a_vocabulary_takes_tens_of_microseconds(gpu):
    assert latpred.predict("softmax", rows=1, hidden=128000, gpu=gpu).gpu_time_ms < 0.1


@pytest.mark.parametrize(
    ("query", "words"),
    [
        (DECODE | {"kv_dtype": "nvfp4"}, "no kv_dtype of this width"),
        (DECODE | {"head_dim": 77}, "head_dim is not a multiple of 8"),
        (
            {"op": "moe", "gpu": "H100", "tokens": 64, "hidden": 4096, "inter": 1536}
            | {"experts": 128, "top_k": 8, "skew": 10},
            "skew over 1.5",
        ),
    ],
)
def test_a_value_that_no_row_has_is_a_miss(query, words):
    assert any(words in note for note in latpred.predict(**query).notes)
    with pytest.raises(MissError):
        latpred.predict(**query, on_miss="raise")


def test_eager_torchs_two_kernels_answer_only_by_name():
    query = {"op": "silu_mul", "gpu": "H100", "numel": 2**26}
    store.append(pd.DataFrame([query | {"backend": "torch", "gpu_time_ms": 0.23}]))
    assert latpred.predict(**query).source == "model"
    assert latpred.predict(**query, backend="torch").gpu_time_ms == 0.23


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: latpred.load(3),
        lambda: latpred.load("~nobody-by-this-name"),
        lambda: latpred.Predictor("folder"),
        lambda: latpred.predict(**GEMM | {"gpu": "~nobody-by-this-name/card.json"}),
        lambda: latpred.predict("all_reduce", gpu="H100", numel=8, gpus=2, link_gbs=5e-324),
        lambda: resolve_gpu("H100").supports("float17"),
        lambda: dataclasses.replace(resolve_gpu("H100"), compute_capability="hopper"),
        lambda: latpred.read("file.csv", tp=1.5),
        lambda: latpred.read("file.csv", shape=5),
    ],
)
def test_arguments_of_the_wrong_kind_are_our_errors(mistake):
    with pytest.raises(LatpredError):
        mistake()
