import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import latpred
from import_samples import BF16, Trace, mm, save
from latpred import LatpredError
from latpred.measurements.profiler.trace import Inputs
from latpred.measurements.readers.torch_traces import recorded_calls
from latpred.measurements.tables import json_text
from latpred.ops.aten import registry

FAULTS = Path(__file__).parents[1] / "faults"
SDPA = "aten::scaled_dot_product_attention"
FLASH = "aten::_scaled_dot_product_flash_attention"
EFFICIENT = "aten::_scaled_dot_product_efficient_attention"


def attention(name, causal, seq=128, kv_len=128, mask=(), dropout="0."):
    dims = [[2, 8, seq, 64], [2, 2, kv_len, 64], [2, 2, kv_len, 64]]
    before = {FLASH: 3, SDPA: 4, EFFICIENT: 5}[name]
    return name, [*dims, list(mask)], [BF16] * 3, [""] * before + [dropout, causal]


@pytest.fixture
def read(tmp_path):
    return lambda trace, **options: latpred.read(save(tmp_path, trace), **options)


def test_an_op_owns_its_nested_kernels_once(read):
    linear = ("aten::linear", [[64, 128], [256, 128], [256]], ["float"] * 3)
    addmm = ("aten::addmm", [[256], [64, 128], [128, 256]], [BF16] * 3)
    trace = Trace().call(linear, addmm, ("aten::copy_",), kernels=[("copy", 5), ("gemm", 25)])
    (row,) = read(trace).rows.to_dict("records")
    assert [row[name] for name in ("op", "M", "N", "K", "bias")] == ["gemm", 64, 256, 128, True]
    # The wrapper saw fp32, before autocast.
    assert (row["dtype"], row["gpu"], row["gpu_time_ms"]) == ("bf16", "H100-SXM", 0.03)
    assert (row["timer"], row["cache"], row["backend"]) == ("profiler", "cold", "torch")


