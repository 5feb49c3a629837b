"""The readers of AMD's, NVIDIA's and Baidu's own tables, on made-up files and on the real ones."""

import json
import tarfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from latpred.errors import DataError
from latpred.fitting.launch_overhead import without_host_time
from latpred.measurements.sources import (
    aiter,
    corpus,
    cudnn_frontend,
    deepbench,
    downloads,
    hipkittens,
    iree,
)
from latpred.measurements.sources.base import SourceFile


def table(base, *changes):
    return pd.DataFrame([base | change for change in changes or [{}]])


def cells(rows, *names):
    return list(rows[list(names)].itertuples(index=False, name=None))


def labels(rows):
    [shared_by_all] = set(cells(rows, "origin", "backend", "timer", "cache"))
    return shared_by_all


GEMM = {"gfx": "gfx950", "cu_num": 256, "M": 3, "N": 512, "K": 256, "us": 7.0, "bias": False}
GEMM |= {"dtype": "torch.bfloat16", "outdtype": "torch.bfloat16"}
GEMM |= {"bpreshuffle": False, "libtype": "asm"}
BATCHED = {"gfx": "gfx942", "cu_num": 304, "B": 5, "M": 3, "N": 512, "K": 256, "us": 9.0}
MOE = {"cu_num": 256, "token": 4, "model_dim": 1024, "inter_dim": 256, "expert": 16, "topk": 2}
MOE |= {"use_g1u1": 1, "us": 50.0, "q_type": "QuantType.No"}
MOE |= {"q_dtype_a": "torch.bfloat16", "q_dtype_w": "torch.bfloat16"}


def test_aiters_bf16_gemms():
    others = [{"outdtype": "torch.float32"}, {"bpreshuffle": True}, {"cu_num": 80}, {"us": 0}]
    rows, skipped = aiter.read_bf16(table(GEMM, {}, {"bias": True}, *others))
    assert cells(rows, "gpu", "dtype", "M", "N", "K", "bias", "gpu_time_ms") == [
        ("MI355X", "bf16", 3, 512, 256, bias, 0.007) for bias in (0, 1)
    ]
    assert labels(rows) == ("aiter", "aiter", "profiler", "cold")
    assert list(skipped.values()) == [1] * 4


@pytest.mark.parametrize(
    ("scales", "inputs", "weights", "dtype"),
    [
        ("No", "bfloat16", "bfloat16", "bf16"),
        ("per_Token", "float8_e4m3fn", "float8_e4m3fn", "fp8"),
        ("per_1x128", "float8_e4m3fnuz", "float8_e4m3fnuz", "fp8_block"),
        ("per_1x32", "float4_e2m1fn_x2", "float4_e2m1fn_x2", "mxfp4_w4a4"),
        ("per_1x32", "bfloat16", "float4_e2m1fn_x2", "mxfp4"),
        ("per_1x32", "bfloat16", "int4", "int4"),
        ("per_1x32", "float8_e4m3fn", "float4_e2m1fn_x2", None),
        ("per_1x32", "float8_e4m3fn", "float8_e4m3fn", None),
    ],
)
def test_aiters_moe_dtypes(scales, inputs, weights, dtype):
    stated = {"q_dtype_a": f"torch.{inputs}", "q_dtype_w": f"torch.{weights}"}
    rows, skipped = aiter.read_moe(table(MOE, stated | {"q_type": f"QuantType.{scales}"}))
    assert list(rows["dtype"]) == ([dtype] if dtype else [])
    assert [reason.split()[0] for reason in skipped] == ([] if dtype else ["dtype"])


def test_aiters_moe_rows_that_are_not_its_best_timings_are_left_out():
    copied = [{"token": tokens, "us": 80.0} for tokens in (64, 128)]
    others = [{"_tag": "fallback", "us": 1.0}, {"us": 0.0}, {"gfx": "gfx1250"}, {"cu_num": 80}]
    kept = [{"us": 40.0}, {"cu_num": 304, "use_g1u1": 0}]
    rows, skipped = aiter.read_moe(table(MOE, {}, *kept, *copied, *others))
    assert cells(rows, "gpu", "gated", "gpu_time_ms") == [("MI355X", 1, 0.04), ("MI300X", 0, 0.05)]
    shapes = cells(rows, "tokens", "hidden", "inter", "experts", "top_k", "tp", "ep", "skew")
    assert set(shapes) == {(4, 1024, 256, 16, 2, 1, 1, 0)}
    assert skipped["one time that is listed for several numbers of tokens"] == 2
    assert skipped.total() == 7


