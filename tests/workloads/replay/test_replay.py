"""Traces here are made up. They check the rules, and say nothing of accuracy."""

import gzip
import json

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import latpred
from import_samples import BF16, Trace, mm, save
from latpred import LatpredError
from latpred.measurements.store import store
from latpred.schedule.interval import OTHER_VENDOR_FACTOR, TORCH_FACTOR
from random_sums import drawn_ends

BIG = {"op": "gemm", "M": 4096, "N": 4096, "K": 4096, "dtype": "bf16", "backend": "torch"}
GEMM = "nvjet_tst_256x128_64x4_TNT"
FUSED = "triton_poi_fused_add_0"
NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(Args)"


def big_mm(dtype=BF16):
    return mm(4096, 4096, 4096, dtype)


def gemm_ms(gpu, **changes):
    return latpred.predict(**BIG | changes, gpu=gpu).gpu_time_ms


@pytest.fixture
def replay(tmp_path):
    return lambda trace, gpu, **options: latpred.replay(save(tmp_path, trace), gpu, **options)


def mixed():
    trace = Trace().call(big_mm(), kernels=[(GEMM, 300)]).call(kernels=[(FUSED, 500)])
    return trace.call(("record_param_comms",), kernels=[(NCCL, 210)])


def test_the_traces_own_gpu_gets_its_own_time(replay):
    r = replay(mixed(), "H100")
    assert r.gpu_time_ms == r.low_ms == r.high_ms == r.measured_ms == float(r) == 1.01
    assert r.model_only_ms == pytest.approx(gemm_ms("H100") + 0.71)
    expected = {"model": 0.3, "measured": 0, "rule": 0.5, "communication": 0.21}
    assert r.shares == pytest.approx({name: ms / 1.01 for name, ms in expected.items()})


def test_a_shaped_call_is_scaled_by_the_models_ratio(replay):
    trace = Trace().call(big_mm(), kernels=[(GEMM, 280), ("splitKreduce_kernel", 20)])
    r = replay(trace, "A100")
    assert r.gpu_time_ms == pytest.approx(0.3 * gemm_ms("A100") / gemm_ms("H100"))
    assert r.model_only_ms == pytest.approx(gemm_ms("A100"))
    assert r.low_ms < r.gpu_time_ms < r.high_ms
    assert (r.gpu, r.recorded_on, r.kernels) == ("A100-SXM4-40GB", "H100-SXM", 2)


@pytest.mark.parametrize(("gpu", "own"), [("A100", TORCH_FACTOR), ("MI300X", OTHER_VENDOR_FACTOR)])
def test_distinct_calls_have_the_interval_of_a_sum(replay, gpu, own):
    trace = Trace()
    for rows in range(1024, 9000, 1024):
        trace = trace.call(mm(rows, 4096, 4096, BF16), kernels=[(GEMM, rows / 16)])
    r = replay(trace, gpu)
    assert (r.low_ms, r.high_ms) == pytest.approx(drawn_ends(r.ops, own), rel=0.05)


def test_kernels_of_unknown_shape_scale_by_their_kind(replay):
    def ratio(kernel, time_us, gpu):
        return replay(Trace().call(kernels=[(kernel, time_us)]), gpu).gpu_time_ms * 1e3 / time_us

    # An H20 has more bandwidth than an H100, and 15% of its tensor rate. An L4 has 9% of the first.
    assert 0.7 < ratio(FUSED, 1000, "H20") < 1.3
    assert 4 < ratio(GEMM, 1000, "H20") < 7
    assert ratio("nvjet_tst_192x8_64x8_TNT", 200, "H20") < 2
    assert 9 < ratio(FUSED, 1000, "L4") < 16
    assert ratio(FUSED, 1.5, "L4") < 3


def test_a_grid_too_small_to_fill_the_gpu_does_not_scale_with_bandwidth(replay):
    trace = Trace().call(kernels=[("scan", 1000)])
    trace.events[-1]["args"]["grid"] = [1, 1, 1]
    r = replay(trace, "L4")
    assert r.gpu_time_ms < 3 and r.high_ms > 9


