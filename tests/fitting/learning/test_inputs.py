"""The tables, files and formulas that `learn` takes."""

import json
import math

import numpy as np
import pytest

import latpred
from latpred.errors import DataError, LatpredError, QueryError
from latpred.fitting.learning import work
from latpred.ops.base import Field
from latpred.predicting.learned import storage
from own_kernel import CONFIGS, matmul_ms, matmul_sweep, scan_sweep, shapes

SCAN = {"name": "scan", "sizes": ["rows", "width"], "config": ["mode"]}
SHAPES = shapes(12, seed=0)


def measured_ms(name, **query):
    p = latpred.predict(name, gpu="H100", **query)
    assert p.source == "measured"
    return p.gpu_time_ms


def write_caches(folder, kernel="matmul_kernel", order="MNK", extra=(), tensors=("float16",) * 3):
    """As Triton's `Autotuner.check_disk_cache` writes them."""
    triton = pytest.importorskip("triton")
    configs = [
        triton.Config({k: v for k, v in c.items() if k[0] == "B"}, c["num_warps"], c["num_stages"])
        for c in CONFIGS
    ]
    for at, shape in enumerate(SHAPES):
        times_ms = [matmul_ms(**shape, **c) for c in CONFIGS[:-1]] + [math.inf]
        timings = [
            (c.__dict__, [t, 0.9 * t, 1.1 * t]) for c, t in zip(configs, times_ms, strict=True)
        ]
        key = [*(shape[name] for name in order), *extra, *(f"torch.{name}" for name in tensors)]
        path = folder / f"HASH{kernel}{at}" / f"{kernel}.autotune.json"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps({"key": key, "configs_timings": timings}))


def test_an_autotuners_caches(tmp_path):
    write_caches(tmp_path, order="NKM", extra=["relu"])
    with pytest.raises(DataError, match=r"its key is .* key="):
        latpred.learn(tmp_path, name="my_mm", like="gemm", gpu="H100")
    key = ["N", "K", "M", "ACTIVATION"]
    with pytest.raises(DataError, match="names no GPU"):
        latpred.learn(tmp_path, name="my_mm", like="gemm", key=key)
    error = latpred.learn(tmp_path, name="my_mm", like="gemm", gpu="H100", key=key)
    assert (error.rows, error.shapes) == (36, 12)
    query = SHAPES[3] | CONFIGS[1]
    assert measured_ms("my_mm", **query, dtype="fp16") == matmul_ms(**query)
    assert latpred.rank("my_mm", gpu="H100", **SHAPES[0])["fits"].tolist() == [1, 1, 1, 0]


def test_a_matmuls_fp32_tensors_are_tf32_unless_said_otherwise(tmp_path):
    write_caches(tmp_path, tensors=["float32"] * 3)
    for stated, dtype in ((None, "tf32"), ("fp32", "fp32")):
        arguments = {"name": dtype, "like": "gemm", "gpu": "H100", "dtype": stated}
        latpred.learn(str(tmp_path / "*" / "*.json"), **arguments)
        p = latpred.predict(dtype, gpu="H100", **SHAPES[0], **CONFIGS[0])
        assert (p.dtype, p.source) == (dtype, "measured")


def test_caches_that_differ_in_a_later_tensor_are_not_merged(tmp_path):
    write_caches(tmp_path / "plain")
    write_caches(tmp_path / "quantised", tensors=["float16", "int8", "float16"])
    with pytest.raises(DataError, match=r"its tensors are .*int8"):
        latpred.learn(tmp_path, name="my_mm", like="gemm", gpu="H100")


def test_a_size_that_the_table_leaves_out_may_be_fixed():
    table = matmul_sweep(12).drop(columns="K").assign(status="Success")
    with pytest.raises(DataError, match="fixed="):
        latpred.learn(table, name="my_mm", like="gemm")
    latpred.learn(table, name="my_mm", like="gemm", fixed={"K": 512})
    assert measured_ms("my_mm", **SHAPES[0] | {"K": 512}, **CONFIGS[0]) == table["gpu_time_ms"][0]


