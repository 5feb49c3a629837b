"""Triton's perf_report, written with the calls of pandas that it makes. Every time is made up."""

from pathlib import Path

import pandas as pd
import pytest

import latpred
from import_samples import save
from latpred import LatpredError
from tool_samples import cells

REPORT = Path(__file__).parents[1] / "faults/perf-report.csv"
A100 = {"gpu": "A100", "dtype": "fp16"}
SQUARES = {name: [4096.0, 8192.0] for name in "MNK"}


def saved(name, columns):
    return pd.DataFrame(columns).to_csv(float_format="%.6f", index=False)


def printed(name, columns):
    return f"Triton and Torch match\n{name}:\n{pd.DataFrame(columns).to_string()}\n"


@pytest.fixture(params=[saved, printed])
def read(request, tmp_path):
    return lambda name, columns, **options: latpred.read(
        save(tmp_path, request.param(name, columns), f"{name}.csv"), **options
    )


def test_a_unit_is_never_guessed():
    reading = latpred.read(REPORT, **A100)
    assert (reading.format, len(reading.rows), reading.runs) == ("perf_report", 0, [])
    assert list(reading.skipped.values()) == [4]
    assert "--unit" in next(iter(reading.skipped))
    with pytest.raises(LatpredError, match="must be one such as"):
        latpred.read(REPORT, unit="furlongs")


@pytest.mark.parametrize(
    ("unit", "time_ms"),
    [("TFLOPS", 12 / 61.5), ("ms", 61.5), ("us", 0.0615), ("GFLOP/s", 12e3 / 61.5)],
)
def test_each_line_is_a_backend_in_the_stated_unit(unit, time_ms):
    rows = latpred.read(REPORT, unit=unit, cache="cold", **A100).rows
    assert list(rows["backend"]) == ["torch", "torch", "mine", "mine"]
    assert rows.loc[0, ["op", "M", "gpu_time_ms"]].tolist() == [
        "gemm",
        1000,
        pytest.approx(time_ms),
    ]


def test_the_plots_name_and_label_say_all_but_the_gpu(read):
    lines = {"cuBLAS (TFLOPS)": [200.0, 250.0], "My kernel (v2) (TFLOPS)": [100.5, 125.5]}
    reading = read("matmul-performance-fp16", SQUARES | lines, gpu="A100")
    assert cells(reading, "dtype", "backend")[1:3] == [
        ["fp16", "torch"],
        ["fp16", "my kernel (v2)"],
    ]
    assert reading.usable["gpu_time_ms"][0] == pytest.approx(2 * 4096**3 / 200e9)


def test_bandwidth_with_a_size_that_no_axis_gives(read):
    columns = {"N": [4096.0], "Triton": [1000.5], "Torch (native)": [900.5]}
    assert read("softmax-performance", columns, unit="GB/s", **A100).rows.empty
    reading = read("softmax-performance", columns, unit="GB/s", shape="softmax rows=16384", **A100)
    assert cells(reading, "hidden", "backend") == [[4096, "triton"], [4096, "torch (native)"]]
    assert reading.usable["gpu_time_ms"][0] == pytest.approx(2 * 16384 * 4096 * 2 / 1000.5e6)


def test_the_name_gives_the_direction(read):
    columns = {"N": [4096.0], "Torch (ms)": [0.5]}
    reading = read("layer-norm-backward", columns, shape="layer_norm rows=16384", **A100)
    assert cells(reading, "backward", "gpu_time_ms") == [[1, 0.5]]