def test_aiters_files_are_told_apart_and_a_layer_in_two_keeps_its_fastest_time(tmp_path):
    tables = {
        "a8w8_blockscale_tuned_gemm_net.csv": table(GEMM),
        "a8w8_blockscale_tuned_fmoe_net.csv": table(MOE),
        "net_bf16_tuned_gemm.csv": table(GEMM),
        "bf16_tuned_batched_gemm.csv": table(BATCHED),
        "net_bf16_tuned_fmoe.csv": table(MOE, {"gfx": "gfx950", "us": 30.0}),
    }
    for name, each in tables.items():
        each.to_csv(tmp_path / name, index=False)
    files = [SourceFile("aiter", "a/b", name, tmp_path / name) for name in ["LICENSE", *tables]]
    rows = corpus.gather(aiter.read_files(files, ())).rows
    assert list(rows["gemm"]["dtype"]) == ["fp8_block", "bf16"]
    assert cells(rows["bmm"], "gpu", "bs", "M", "layout") == [("MI300X", 5, 3, "nt")]
    assert list(rows["moe"]["gpu_time_ms"]) == [0.03]


BLAS = {"name": "rocblas", "M": 512, "N": 3, "K": 256, "dtype": "fp16", "A": "T", "B": "N"}
BLAS |= {"mean_microseconds": 20.0, "ok": True}
CK = {"B": 6, "M": 512, "N": 64, "K1": 64, "K2": 256, "dtype": "f16"}
CK |= {"mean_microseconds": 30.0, "ok": True}


def test_irees_column_major_gemms_swap_their_sides_and_operands():
    layouts = [{}, {"A": "N"}, {"A": "N", "B": "T"}, {"B": "T"}]
    rows, skipped = iree.read_gemms(table(BLAS, *layouts, {"ok": False}))
    assert cells(rows, "M", "N", "K", "layout") == [(3, 512, 256, x) for x in ("nt", "nn", "tn")]
    assert set(cells(rows, "gpu", "kernel", "gpu_time_ms")) == {("MI300X", "rocblas", 0.02)}
    assert labels(rows) == ("iree", "torch", "graph", "warm")
    assert skipped == {"a gemm of layout tt": 1, "a benchmark that failed": 1}


def test_no_launch_is_subtracted_from_the_mean_of_many_calls():
    rows = iree.read_gemms(table(BLAS, *({"N": n} for n in range(1, 251)))).frame
    assert without_host_time(rows).equals(rows)


def test_irees_attention():
    rows, skipped = iree.read_attention(table(CK, {}, {"K2": 64}, {"dtype": "f8E4M3FNUZ"}))
    shapes = cells(rows, "dtype", "bs", "n_heads", "seq", "kv_len", "head_dim", "causal")
    assert shapes == [("fp16", 1, 6, 512, 256, 64, 0)]
    assert labels(rows) == ("iree", "aiter", "graph", "warm") and skipped.total() == 2


@pytest.mark.parametrize(
    ("name", "tflops", "shape", "status"),
    [
        ("mi355x_gqa_causal_fwd.json", 131, (16, 64, 8, 128, 1, 0), "ok"),
        ("mi355x_gqa_causal_fwd.json", 123, (15, 64, 8, 128, 1, 0), "ok"),
        ("mi355x_d64_mha_non_causal_fwd.json", 33, (16, 16, 16, 64, 0, 0), "ok"),
        ("mi355x_mha_bkwd_causal.json", 82, (16, 16, 16, 128, 1, 1), "ok"),
        ("mi355x_gqa_bkwd_non_causal.json", 655, (16, 64, 8, 128, 0, 1), "quarantined"),
    ],
)
def test_hipkittens_shape_comes_from_the_files_name_and_rate(name, tflops, shape, status):
    result = {"N": 1000, "avg_time_ref": 2.0, "tflops_ref": tflops, "avg_time": 1.0}
    rows, _ = hipkittens.read({"1000": result}, name)
    assert cells(rows, "bs", "n_heads", "kv_heads", "head_dim", "causal", "backward") == [shape]
    assert cells(rows, "seq", "kv_len", "gpu_time_ms", "status") == [(1000, 1000, 2, status)]
    assert labels(rows) == ("hipkittens", "aiter", "events", "warm")