def test_communication_is_apart_and_scales_with_the_link(replay):
    r = replay(mixed(), "A100")
    assert r.communication_ms == pytest.approx(0.01 + 0.2 * 450 / 300)
    assert r.ops["gpu_time_ms"].sum() == pytest.approx(r.gpu_time_ms)
    assert any("waiting" in note for note in r.notes)


def test_copies_are_apart_from_the_kernels(replay):
    trace = Trace().call(big_mm(), kernels=[(GEMM, 300), ("Memcpy HtoD (Pinned -> Device)", 70)])
    trace.events[-1]["cat"] = "gpu_memcpy"
    r = replay(trace, "L4")
    assert (r.measured_ms, r.copies_ms, r.shares["model"]) == (0.3, 0.07, 1)


def test_without_shapes_the_interval_is_wider_and_says_so(replay):
    calls = (big_mm(), ("aten::mm",))
    shaped, bare = (replay(Trace().call(call, kernels=[(GEMM, 200)]), "B200") for call in calls)
    assert bare.high_ms / bare.low_ms > shaped.high_ms / shaped.low_ms
    assert bare.gpu_time_ms == bare.model_only_ms == pytest.approx(shaped.gpu_time_ms, rel=0.3)
    assert ["record_shapes" in " ".join(r.notes) for r in (shaped, bare)] == [False, True]


def test_a_call_that_lost_a_kernel_is_not_priced_as_whole(replay):
    r = replay(Trace().call(big_mm(), kernels=[("splitKreduce_kernel", 5)]), "H100")
    assert (r.model_only_ms, r.shares["rule"]) == (0.005, 1)


def test_slow_calls_are_found_among_their_repeats(replay):
    usual_us, trace = gemm_ms("H100") * 1e3, Trace()
    for factor in (1, 1.1, 4, 0.9):
        trace.call(big_mm(), kernels=[(GEMM, usual_us * factor)])
    (row,) = replay(trace, "B200").slow.to_dict("records")
    assert (row["calls"], row["slow_calls"], row["slowdown"]) == (4, 1, pytest.approx(4))
    assert row["shape"] == "M=4096 N=4096 K=4096"


def test_a_slow_kernel_of_one_vendor_is_not_carried_whole_to_another(replay):
    trace = Trace("AMD Instinct MI300X")
    r = replay(trace.call(big_mm(), kernels=[("Cijk", gemm_ms("MI300X") * 3e3)]), "H100")
    assert 1 < r.gpu_time_ms / gemm_ms("H100") < 2


def test_another_vendors_card_without_rows_is_said_to_have_none(replay):
    trace = Trace().call(big_mm(), kernels=[(GEMM, 300)])
    unmeasured, measured = (" ".join(replay(trace, gpu).notes) for gpu in ("MI210", "MI300X"))
    assert "100% of the time has no data on MI210" in unmeasured and "no data" not in measured
    assert "different vendors" in unmeasured and "different vendors" in measured


def test_a_dtype_that_the_target_lacks(replay):
    r = replay(Trace().call(big_mm(), kernels=[(GEMM, 300)]), "T4")
    assert r.model_only_ms == pytest.approx(gemm_ms("T4", dtype="fp16"))
    assert "T4 has no bf16 units, so those run in fp16." in r.notes


def test_convolutions_take_tf32_where_the_target_first_offers_it(replay):
    dims, values = [[8, 64, 56, 56], [64, 64, 3, 3]], ["", "", *["[1, 1]"] * 3, "1"]
    conv = ("aten::cudnn_convolution", dims, ["float"] * 2, values)
    for source, expected in (("Tesla T4", "tf32"), ("NVIDIA L4", "fp32")):
        r = replay(Trace(source).call(conv, kernels=[("implicit_convolve_sgemm", 500)]), "H100")
        assert r.ops["dtype"].tolist() == [expected]


