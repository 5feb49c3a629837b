import json

import pytest

import latpred
from import_samples import REDUCE, TILE_64, TILE_256, ncu_long, ncu_wide, nvtx, save
from latpred import LatpredError
from latpred.measurements.readers import shape_labels

SQUARE = "gemm M=1 N=8192 K=8192"
RANDOM = "void at::native::distribution_elementwise_grid_stride_kernel<float, 4>()"


@pytest.fixture
def read(tmp_path):
    return lambda text, **options: latpred.read(save(tmp_path, text), **{"gpu": "A100"} | options)


@pytest.mark.parametrize(
    ("duration", "unit", "time_ms"),
    [
        ("24,30,464", "ns", 2.430464),
        ("2.430.464", "nsecond", 2.430464),
        ("2 430 464", "ns", 2.430464),
        ("4,320", "ns", 0.00432),
        ("2,430.46", "usecond", 2.43046),
        ("2.430,46", "µs", 2.43046),
        ("2,43", "msecond", 2.43),
        ("1.5", "second", 1500),
    ],
)
def test_any_unit_and_grouping(read, duration, unit, time_ms):
    for text in (ncu_long(duration, unit), ncu_wide(("k", 1, duration, ""), unit=unit)):
        assert read(text).launches["gpu_time_ms"].tolist() == [pytest.approx(time_ms)]


def test_other_metrics_settle_a_number_that_reads_two_ways(read):
    with pytest.raises(LatpredError, match=r"line 3.*ambiguous"):
        read(ncu_long("5,856", "us"))
    settled = read(ncu_long("5,856", "us", ("SM Frequency", "Ghz", "1,41")))
    assert settled.launches["gpu_time_ms"].tolist() == [pytest.approx(0.005856)]


def test_a_duration_needs_its_unit(read):
    with pytest.raises(LatpredError, match="no unit"):
        read(ncu_wide(("k", 1, "5", ""), unit=""))
    with pytest.raises(LatpredError, match="no duration"):
        read(ncu_long("n/a", "us"))


def test_ranges_give_shapes_and_each_repeat_is_one_call(read):
    inside = nvtx("forward", "attention", SQUARE)
    call = [(TILE_64, 256, "100", inside), (REDUCE, 16, "5", inside)]
    text = ncu_wide((RANDOM, 9, "3", inside), *call, *call, (TILE_64, 64, "30", nvtx("attention")))
    reading = read(text)
    assert reading.usable["gpu_time_ms"].tolist() == pytest.approx([0.105, 0.105])
    assert (
        reading.usable[["N", "dtype", "timer"]].to_numpy().tolist() == [[8192, "bf16", "ncu"]] * 2
    )
    assert reading.launches["skipped"].notna().tolist() == [True, False, False, False, False, True]


def test_a_range_in_the_kernels_name(read):
    assert read(ncu_wide((f"{SQUARE}/{TILE_64}", 128, "105", ""))).usable["K"].tolist() == [8192]


@pytest.mark.parametrize(
    ("kernels", "label", "reason"),
    [
        ([TILE_64], "gemm M=1 N=8192", "gemm needs K"),
        ([TILE_64], f"{SQUARE} bais=true", "no field 'bais'"),
        ([TILE_64, TILE_256], SQUARE, "several different"),
        (["my_kernel"], SQUARE, "dtype is unknown"),
    ],
)
def test_a_doubtful_range_makes_no_row(read, kernels, label, reason):
    reading = read(ncu_wide(*((kernel, 128, "105", nvtx(label)) for kernel in kernels)))
    assert reading.rows.empty
    assert reason in next(iter(reading.skipped))


@pytest.mark.parametrize("label", ["softmax rows=8 hidden=8", f"{SQUARE} dtype=fp32"])
def test_a_label_that_the_kernels_name_contradicts_is_quarantined(read, label):
    (reason,) = read(ncu_wide((TILE_64, 128, "905", nvtx(label)))).quarantined["reason"]
    assert reason.startswith("Wrong kernel")


@pytest.mark.parametrize(
    "text",
    [
        "gemm M=1 N=2 K=3 dtype=fp16",
        "GEMM: m=1, n=2, k=3, float16",
        "gemm_M1_N2_K3_fp16",
        "latpred gemm(M=1, N=2, K=3, dtype=half)",
    ],
)
def test_the_spellings_of_a_range(text):
    expected = shape_labels.Label("gemm", (("M", 1), ("N", 2), ("K", 3)), "fp16")
    assert shape_labels.of_ranges(nvtx(text)) == expected