def test_the_time_is_the_kernels_and_its_column_is_named():
    table = scan_sweep().rename(columns={"gpu_time_ms": "time"}).assign(compile_time_s=1.6)
    assert "The times are from time." in latpred.learn(table, **SCAN, unit="ms").notes
    assert measured_ms("scan", rows=64, width=128, mode="fast") == table["time"][0]


def test_a_blank_in_a_tile_is_tritons_default_and_any_other_stays_blank():
    table = matmul_sweep(12).assign(SPLIT_K=[None, 2] * 24, maxnreg=[None, 128] * 24)
    latpred.learn(table, name="my_mm", like="gemm")
    first = latpred.rank("my_mm", gpu="H100", **SHAPES[0]).set_index("BLOCK_M").loc[16]
    assert (first["SPLIT_K"], first["maxnreg"], first["source"]) == (1, None, "measured")


def test_a_folder_with_several_kernels_caches(tmp_path):
    write_caches(tmp_path)
    write_caches(tmp_path, "other_kernel")
    with pytest.raises(DataError, match="several kernels: matmul_kernel, other_kernel"):
        latpred.learn(tmp_path, name="my_mm", like="gemm", gpu="H100")
    assert latpred.learn(tmp_path, name="other_kernel", like="gemm", gpu="H100").rows == 36
    cut = next(tmp_path.glob("*/matmul_kernel.autotune.json"))
    cut.write_text(cut.read_text()[:200])
    with pytest.raises(DataError, match="cut off"):
        latpred.learn(tmp_path.glob("*/matmul_kernel.*"), name="my_mm", like="gemm", gpu="H100")


@pytest.mark.parametrize("form", ["saved", "printed", "frame", "old"])
def test_a_perf_report_that_triton_wrote(tmp_path, capsys, form):
    testing = pytest.importorskip("triton.testing")
    pytest.importorskip("matplotlib").use("agg")
    tiles = {"cublas": CONFIGS[3], "triton": CONFIGS[1]}
    plot = testing.Benchmark(
        x_names=["M", "N", "K"],
        x_vals=[tuple(shape.values()) for shape in SHAPES],
        line_arg="provider",
        line_vals=list(tiles),
        line_names=["cuBLAS", "Triton"],
        ylabel="TFLOPS",
        plot_name="matmul-performance",
        args={},
    )

    def tflops(M, N, K, provider):
        return 2 * M * N * K / matmul_ms(M, N, K, **tiles[provider]) / 1e9

    report = testing.perf_report(plot)(tflops)
    frame = report.run(print_data=True, save_path=str(tmp_path), return_df=True)
    (tmp_path / "log.txt").write_text("Running the benchmark\n" + capsys.readouterr().out)
    frame.set_axis(["M", "N", "K", "cuBLAS", "Triton"], axis=1).to_csv(tmp_path / "old.csv")
    files = {"saved": "matmul-performance.csv", "printed": "log.txt", "old": "old.csv"}
    table = frame if form == "frame" else tmp_path / files[form]
    arguments = {"name": "my_mm", "like": "gemm", "gpu": "H100"}
    if form == "old":
        with pytest.raises(DataError, match="--unit"):
            latpred.learn(table, **arguments)
        arguments["unit"] = "TFLOPS"
    assert latpred.learn(table, **arguments).rows == 24
    expected_ms = matmul_ms(**SHAPES[2], **CONFIGS[1])
    assert measured_ms("my_mm", **SHAPES[2], provider="Triton") == pytest.approx(expected_ms, 1e-4)


def test_a_rate_needs_its_work():
    table = scan_sweep()
    table["GB/s"] = 4 * table["rows"] * table["width"] / table.pop("gpu_time_ms") / 1e6
    with pytest.raises(DataError, match="Pass bytes="):
        latpred.learn(table, **SCAN)
    latpred.learn(table, **SCAN, bytes="4 * rows * width")
    assert measured_ms("scan", rows=64, width=128, mode="fast") == pytest.approx(0.003016384)


