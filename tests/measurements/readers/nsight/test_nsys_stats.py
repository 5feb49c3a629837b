"""The tables of `nsys stats`. Every time here is made up."""

import json
from pathlib import Path

import pytest

import latpred
from import_samples import REDUCE, TILE_64, as_csv, save
from latpred import LatpredError
from tool_samples import cells

STATS = Path(__file__).parents[1] / "faults/nsys-stats.csv"
LARGE, SMALL = "gemm M=1 N=8192 K=8192", "gemm M=1 N=2048 K=2048"
SCALE = "scale_rows(float *, int)"
TIMES = ["Avg (ns)", "Med (ns)", "Min (ns)", "Max (ns)", "StdDev (ns)"]
KERNELS = [
    ["Time (%)", "Total Time (ns)", "Instances", *TIMES, "Name"],
    [80.0, 16000000, 20, 800000.0, 799000.0, 790000, 815000, 6000.0, TILE_64],
    [20.0, 4000000, 20, 200000.0, 200000.0, 198000, 203000, 1200.0, SCALE],
]
API = [
    ["Time (%)", "Total Time (ns)", "Num Calls", *TIMES, "Name"],
    [100.0, 90000000, 3, 30000000.0, 5.0, 1, 89999994, 7.0, "cudaMalloc"],
]
COPIES = [
    ["Time (%)", "Total Time (ns)", "Count", *TIMES, "Operation"],
    [100.0, 5000, 1, 5000.0, 5000.0, 5000, 5000, 0.0, "[CUDA memcpy Host-to-Device]"],
]


def padded(rows):
    texts = [[c if isinstance(c, str) else f"{c:,}" for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    aligned = [
        [t.ljust(w) if isinstance(c, str) else t.rjust(w) for c, t, w in zip(*z, strict=True)]
        for z in ((row, text, widths) for row, text in zip(rows, texts, strict=True))
    ]
    return aligned[0], ["-" * width for width in widths], aligned[1:]


def column(rows):
    header, rule, body = padded(rows)
    return "".join(" " + "  ".join(line) + "\n" for line in (header, rule, *body))


def table(rows):
    header, dashes, body = padded(rows)
    rule = "+-" + "-+-".join(dashes) + "-+\n"
    top, *lines = ("| " + " | ".join(line) + " |\n" for line in (header, *body))
    return rule + top + rule + "".join(lines) + rule


def as_json(rows):
    return json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]) + "\n"


FORMATS = [as_csv, lambda rows: as_csv(rows, delimiter="\t"), column, table, as_json]


def output(write, *reports):
    heading = "Processing [report.sqlite] with [/opt/nsight/reports/some_report.py]...\n"
    return "\n".join(f"{heading}\n{write(rows)}" for rows in reports)


@pytest.fixture
def read(tmp_path):
    return lambda text, **options: latpred.read(save(tmp_path, text), **options)


def totals(reading):
    return len(reading.launches), pytest.approx(reading.launches["gpu_time_ms"].sum())


def test_a_summary_lists_its_launches(cli):
    assert totals(latpred.read(STATS)) == (40, 20)
    report = json.loads(cli("import", STATS, "--json")[1])
    assert (report["format"], report["skipped"]) == ("nsys_stats", 40)
    assert [launch["calls"] for launch in report["launches"]] == [20, 20]


@pytest.mark.parametrize("write", FORMATS)
def test_each_format_among_other_reports(read, write):
    reading = read(output(write, API, KERNELS, COPIES))
    assert totals(reading) == (40, 20)
    assert list(reading.kernels["kernel"]) == [TILE_64, SCALE]
    with pytest.raises(LatpredError, match="--report cuda_gpu_kern_sum"):
        read(output(write, API))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (
            "Time (%),Total Time (μs),Instances,Avg (μs),Min (μs),Max (μs),Name",
            "1600.5,2,800,790,810",
        ),
        (
            "Time (%),Total Time (ms),Instances,Avg (ms),Min (ms),Max (ms),Name",
            "1.6005,2,.8,.79,.81",
        ),
        ("Time(%),Total Time (ns),Instances,Average,Minimum,Maximum,Name", "1600500,2,8e5,8e5,8e5"),
        ("Time(%),Total Time,Instances,Average,Minimum,Maximum,Name", "1600500,2,8e5,8e5,8e5"),
    ],
)
def test_other_units_and_older_releases(read, header, row):
    reading = read(f"{header}\n100,{row},{TILE_64}\n", gpu="A100", shape=LARGE)
    assert cells(reading, "gpu_time_ms", "calls") == [[pytest.approx(0.80025), 2]]


def test_a_shape_makes_a_row_only_of_an_average_that_is_sound(read):
    options = {"gpu": "A100", "shape": "gemm M=4096 N=4096 K=4096", "kernel": "gemm"}
    assert cells(latpred.read(STATS, **options), "gpu_time_ms", "dtype") == [[0.8, "fp16"]]
    mixed = read(STATS.read_text().replace("790000", "79000"), **options)
    assert (len(mixed.rows), len(mixed.runs)) == (0, 1)
    small = as_csv([KERNELS[0], [100, 18000, 2, 9000, 9000, 8900, 9100, 1, TILE_64]])
    assert "--cache" in next(iter(read(small, gpu="A100", shape=SMALL).skipped))
    assert cells(read(small, gpu="A100", shape=SMALL, cache="warm"), "cache") == [["warm"]]