def test_stored_rows_of_the_target_answer_and_those_of_the_source_do_not_cancel(replay):
    trace = Trace().call(big_mm(), kernels=[(GEMM, 400)])
    before = replay(trace, "A100").gpu_time_ms
    store.append(pd.DataFrame([BIG | {"gpu": "H100", "gpu_time_ms": 0.4}]))
    assert replay(trace, "A100").gpu_time_ms == before
    store.append(pd.DataFrame([BIG | {"gpu": "A100", "gpu_time_ms": 0.77}]))
    r = replay(trace, "A100")
    assert (r.gpu_time_ms, r.shares["measured"]) == (0.77, 1)
    assert r.model_only_ms != 0.77
    assert r.measured_share == 1 and "100% of the time rests on your stored" in r.notes[0]
    assert (r.on("H100").measured_share, r.on("H100").notes) == (0, [])


def test_an_unlisted_gpu_must_be_named(replay):
    text = str(Trace("Z900").call(mm()))
    text = text.replace('"id": 0', '"id": 0, "computeMajor": 8, "computeMinor": 9, "numSms": 58')
    with pytest.raises(LatpredError, match=r"Z900.*--recorded-on.*L4"):
        replay(text, "H100")
    assert replay(text, "L4", recorded_on="L4").gpu_time_ms == 0.02
    assert "was not used" in replay(mixed(), "L4", recorded_on="L4").notes[0]


def test_what_is_no_trace_is_refused(replay):
    with pytest.raises(LatpredError, match="not a PyTorch profiler trace"):
        replay("op,gpu,gpu_time_ms\n", "H100")
    with pytest.raises(LatpredError, match="no durations"):
        replay(Trace().call(mm(), kernels=[(GEMM, 0)]), "H100")
    with pytest.raises(LatpredError, match="path of a trace"):
        latpred.replay({"traceEvents": []}, gpu="H100")


KERNELS = st.tuples(st.sampled_from([GEMM, FUSED, NCCL, "attn_fwd", ""]), st.floats(0.5, 1e5))
CALLS = st.tuples(st.sampled_from([mm(), big_mm(), mm(dtype="double"), ("aten::sort",)]), KERNELS)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(CALLS, min_size=1, max_size=5), st.sampled_from(["A100", "T4", "MI300X"]))
def test_every_kernel_counts_once_whatever_the_trace(replay, calls, gpu):
    trace = Trace()
    for operator, kernel in calls:
        trace.call(operator, kernels=[kernel])
    r = replay(trace, gpu)
    total_ms = sum(time_us for _, (_, time_us) in calls) / 1e3
    assert r.ops["measured_ms"].sum() == pytest.approx(total_ms) == r.on("H100").gpu_time_ms
    assert 0 < r.low_ms <= r.gpu_time_ms <= r.high_ms
    assert sum(r.shares.values()) == pytest.approx(1)


def test_the_command(tmp_path, cli):
    trace = mixed().call(mm(), kernels=[("crawling_gemm", 900)])
    path = save(tmp_path, gzip.compress(str(trace).encode()))
    code, out, _ = cli("replay", path, "--gpu", "H100", "--gpu", "A100", "--slow")
    assert code == 0 and "4 kernels took 1.910 ms on H100-SXM" in out
    assert "A100-SXM4-40GB" in out and "crawling_gemm" in out
    assert "as an elementwise kernel" in cli("replay", path, "--gpu", "A100")[1]
    lines = cli("replay", path, "--gpu", "H100", "--gpu", "A100", "--json")[1].splitlines()
    expected = [1.91, latpred.replay(path, gpu="A100").gpu_time_ms]
    assert [json.loads(line)["gpu_time_ms"] for line in lines] == expected


@pytest.mark.parametrize(
    ("name", "gpu", "kernels", "time_ms"),
    [("h100_bert_small", "H100", 60, 0.31), ("mi300x_vit", "MI300X", 155, 1.72)],
)
def test_real_traces(shared, name, gpu, kernels, time_ms):
    r = latpred.replay(shared / f"files/torch_trace/{name}.json.gz", gpu, recorded_on=gpu)
    assert (r.kernels, round(r.gpu_time_ms, 2)) == (kernels, time_ms)
    assert r.shares["model"] > 0.99