def as_saved(table, path, form):
    if form == "excel":
        text = table.rename(columns=str.title).to_csv(sep=";", decimal=",", index=False)
        path.write_text("My sweep\n\n" + text, encoding="utf-16", newline="\r\n")
    elif form == "microseconds":
        table.assign(time_us=table.pop("gpu_time_ms") * 1e3, max_us=9.0).to_csv(path)
    elif form == "jsonl":
        table.to_json(path, orient="records", lines=True, double_precision=15)
    else:
        table.to_parquet(path)


@pytest.mark.parametrize("form", ["excel", "microseconds", "jsonl", "parquet"])
def test_a_table_as_people_save_it(tmp_path, form):
    as_saved(scan_sweep(), tmp_path / "sweep.dat", form)
    latpred.learn(tmp_path / "sweep.dat", **SCAN)
    rows, table = storage.require("scan").rows, scan_sweep()
    assert rows.time_ms == pytest.approx(table["gpu_time_ms"].to_numpy())
    assert (rows.shapes[:, :2] == table[["rows", "width"]].to_numpy()).all()


def test_configurations_may_be_flags_fractions_and_words_with_gaps():
    table = scan_sweep().assign(fused=[True, False] * 20, sparsity=[0.0, 0.5, 0.25, 0.9] * 10)
    table["maxnreg"] = [None, 128, None, None] * 10
    table["vector"] = ["auto", 4, -1, None] * 10
    latpred.learn(table, **SCAN | {"config": ["mode", "fused", "sparsity", "maxnreg", "vector"]})
    answers = latpred.predict_many(table.assign(op="scan"))
    assert set(answers["source"]) == {"measured"}
    assert answers["gpu_time_ms"].equals(table["gpu_time_ms"])


def changed(**columns):
    return scan_sweep().assign(**columns)