@pytest.mark.parametrize("write", FORMATS)
def test_a_trace_with_its_ranges_and_its_gpu(read, write):
    header = ["Start (ns)", "Duration (ns)", "CorrId", "GrdX", "GrdY", "GrdZ", "BlkX", "BlkY"]
    header += ["BlkZ", "Reg/Trd", "Bytes (MB)", "Device", "Name"]
    gpu = "NVIDIA A100-SXM4-40GB (0)"
    call = [5000, 9000, 2, 32, 1, 1, 128, 1, 1, 96, "", gpu, f"{SMALL}/{TILE_64}"]
    flush = [1000, 170000, 1, *[""] * 7, 268.435, gpu, "[CUDA memset]"]
    reading = read(output(write, KERNELS, [header, flush, call, flush, call]))
    expected = ["A100-SXM4-40GB", 0.009, "cold", TILE_64, (32, 1, 1)]
    assert cells(reading, "gpu", "gpu_time_ms", "cache", "kernel", "grid") == [expected] * 2
    assert reading.skipped == {"a copy or a memset": 2}


def test_a_summary_with_ranges_in_its_names_is_in_order_of_time(read):
    def kernel(name, ns):
        return [1, 10 * ns, 10, ns, ns, ns, ns, 0, name]

    rows = [(f"{LARGE}/{TILE_64}", 100_000), (SCALE, 50_000), (f"{LARGE}/{REDUCE}", 5_000)]
    rows = [KERNELS[0], *(kernel(*row) for row in rows)]
    for text in (as_csv(rows), as_csv([row[::-1] for row in rows])):
        assert cells(read(text, gpu="A100"), "gpu_time_ms") == [[pytest.approx(0.105)]]


def test_a_summary_by_grid(read):
    header = [*KERNELS[0][:-1], "GridXYZ", "BlockXYZ", "Name"]
    rows = [[*KERNELS[1][:-1], f"{x:4}    1    1", " 128    1    1", TILE_64] for x in (128, 64)]
    text = column([header, *rows])
    with pytest.raises(LatpredError, match="2 different kernels or grids"):
        read(text, gpu="A100", shape=LARGE)
    assert cells(read(text, gpu="A100", shape=LARGE, ids=5), "grid", "calls") == [[(128, 1, 1), 20]]


def test_a_summary_by_range_counts_the_launches_of_each_call(read):
    header = ["NVTX Range", "PID", "TID", "NVTX Inst", "Kern Inst", "Total Time (ns)"]
    header += ["Min (ns)", "Max (ns)", "Kernel Name"]
    optimizer = ":optimizer numel=5000000 tensors=144 fp32"
    rows = [
        [f":{LARGE}", 1, 1, 10, 10, 1_000_000, 99_000, 101_000, TILE_64],
        [f":{LARGE}", 1, 1, 10, 10, 50_000, 5_000, 5_000, REDUCE],
        [optimizer, 1, 1, 10, 40, 1_200_000, 29_000, 31_000, "at::multi_tensor_apply_kernel"],
    ]
    reading = read(output(as_csv, KERNELS, [header, *rows]), gpu="A100", cache="cold")
    expected = [["gemm", pytest.approx(0.105), 10], ["optimizer", pytest.approx(0.12), 10]]
    assert cells(reading, "op", "gpu_time_ms", "calls") == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (as_csv(KERNELS)[:-45], "line 3.*cut off"),
        (as_csv(KERNELS).replace(",20,", ",0,"), "line 2.*whole number"),
        (as_csv(KERNELS).replace("scale", "\u0438\u043c\u044f").encode("cp1251"), "line 3.*UTF-8"),
        (as_csv(KERNELS).replace("(ns)", "(ticks)"), "not in ns"),
    ],
)
def test_a_damaged_table(read, text, words):
    with pytest.raises(LatpredError, match=words):
        read(text)


def test_a_table_copied_from_the_window_and_a_log_below_it(tmp_path):
    header = "Time\tTotal Time\tInstances\tAvg\tMed\tMin\tMax\tStdDev\tName\n"
    rows = [
        f"80.0%\t16.000 ms\t20\t800.000 μs\t799 μs\t790.000 μs\t1.015 ms\t6.000 μs\t{TILE_64}\n",
        f"20.0%\t4.000 ms\t20\t200.000 μs\t200.000 μs\t198.000 μs\t203.000 μs\t120 ns\t{SCALE}\n",
    ]
    log = "step 1 loss 0.5 lr 0.1 norm 2 tokens 4096 time 12 ms\n"
    launches = latpred.read(save(tmp_path, header + "".join(rows) + log)).launches
    assert (len(launches), launches["gpu_time_ms"].sum()) == (40, pytest.approx(20))