def test_a_kernel_with_no_external_id_is_placed_by_its_launch(read):
    reading = read(Trace().call(mm(m=1)).call(mm(m=2), ("aten::empty",), linked=False).call())
    assert reading.rows["M"].tolist() == [1, 2]
    assert reading.unattributed_share == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (attention(FLASH, "True"), {"causal": 1, "n_heads": 8, "kv_heads": 2, "bs": 2}),
        (attention(EFFICIENT, "False", kv_len=77), {"causal": 0, "seq": 128, "kv_len": 77}),
        (attention(SDPA, "False", seq=1), {"causal": 1, "seq": 1, "head_dim": 64}),
        (attention(FLASH, "True", dropout="0.1"), {"dropout": 1, "backend": "torch"}),
        (attention(EFFICIENT, "False", mask=[128, 128]), {"mask": 1, "causal": 0}),
        (("aten::gelu_backward", [[5, 8]] * 2, [BF16] * 2), {"op": "gelu", "backward": 1}),
        (("aten::bmm", [[3, 4, 8], [3, 8, 16]], ["c10::Half"] * 2), {"bs": 3, "dtype": "fp16"}),
        (
            ("aten::native_layer_norm", [[2, 3, 4, 5]], [BF16], ["", "[4, 5]"]),
            {"op": "layer_norm", "rows": 6, "hidden": 20},
        ),
        (("aten::rms_norm", [[2, 3, 8], [], [8]], [BF16]), {"rows": 6, "residual": 0}),
        (("_C::fused_add_rms_norm", [[5, 8]], [BF16]), {"residual": 1, "backend": "vllm"}),
        (("_C::silu_and_mul", [[5, 8], [5, 16]], [BF16] * 2), {"op": "silu_mul", "numel": 40}),
        (("aten::_softmax", [[2, 3, 8]], [BF16], ["", "-1", "False"]), {"rows": 6, "hidden": 8}),
        (("aten::mul_", [[5, 8], [5, 8]], [BF16] * 2), {"op": "mul", "numel": 40}),
    ],
)
def test_shapes_dtypes_and_causality_are_recovered(read, operator, expected):
    (row,) = read(Trace().call(operator)).usable.to_dict("records")
    assert {name: row[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("operator", "kernel", "reason"),
    [
        (("aten::mm",), "gemm", "record_shapes"),
        (mm(dtype="double"), "gemm", "dtype double"),
        (mm(m=0), "gemm", "empty"),
        (("aten::addmm", [[4, 8], [4, 2], [2, 8]], [BF16] * 3), "gemm", "whole matrix"),
        (attention(FLASH, ""), "flash", "causality is not recorded"),
        (attention(EFFICIENT, "True", kv_len=256), "fmha", "top-left"),
        (("aten::add", [[5, 8], [8]], [BF16] * 2), "add", "broadcast"),
        (("aten::add", [[8], [8]], [BF16, "float"]), "add", "mixed"),
        (("aten::_softmax", [[2, 8]], [BF16], ["", "0"]), "softmax", "last axis"),
        (("triton_red_fused_rsqrt_0", [[5, 8]], [BF16]), "triton_red", "torch.compile"),
    ],
)
def test_a_guess_never_becomes_a_row(read, operator, kernel, reason):
    reading = read(Trace().call(operator, kernels=[(kernel, 20)]))
    assert reading.rows.empty
    assert reason in next(iter(reading.skipped))
    assert reading.unattributed_share == 1


def test_events_of_zero_duration_are_counted_and_spoil_their_call(read):
    trace = Trace().call(mm()).call(mm(), kernels=[("gemm", 0), ("reduce", 3)])
    reading = read(trace)
    assert reading.rows["gpu_time_ms"].tolist() == [0.02]
    assert reading.skipped["an event of zero duration"] == 1
    assert reading.skipped.total() == 2


def test_the_old_schema_and_a_bare_list_of_events(read):
    old = {"cpu_op": "Operator", "cuda_runtime": "Runtime", "kernel": "Kernel"}
    events = [{**event, "cat": old[event["cat"]]} for event in Trace().call(mm()).events]
    for event in events[1:]:
        event["args"]["external id"] = event["args"].pop("External id")
    assert read(json.dumps(events), gpu="A100").rows["N"].tolist() == [256]


def test_an_unlisted_gpu_needs_a_name_and_a_listed_one_keeps_its_own(read):
    unlisted = Trace("NVIDIA Z900").call(mm())
    with pytest.raises(LatpredError, match=r"Z900.*--gpu"):
        read(unlisted)
    assert read(unlisted, gpu="L4").rows["gpu"].tolist() == ["L4"]
    assert read(Trace().call(mm()), gpu="L4").rows["gpu"].tolist() == ["H100-SXM"]


def test_damaged_traces(read):
    text = str(Trace().call(mm()))
    cut = text[: text.index('"cudaLaunch')].rstrip()
    with pytest.raises(LatpredError, match=rf"line {cut.count(chr(10)) + 1}: .*cut off"):
        read(cut)
    with pytest.raises(LatpredError, match="nested deeper"):
        read('{"traceEvents": [' + '{"a":' * 100_000)
    with pytest.raises(LatpredError, match="no GPU kernels"):
        read(Trace().call(mm(), kernels=[]))


def test_repeats_are_stored_as_their_median(tmp_path, cli):
    trace = Trace()
    for duration in (10, 11, 50):
        trace.call(mm(), kernels=[("gemm", duration)])
    report = json.loads(cli("import", save(tmp_path, trace), "--json")[1])
    assert (report["imported"], report["stored_rows"], report["unattributed_share"]) == (3, 1, 0)
    cli("data", "export", "--out", tmp_path / "out.jsonl")
    stored = json.loads((tmp_path / "out.jsonl").read_text())
    assert stored["gpu_time_ms"] == 0.011
    assert json.loads(stored["detail"])["calls"] == 3


@pytest.mark.parametrize(
    ("name", "kernels", "answers"),
    [
        ("b200_vllm_eager", 768, {253: (7.904, 36), 4798: (33.504, 1)}),
        ("h100_bert_small", 60, {49: (5.824, 17), 30: (3.263, 10), 79: (10.08, 4)}),
        ("kineto_2021_resnet50", 8868, {21717: (33, 6), 22071: (28, 6), 22076: (20, 6)}),
        ("mi300x_torch_compile", 12, {7: (597.526, 4), 10: (3683.509, 1)}),
    ],
)
def test_real_traces(shared, name, kernels, answers):
    reading = latpred.read(shared / "files/torch_trace" / f"{name}.json.gz", gpu="V100")
    rows = reading.rows
    assert reading.quarantined.empty
    assert rows["kernels"].sum() + reading.launches["skipped"].notna().sum() == kernels
    shapes = rows.filter(["op", "M", "N", "K", "rows", "seq"]).apply(lambda r: str(list(r)), axis=1)
    for ident, (time_us, calls) in answers.items():
        (at,) = rows.index[rows["id"] == ident]
        assert rows["gpu_time_ms"][at] * 1e3 == pytest.approx(time_us)
        assert (shapes == shapes[at]).sum() == calls


def test_backend_labels_the_calls_of_a_trace(read):
    assert read(Trace().call(mm()), backend="vllm").rows["backend"].tolist() == ["vllm"]


def test_an_imported_attention_answers_for_torch_whichever_kernel_it_chose(tmp_path, cli):
    cli("import", save(tmp_path, Trace().call(attention(FLASH, "True"))))
    shape = {"bs": 2, "seq": 128, "n_heads": 8, "kv_heads": 2, "head_dim": 64}
    for backend in (None, "torch"):
        assert (
            latpred.predict("attention", gpu="H100", backend=backend, **shape).gpu_time_ms == 0.02
        )


def test_a_gpu_of_another_architecture_is_questioned(read):
    text = str(Trace("Unlisted").call(mm())).replace('"id": 0', '"id": 0, "computeMajor": 9')
    assert "Check --gpu" in read(text, gpu="A100").notes[-1]
    assert "Check --gpu" not in read(text, gpu="H100").notes[-1]


def test_a_call_whose_main_kernel_is_missing_is_no_measurement():
    reading = latpred.read(FAULTS / "helper-kernel-only.json")
    assert reading.rows[["M", "gpu_time_ms"]].to_numpy().tolist() == [[1024, 0.14]]
    assert reading.skipped.total() == 2


def test_a_launch_with_no_kernel_spoils_its_call(read):
    trace = Trace().call(mm(m=1)).call(mm(m=2), kernels=[("first", 5), ("second", 20)])
    trace.events.pop()
    reading = read(trace)
    assert reading.rows["M"].tolist() == [1]
    assert "was not recorded" in next(iter(reading.skipped))


def test_under_autocast_the_inner_record_of_an_op_is_the_call(read):
    dims = [[256], [64, 128], [128, 256]]
    cast = [("aten::to",), ("aten::_to_copy",), ("aten::copy_", dims[1:2] * 2, [BF16, "float"])]
    trace = Trace().call(("aten::addmm", dims, ["float"] * 3), kernels=[])
    trace.inside(*cast, kernels=[("cast", 7)])
    trace.inside(("aten::addmm", dims, [BF16] * 3), kernels=[("gemm", 25)])
    assert read(trace).rows[["dtype", "gpu_time_ms"]].to_numpy().tolist() == [["bf16", 0.025]]


def test_tf32_shows_in_the_kernels_name(read):
    (row,) = latpred.read(FAULTS / "tf32-gemm.json").usable.to_dict("records")
    names = ("M", "N", "K", "dtype", "gpu_time_ms")
    assert [row[name] for name in names] == [2048, 512, 4096, "tf32", 0.12]
    plain = Trace().call(mm(dtype="float"), kernels=[("ampere_sgemm_128x64_nn", 20)])
    assert read(plain).rows["dtype"].tolist() == ["fp32"]


@pytest.mark.parametrize(
    ("strides", "layout"),
    [([[128, 1], [1, 128]], "nt"), ([[128, 1], [256, 1]], "nn"), ([[1, 64], [256, 1]], "tn")],
)
def test_a_gemms_layout_follows_from_its_strides(read, strides, layout):
    assert read(Trace().call((*mm(), ["", ""], strides))).rows["layout"].tolist() == [layout]


def test_a_scaled_gemm_does_not_convert_its_input(read):
    types = ["c10::Float8_e4m3fn"] * 2 + ["float"] * 2
    scaled = ("aten::_scaled_mm", [[64, 128], [128, 256], [], []], types)
    rows = read(Trace().call(scaled)).rows
    assert rows[["dtype", "quantize_input"]].to_numpy().tolist() == [["fp8", 0]]


def conv_backward(wanted):
    dims = [[8, 32, 14, 14], [8, 16, 28, 28], [32, 16, 3, 3]]
    values = ["[0]", "[2, 2]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "1", wanted]
    return "aten::convolution_backward", dims, [BF16] * 3, [""] * 3 + values


@pytest.mark.parametrize(
    ("kernels", "times_us"),
    [
        (
            ["nchwToNhwcKernel", "xmma_dgrad", "nhwcToNchwKernel", "nchwToNhwcKernel", "wgrad"],
            [7, 24],
        ),
        (["nvjet_tst_NNT", "splitKreduce_kernel", "nvjet_tst_NTN"], [3, 4]),
        (["first", "second", "third"], []),
    ],
)
def test_a_convolutions_two_gradients_are_told_apart_by_their_kernels(read, kernels, times_us):
    timed = [(name, 2**at) for at, name in enumerate(kernels)]
    rows = read(Trace().call(conv_backward("[True, True, False]"), kernels=timed)).rows
    assert (rows["gpu_time_ms"] * 1e3).tolist() == pytest.approx(times_us)
    assert rows.empty or rows["grad"].tolist() == ["input", "weight"]


def test_a_bias_and_an_operands_copy_are_no_part_of_a_convolution(read):
    trace = Trace().call(conv_backward("[False, True, True]"), kernels=[("wgrad", 20)])
    trace.inside(("aten::contiguous",), ("aten::copy_",), kernels=[("copy", 3)])
    trace.inside(("aten::sum",), kernels=[("reduce", 4)])
    (row,) = read(trace).rows.to_dict("records")
    names = ("c_in", "c_out", "height", "stride", "grad", "gpu_time_ms")
    assert [row[name] for name in names] == [16, 32, 28, 2, "weight", 0.02]


def test_names_that_torch_does_not_escape(read):
    (row,) = latpred.read(FAULTS / "frame-with-quotes.json").rows.to_dict("records")
    assert [row[name] for name in ("M", "N", "K", "gpu_time_ms")] == [2048, 4096, 4096, 0.29]
    assert row["line"] == 4
    text = (FAULTS / "frame-with-quotes.json").read_text()
    assert len(read(text.replace("mode = ", "C:\\Users\\ada\\x.py: ")).rows) == 1
    with pytest.raises(LatpredError, match=r"line 2: bad JSON.*without with_stack"):
        read(text.replace('"args": {}', '"args": {"Call stack": "f("a")"}'))


def test_line_numbers_hold_across_the_chunks_of_a_long_trace(read, monkeypatch):
    monkeypatch.setattr(json_text, "_CHUNK_CHARS", 700)
    monkeypatch.setattr(json_text, "_LONGEST_MENDED", 100)
    trace = Trace()
    for m in range(1, 40):
        trace.call(mm(m=m))
    lines = str(trace).splitlines()
    # Five keys come before an event's name.
    expected = [at - 5 for at, line in enumerate(lines, 1) if "aten::mm" in line]
    assert read(trace).rows["line"].tolist() == expected


JUNK = st.recursive(
    st.none() | st.integers(-2, 9) | st.sampled_from(["", "1", "[1, 1]", "True", BF16, "float"]),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=8,
)
SIZES = st.lists(st.integers(0, 4), max_size=5)
ARGUMENT = st.tuples(
    SIZES | st.lists(SIZES, max_size=2) | JUNK,
    st.sampled_from([BF16, BF16, "float", "long int", "Scalar", "ScalarList", "TensorList", ""]),
    JUNK,
    SIZES,
)


@given(st.lists(ARGUMENT, max_size=12))
def test_no_recorded_inputs_crash_a_rule(recorded):
    inputs = Inputs(*([argument[at] for argument in recorded] for at in range(4)))
    for operator in registry._RULES:
        try:
            assert recorded_calls.matches(operator, inputs, ["kernel"])
        except registry.Unusable as error:
            assert str(error)