def test_spreads_are_no_lines_and_failures_no_times(read):
    lines = {"A (ms)": [1.5, float("nan")], "A-min (ms)": [1.25, 1], "A-max (ms)": [1.75, 1]}
    reading = read("matmul", SQUARES | lines, **A100)
    assert cells(reading, "backend", "gpu_time_ms") == [["a", 1.5]]
    assert reading.skipped == {"no value was recorded": 1}


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("matmul-gelu", SQUARES),
        ("matmul", SQUARES | {"experts": [8.0, 8.0]}),
        ("matmul", {name: [256.0, 512.0] for name in "MNK"}),  # in L2, perhaps
        ("rotary", {"tokens": [256.0, 512.0]}),
    ],
)
def test_times_of_an_unknown_problem_are_runs(read, name, axes):
    reading = read(name, axes | {"Torch (us)": [8.5, 9.5]}, **A100)
    assert reading.rows.empty
    assert [run.median_ms for run in reading.runs] == pytest.approx([0.0085, 0.0095])


def test_a_table_that_was_rearranged_in_a_spreadsheet(tmp_path):
    text = pd.read_csv(REPORT)[["mine", "K", "torch", "M", "N"]].to_csv(
        index=False, sep=";", decimal=","
    )
    reading = latpred.read(save(tmp_path, text, "results.csv"), unit="TFLOPS", **A100)
    assert cells(reading, "backend", "M", "K", "gpu_time_ms")[0] == [
        "mine",
        1000,
        3000,
        pytest.approx(12 / 58.25),
    ]


def test_one_output_with_two_tables(tmp_path):
    text = "".join(
        printed(f"matmul-{d}", SQUARES | {"X (ms)": [1.5, 9.5]}) for d in ("fp16", "bf16")
    )
    reading = latpred.read(save(tmp_path, text), gpu="A100")
    assert list(reading.usable["dtype"]) == ["fp16", "fp16", "bf16", "bf16"]


def test_a_table_that_pandas_shortened(tmp_path):
    frame = pd.DataFrame({"N": [256.0 * n for n in range(1, 10)], "A": 1.5, "B": 2.5, "C": 3.5})
    fewer = latpred.read(save(tmp_path, f"plot:\n{frame.to_string(max_rows=4)}"), unit="ms")
    assert (len(fewer.runs), "left out some rows" in fewer.notes[0]) == (12, True)
    for options in ({"max_cols": 2}, {"line_width": 20}):
        with pytest.raises(LatpredError, match="left out or wrapped its columns"):
            latpred.read(save(tmp_path, f"plot:\n{frame.to_string(**options)}"), unit="ms")


def test_a_library_line_of_whole_rates_is_no_axis(tmp_path):
    text = "M,N,K,cuBLAS,Triton\n4096.0,4096.0,4096.0,220.0,214.5\n"
    reading = latpred.read(save(tmp_path, text, "matmul.csv"), unit="TFLOPS", **A100)
    assert reading.usable["gpu_time_ms"].tolist() == pytest.approx([0.62472, 0.64074], rel=1e-4)


def test_read_takes_the_op_as_the_command_does(tmp_path):
    path = save(tmp_path, "M,N,K,cuBLAS\n4096.0,4096.0,4096.0,220.0\n", "results.csv")
    rows = latpred.read(path, op="gemm", unit="TFLOPS", **A100).usable
    assert rows["gpu_time_ms"].tolist() == pytest.approx([2 * 4096**3 / 220e9])


@pytest.mark.parametrize(("time_ms", "backend"), [(0.8, "torch"), (7.0, "unfused")])
def test_a_torch_line_that_is_slow_at_every_size_is_the_op_written_out(tmp_path, time_ms, backend):
    # An A100 moves the 1.07 GB of a fused norm in 0.7 ms.
    text = f"rows,hidden,PyTorch (ms),Triton (ms)\n65536.0,4096.0,{time_ms},0.75\n"
    rows = latpred.read(save(tmp_path, text, "rms_norm.csv"), **A100).usable
    assert rows["backend"].tolist() == [backend, "triton"]


def test_microseconds_under_a_header_of_ms_are_quarantined_in_every_line(tmp_path):
    text = "M,N,K,torch (ms),mine (ms)\n4096.0,4096.0,4096.0,600,650\n"
    assert len(latpred.read(save(tmp_path, text, "matmul.csv"), **A100).quarantined) == 2