SDPA = {"model_name": "net", "backend": "cudnn", "data_type": "bfloat16", "attn_mask": "top_left"}
SDPA |= {"batch_size": 2, "q_seqlen": 512, "kv_seqlen": 512, "num_q_heads": 8, "num_kv_heads": 2}
SDPA |= {"head_dim_qk": 64, "head_dim_vo": 64, "sliding_window_size": np.nan, "success": True}
SDPA |= {"deterministic_bwd": False, "gpu_name": "NVIDIA GB200", "profile_pass": "fwd"}


def test_cudnns_attention_with_a_row_for_each_pass():
    kept = [{"sliding_window_size": 128}, {"profile_pass": "bwd", "attn_mask": "no_mask"}]
    others = [{"success": False, "time_ms": np.inf}, {"data_type": "fp8"}, {"head_dim_qk": 192}]
    others += [{"deterministic_bwd": True}, {"backend": "other"}, {"attn_mask": "other"}]
    rows, skipped = cudnn_frontend.read(table(SDPA | {"time_ms": 0.5}, *kept, *others))
    assert cells(rows, "window", "causal", "backward") == [(128, 1, 0), (0, 0, 1)]
    assert set(cells(rows, "gpu", "bs", "n_heads", "kv_heads")) == {("GB200", 2, 8, 2)}
    assert labels(rows) == ("cudnn-frontend", "cudnn", "profiler", "cold")
    assert list(skipped.values()) == [1] * 6


def test_cudnns_attention_with_both_passes_in_a_row():
    both = SDPA | {"gpu_name": "NVIDIA H200", "fwd_time_ms": 0.5, "bwd_time_ms": 1.5}
    rows, skipped = cudnn_frontend.read(table(both, {}, {"deterministic_bwd": True}))
    assert cells(rows, "gpu", "backward", "gpu_time_ms") == [
        ("H200-SXM", 0, 0.5),
        ("H200-SXM", 1, 1.5),
    ]
    assert skipped.total() == 2


SIZES = ["W", "H", "C", "N", "K ", "S (Filter width)", "R (Filter height)", "pad_w", "pad_h"]
SIZES += ["Horizontal stride", "Vertical stride"]
LINES = [
    ["Dense Matrix Multiplication", None, "M", "N", "K"],
    [None, "Net", 64, 64, 64],
    ["Convolution"],
    [None, None, *SIZES, "Forward (msec)", "wrt Inputs (msec)", "wrt Parameters (msec)"],
    [None, "Net", 40, 20, 3, 2, 16, 3, 3, 1, 1, 2, 2, 0.1, "N/A*", 0.3],
    [None, "Net", 40, 20, 8, 2, 12, 1, 1, 0, 0, 1, 1, 0.4, 0.5, 0.6],
    [None, "Net", 40, 20, 8, 2, 16, 5, 3, 0, 0, 1, 1, 0.7, 0.8, 0.9],
    [],
    ["Recurrent Layers", None, "Hidden Units", "N"],
    [None, "Net", 64, 4],
]
SHEET = pd.DataFrame([dict(enumerate(line)) for line in LINES])


def test_deepbench_pads_the_channels_in_fp16_alone(tmp_path):
    path = tmp_path / "DeepBench_NV_T4.xlsx"
    with pd.ExcelWriter(path) as workbook:
        for name in ("Results FP32", "Results - FP16 ip, Mixed math"):
            SHEET.to_excel(workbook, sheet_name=name, header=False, index=False)
    (fp32, skipped), (fp16, _) = deepbench.read_workbook(path)
    assert sorted(cells(fp32, "gpu_time_ms", "grad", "kernel_size", "stride", "padding")) == [
        (0.1, "none", 3, 2, 1),
        (0.3, "weight", 3, 2, 1),
        (0.4, "none", 1, 1, 0),
        (0.5, "input", 1, 1, 0),
        (0.6, "weight", 1, 1, 0),
    ]
    assert set(cells(fp32, "gpu", "bs", "height", "width")) == {("T4", 2, 20, 40)}
    channels = ("dtype", "c_in", "c_out", "channels_last")
    assert set(cells(fp32, *channels)) == {("fp32", 3, 16, 0), ("fp32", 8, 12, 0)}
    assert set(cells(fp16, *channels)) == {("fp16", 8, 16, 1)}
    assert labels(fp16) == ("deepbench", "torch", "graph", "warm")
    assert skipped == {"a convolution that conv2d cannot describe": 3, "no time was recorded": 1}