@pytest.mark.parametrize(
    ("table", "arguments", "words"),
    [
        (changed(), {"sizes": None}, "Say what its sizes are"),
        (changed(), {"sizes": ["rows", "wdth"]}, "no column wdth"),
        (changed(), {"config": ["mod"]}, "Did you mean mode"),
        (changed(), {"config": []}, "differ in mode and in time"),
        (changed(), {"sizes": ["rows", "mode"], "config": []}, "belongs in config"),
        (changed(), {"config": ["rows"]}, "it is a size"),
        (changed(), {"config": ["gpu"]}, "latpred uses that name"),
        (changed(), {"unit": "us"}, "is in ms"),
        (changed(), {"measure": 3}, "must be a function"),
        (changed(), {"like": "gemm"}, "no column M"),
        (changed(width=[128, "4k"] * 20), {}, "row 1: width is '4k'"),
        (changed(gpu_time_ms=[1.0, "1.2.3"] * 20), {}, "row 1: its time is '1.2.3'"),
        (changed(gpu_time_ms=[1.0, "about 1.2"] * 20), {}, "row 1: its time is 'about 1.2'"),
        (changed(gpu_time_ms=math.nan), {}, "None of the table's 40 rows"),
        (changed(gpu_time_ms=math.inf), {}, "Every row counts as failed"),
        (changed(status="fine"), {}, "a status of ok, and not fine"),
        (changed(mode=["nt", "NT"] * 20), {}, "differ only in case"),
        (changed(dtype="float64"), {}, "list it in config"),
        (changed(), {"flops": "-rows"}, "flops must be a number from 0 up"),
        (changed(), {"fixed": {"rows": 4}}, "cannot be fixed too"),
        (changed(compile_s=9.0).rename(columns={"gpu_time_ms": "time"}), {}, "give the unit"),
        (changed(time_s=9.0).rename(columns={"gpu_time_ms": "time"}), {}, "any of time, time_s"),
        (changed(gpu="H1000"), {}, "Unknown GPU"),
        (changed(gpu=["H100", "cpu"] * 20), {}, "both a cpu's rows and a GPU's"),
        (changed(source="model"), {}, "is a prediction"),
        (changed(cache=["warm", "cold"] * 20), {}, "cold or warm throughout"),
        (changed(op=["add", "mul"] * 20), {}, "several ops"),
        (changed().head(0), {}, "None of the table's 0 rows"),
        ([{"rows": 1}], {}, "must be a DataFrame"),
        ("missing.csv", {}, "cannot read it"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(table, arguments, words):
    with pytest.raises(LatpredError, match=words):
        latpred.learn(table, **SCAN | arguments)
    assert storage.names() == []


def test_what_is_left_out_is_said():
    table = changed(comment="first run", held_out=[True] * 4 + [False] * 36)
    assert latpred.learn(table, **SCAN).notes == [
        "4 rows marked held_out were left out.",
        "These columns were not used: comment.",
    ]


def test_a_word_that_only_one_row_has_is_pointed_out():
    table = changed(mode=["Fast.", "Exact", *["Fast", "Exact"] * 19])
    assert latpred.learn(table, **SCAN).notes == [
        "Only one row has mode='Fast.'. Check its spelling."
    ]


def test_times_in_the_wrong_unit_are_pointed_out():
    table = matmul_sweep(12).assign(gpu_time_ms=lambda t: t["gpu_time_ms"] / 1e3)
    assert "Check their unit" in latpred.learn(table, name="my_mm", like="gemm").notes[-1]


FIELDS = [
    Field("M"),
    Field("N"),
    Field("causal", "flag"),
    Field("mode", "choice", choices=("a", "b")),
]


def traced(formula, M, N, causal, mode):
    graph = work.trace(FIELDS, ["M", "N"], None, {"flops": formula})
    inputs = {"shape.M": M, "shape.N": N, "shape.causal": causal, "shape.mode": "ab".index(mode)}
    return graph.run(np, (inputs | {"element_bytes": 2.0}).__getitem__, None)["flops"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda M, N, **_: 2 * M * N**2,
        lambda M, N, causal, **_: M * N // 2 if causal else M * N,
        lambda M, N, **_: max(M, 3) * min(N, M, 100) + math.ceil(M / 64) + N % 7,
        lambda M, N, mode, **_: M * np.log2(N) * (3 if mode == "b" else np.float64(1.5)),
        lambda M, N, causal, **_: M * (1 + (N > M)) * (1 + causal) * np.sqrt(N),
        lambda M, N, mode, **_: M if mode in ("a", "c") and N >= 10 else N,
    ],
)
def test_a_stored_formula_gives_what_the_function_does(formula):
    rng = np.random.default_rng(0)
    for _ in range(20):
        M, N = rng.integers(1, 300, 2).tolist()
        values = {"M": M, "N": N, "causal": bool(rng.integers(2)), "mode": "ab"[rng.integers(2)]}
        assert traced(formula, **values) == pytest.approx(formula(**values))


@pytest.mark.parametrize(
    "formula",
    [
        "M * N * element_bytes",
        "np.sqrt(M^2) * math.ceil(N) * 2",
        lambda m, n: 2 * m * n,
        lambda height, width: 2 * height * width,
        lambda row: 2 * row.M * row["N"],
        lambda **sizes: 2 * math.prod(sizes.values()),
        30,
    ],
)
def test_the_ways_to_write_one(formula):
    assert traced(formula, 3, 5, False, "a") == 30


@pytest.mark.parametrize(
    "formula",
    [
        "M * K",
        "M.real",
        "__import__('os')",
        "9 ** 9 ** 9",
        "M *",
        lambda M: math.log(M),
        lambda M: None,
    ],
)
def test_a_formula_that_cannot_be_stored_says_what_can(formula):
    with pytest.raises(QueryError, match=r"Cannot store flops.*It may use"):
        traced(formula, 3, 5, False, "a")


def test_a_blank_word_is_false_in_a_formula():
    table = changed(act=[None, "relu"] * 20)
    arguments = SCAN | {"config": ["mode", "act"]}
    latpred.learn(table, **arguments, flops=lambda rows, act: rows * (2 if act else 1))
    query = {"gpu": "H100", "rows": 100, "width": 128, "mode": "fast"}
    assert [latpred.predict("scan", **query, act=act).flops for act in (None, "relu")] == [100, 200]