def test_a_flag_never_labels_launches_that_differ(read):
    text = ncu_wide((RANDOM, 9, "3", ""), (TILE_64, 128, "105", ""), (TILE_256, 64, "30", ""))
    with pytest.raises(LatpredError, match=r"2 different kernels.*--id"):
        read(text, shape=SQUARE)
    for pick in ({"ids": "0-1"}, {"kernel": "_64x64_"}):
        assert read(text, shape=SQUARE, **pick).usable["id"].tolist() == ["1"]
    with pytest.raises(LatpredError, match="no launch"):
        read(text, shape=SQUARE, ids="7")


def test_rows_need_the_gpu_that_they_ran_on(read):
    text = ncu_long("105.25", "us")
    assert read(text, gpu=None).rows.empty
    with pytest.raises(LatpredError, match="names no GPU"):
        read(text, gpu=None, shape=SQUARE)
    with pytest.raises(LatpredError, match=r"capability 8\.0, but H100-SXM has 9\.0"):
        read(text, gpu="H100", shape=SQUARE)


def test_the_details_pages_throughput_audits_a_shape(read):
    text = ncu_long("105.25", "us", ("Memory Throughput", "Tbyte/s", "1.28"))
    assert len(read(text, shape=SQUARE).usable) == 1
    assert "moved 135 MB" in read(text, shape="gemm M=1 N=8192 K=512").quarantined["reason"][0]


def test_the_command_lists_launches_and_takes_flags(tmp_path, cli):
    path = save(tmp_path, ncu_long("105.25", "us"))
    assert "105.250" in cli("import", path)[1]
    flags = ["--gpu", "A100", "--op", "gemm", "--shape", "M=1,N=8192", "--shape", "K=8192"]
    report = json.loads(cli("import", path, *flags, "--json")[1])
    assert (report["format"], report["imported"], report["launches"]) == ("ncu_long", 1, [])


@pytest.mark.parametrize(
    ("name", "time_us", "blocks"),
    [
        ("copy_blocked_ns", 21058.944, 1024),
        ("cutlass_bf16_gemm_us", 111.81, 332),
        ("prof_preamble_nsecond_EXCERPT", 4.32, 938),
    ],
)
def test_real_long_files(shared, name, time_us, blocks):
    (launch,) = latpred.read(shared / f"files/ncu_long/{name}.csv").launches.itertuples()
    assert (launch.gpu_time_ms * 1e3, launch.grid) == (pytest.approx(time_us), (blocks, 1, 1))


def test_real_wide_files(shared):
    with pytest.raises(LatpredError, match="no duration"):
        latpred.read(shared / "files/ncu_wide/rammer_2023_prof_preamble.csv")
    path = shared / "files/ncu_wide/a100_bf16_gemm_ms.csv"
    assert len(latpred.read(path).launches) == 372
    for ids, sizes, time_us in [
        ("326", "M=4096 N=4096 K=4096", 652.928),
        ("254", "M=512 N=4096 K=4096", 112.256),
        ("8", "M=1 N=14336 K=4096", 99.424),
        ("368", "M=8192 N=8192 K=8192", 4766.784),
    ]:
        rows = latpred.read(path, gpu="A100", shape=f"gemm {sizes}", ids=ids).usable
        assert rows["gpu_time_ms"].tolist() == [pytest.approx(time_us / 1e3)]


def test_one_shape_is_refused_for_two_problems_on_one_grid(shared):
    path = shared / "files/ncu_wide/a100_bf16_gemm_ms.csv"
    options = {"gpu": "A100", "shape": "gemm M=512 N=4096 K=4096"}
    assert len(latpred.read(path, ids=[254, 255], **options).usable) == 2
    with pytest.raises(LatpredError, match="launch 266 takes far more time"):
        latpred.read(path, ids=[254, 266], **options)


def test_an_id_that_the_file_lacks_is_refused(read):
    with pytest.raises(LatpredError, match="the ID 99"):
        read(ncu_long("105,250", "ns"), shape=SQUARE, ids="0,99")