def test_deepbench_gives_a_recurrent_layers_forward_pass_and_its_states_gradient():
    times = [
        "Time Forward (msec) ",
        "Time Backward wrt Inputs (msec) ",
        "Time Backward wrt Weights",
    ]
    sheet = pd.DataFrame(
        [
            ["Recurrent Layers - LSTM", "Source", "Hidden Units", "N", "Timesteps", *times],
            [None, "Speech", 256, 4, 10, None, None, None],
            ["Recurrent Layers - GRU", "Source", "Hidden units", "N", "Timesteps", *times],
            [None, "Speech", 512, 8, 20, 0.7, 0.9, 0.2],
            [None] * 8,
        ]
    )
    [(rows, _)] = deepbench.read_recurrent(sheet, "V100-SXM2", "fp16")
    assert sorted(cells(rows, "gpu_time_ms", "backward", "cell", "hidden", "bs", "seq")) == [
        (0.7, 0, "gru", 512, 8, 20),
        (0.9, 1, "gru", 512, 8, 20),
    ]


@pytest.mark.parametrize(
    "read",
    [
        aiter.read_bf16,
        aiter.read_batched,
        aiter.read_moe,
        iree.read_gemms,
        iree.read_attention,
        cudnn_frontend.read,
        lambda cells: hipkittens.read(cells.to_dict("index"), "mi355x_mha_causal_fwd.json"),
        lambda _: deepbench.read(SHEET.iloc[:2], "T4", "fp32"),
    ],
)
def test_another_table_is_refused(read):
    with pytest.raises(DataError, match="This is not a whole"):
        read(table({"M": 1}))


@pytest.fixture
def real_files(shared, tmp_path, monkeypatch):
    with tarfile.open(shared / "sources" / "mirror-vendors.tar.xz") as mirror:
        for member in filter(tarfile.TarInfo.isfile, mirror):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(mirror.extractfile(member).read())
    pinned = [file for file in downloads.manifest() if (tmp_path / file.location).exists()]
    monkeypatch.setattr(downloads, "manifest", lambda: pinned)
    monkeypatch.setenv("LATPRED_MIRROR", str(tmp_path))
    return downloads.fetch(download=False).files


@pytest.mark.usefixtures("real_files")
def test_the_real_files():
    public = corpus.load_public()
    counts = Counter(key for rows in public.rows.values() for key in cells(rows, "origin", "op"))
    assert counts == {
        ("aiter", "gemm"): 2090,
        ("aiter", "bmm"): 26,
        ("aiter", "moe"): 1014,
        ("iree", "gemm"): 1065,
        ("iree", "attention"): 110,
        ("hipkittens", "attention"): 50,
        ("cudnn-frontend", "attention"): 85,
        ("deepbench", "conv2d"): 1008,
        ("deepbench", "recurrent"): 212,
    }
    assert sorted(public.set_aside.values()) == [5, 10, 27] and not public.notes


def test_the_shapes_in_hipkittens_names_give_the_rates_in_its_files(real_files):
    files = [file for file in real_files if file.name.startswith("mi355x")]
    assert len(files) == 12
    for file in files:
        results = json.loads(file.local.read_bytes())
        r = hipkittens.read(results, file.name).frame
        assert list(r["bs"]) in ([16] * 5, [16] * 4 + [15])
        flops = 4 * r["bs"] * r["n_heads"] * r["seq"] ** 2 * r["head_dim"] / (1 + r["causal"])
        tflops = flops * (1 + 1.5 * r["backward"]) / r["gpu_time_ms"] / 1e9
        assert list(tflops) == pytest.approx([each["tflops_ref"] for each in results.values()])
