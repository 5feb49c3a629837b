"""Learning an op from made-up timings, and using it."""

import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.errors import DataError, MissError, ModelError, QueryError
from own_kernel import CONFIG, CONFIGS, matmul_ms, matmul_sweep, scan_ms, scan_sweep, shapes

SCAN = {"name": "scan", "sizes": ["rows", "width"], "config": ["mode"]}
NEW = {"rows": 3000, "width": 1000, "mode": "Exact"}


@pytest.fixture
def scan():
    return latpred.learn(scan_sweep(), **SCAN)


@pytest.mark.parametrize("how", [{"like": "gemm"}, {"sizes": ["M", "N", "K"]}])
def test_the_reported_error_and_interval_hold_on_new_shapes(how):
    rng, table = np.random.default_rng(0), matmul_sweep(150)
    table["gpu_time_ms"] *= np.exp(rng.normal(0, 0.03, len(table)))
    error = latpred.learn(table, name="my_mm", config=CONFIG, **how)
    assert (error.rows, error.shapes, error.split) == (600, 150, "shape")
    assert error < min(20, error.baseline_mape / 1.5) and error.first_pick > 90

    new = matmul_sweep(150, seed=1).assign(op="my_mm")
    new["gpu_time_ms"] *= np.exp(rng.normal(0, 0.03, len(new)))
    answers = latpred.predict_many(new)
    actual = 100 * (answers["gpu_time_ms"] / answers["measured_ms"] - 1).abs().mean()
    # Each fold learned from a fifth less than the op did, so the report errs on the high side.
    assert 0.5 * error < actual < 1.2 * error
    assert (
        0.82 < answers["measured_ms"].between(answers["low_ms"], answers["high_ms"]).mean() < 0.98
    )


@pytest.mark.parametrize("flags", [[{}], [{"bias": True}, {"layout": "nn"}, {"layout": "tn"}]])
def test_what_cannot_be_learned_from_other_shapes_shows_in_the_error(flags):
    """Each shape's own factor must not be learned from its other configurations or flags."""
    table = matmul_sweep()
    table["gpu_time_ms"] *= np.exp(np.random.default_rng(0).normal(0, 0.5, 60)).repeat(len(CONFIGS))
    error = latpred.learn(pd.concat(table.assign(**x) for x in flags), name="noisy", like="gemm")
    assert error > 35 and error.shapes == 60


@pytest.mark.parametrize("flops", [None, "bs * seq * seq * heads"])
def test_sizes_that_were_swept_only_together_are_out_of_range_apart(flops):
    def time_ms(bs, seq, heads):
        return 0.01 + bs * seq * seq * heads / 1e9

    sizes = [(16384 >> n, 1 << n, heads) for n in range(9, 15) for heads in (8, 16, 32)]
    table = pd.DataFrame(sizes, columns=["bs", "seq", "heads"])
    table = table.assign(gpu="H100", gpu_time_ms=time_ms(**table))
    error = latpred.learn(table, name="flash", sizes=["bs", "seq", "heads"], flops=flops)
    assert any(note.startswith("bs, seq vary only together") for note in error.notes)
    assert latpred.predict("flash", gpu="H100", bs=5, seq=3072, heads=12).in_range
    for bs, seq in ((32, 16384), (1, 512), (8, 4096)):
        p = latpred.predict("flash", gpu="H100", bs=bs, seq=seq, heads=16)
        assert not p.in_range and p.low_ms < time_ms(bs, seq, 16) < p.high_ms


def test_times_far_below_any_gpus_floor_are_learned_as_they_are():
    table = pd.DataFrame({"n": range(8, 1500, 40)}).assign(time_ns=lambda t: 50 + t["n"] / 2)
    assert latpred.learn(table, name="tiny", sizes=["n"], gpu="cpu") < 5
    assert latpred.predict("tiny", gpu="cpu", n=100).gpu_time_ms == pytest.approx(1e-4, rel=0.05)
    assert "Check their unit" in latpred.learn(table, name="odd", sizes=["n"], gpu="T4").notes[-1]


def test_a_configuration_that_fails_past_some_size_is_last_only_there():
    table = scan_sweep()
    table.loc[(table["mode"] == "Fast") & (table["width"] >= 2048), "gpu_time_ms"] = math.inf
    latpred.learn(table, **SCAN)
    narrow, wide = (latpred.rank("scan", gpu="H100", rows=5000, width=w) for w in (300, 6000))
    assert narrow["mode"].tolist() == ["Fast", "Exact"] and narrow["fits"].all()
    assert wide["mode"].tolist() == ["Exact", "Fast"] and wide["fits"].tolist() == [True, False]


def test_a_backend_that_was_not_named_is():
    table = scan_sweep().rename(columns={"mode": "backend"}).iloc[:-1]
    latpred.learn(table, name="scan", sizes=["rows", "width"])
    query = {"op": "scan", "gpu": "H100", "rows": 3000, "width": 1000}
    assert "this is fast" in latpred.predict(**query).notes[0]
    assert latpred.predict(**query, backend="exact").notes == []
    frame = pd.DataFrame([query] * 2).assign(backend=[None, "Exact"])
    assert latpred.predict_many(frame, notes=True)["notes"].map(len).tolist() == [1, 0]


def test_a_prediction(scan):
    p = latpred.predict("scan", gpu="H100", **NEW)
    assert p.gpu_time_ms == pytest.approx(scan_ms(**NEW), rel=0.1)
    assert (p.op, p.dtype, p.source, p.support, p.in_range) == (
        "scan",
        "fp16",
        "model",
        "seen",
        True,
    )
    assert math.isnan(p.flops) and p.bound is None and p.tile is None and p.notes == []
    assert "your table" in p.explain() and pickle.loads(pickle.dumps(p)).explain() == p.explain()
    assert pickle.loads(pickle.dumps(scan)).coverage == scan.coverage


def test_a_row_of_the_table_answers_its_own_query(scan):
    row = {"rows": 64, "width": 512, "mode": "fast"}
    p = latpred.predict("SCAN", gpu="H100", **row)
    assert (p.source, p.gpu_time_ms) == ("measured", scan_ms(64, 512))
    assert latpred.load(use_measurements=False).predict("scan", gpu="H100", **row).source == "model"


def test_another_process_knows_it_without_the_users_functions_or_heavy_imports():
    work = {
        "flops": lambda rows, width: rows * width,
        "bytes": lambda rows, width: 4 * rows * width,
    }
    latpred.learn(scan_sweep(), **SCAN, **work)
    code = (
        f"import json, sys, latpred; p = latpred.predict('scan', gpu='H100', **{NEW}); "
        "print(json.dumps([p.gpu_time_ms, p.bytes, [*{'pandas', 'lightgbm'} & {*sys.modules}]]))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    here = latpred.predict("scan", gpu="H100", **NEW)
    assert json.loads(done.stdout) == [pytest.approx(here.gpu_time_ms), 12e6, []]


def test_other_gpus_are_unseen_and_follow_the_stated_bound():
    latpred.learn(
        scan_sweep(), **SCAN, flops="rows * width", bytes="2 * element_bytes * rows * width"
    )
    large = {"rows": 16000, "width": 8000, "mode": "Fast"}
    seen, unseen = (latpred.predict("scan", gpu=gpu, **large) for gpu in ("H100", "L4"))
    assert (unseen.support, unseen.bound) == ("unseen", "memory") and "borrows" in unseen.notes[0]
    assert unseen.gpu_time_ms / seen.gpu_time_ms == pytest.approx(3350 / 300, rel=0.05)
    assert unseen.high_ms / unseen.low_ms > 2 * seen.high_ms / seen.low_ms
    with pytest.raises(MissError, match="has not seen"):
        latpred.predict("scan", gpu="L4", on_miss="raise", **large)


@pytest.mark.parametrize("slowdown", [2, 989 / 67], ids=["memory", "compute"])
def test_with_no_work_stated_the_interval_of_another_dtype_spans_both_bounds(scan, slowdown):
    large = {"rows": 16000, "width": 8000, "mode": "Fast"}
    p = latpred.predict("scan", gpu="H100", dtype="fp32", **large)
    assert p.support == "unseen" and p.low_ms < slowdown * scan_ms(**large) < p.high_ms


def test_each_gpu_of_a_table_gets_its_own_times_and_errors():
    slower = scan_sweep("A100").assign(gpu_time_ms=lambda t: 5 * t["gpu_time_ms"])
    error = latpred.learn(pd.concat([scan_sweep(), slower]), **SCAN)
    assert set(error.by_gpu) == {"H100-SXM", "A100-SXM4-40GB"}
    for gpu, factor in (("H100", 1), ("A100", 5)):
        p = latpred.predict("scan", gpu=gpu, **NEW)
        assert p.support == "seen" and p.gpu_time_ms == pytest.approx(
            factor * scan_ms(**NEW), rel=0.15
        )


def test_a_table_may_mix_learned_ops_with_others(scan, recwarn):
    gemm = {"op": "gemm", "M": 8, "N": 4096, "K": 4096}
    norm = {"op": "layer_norm", "rows": 64, "hidden": 512}
    queries = [{"op": "scan", **NEW}, gemm, {"op": "Scan", **NEW, "gpu": "L4"}, norm]
    queries = [{"gpu": "H100"} | query for query in queries]
    answers = latpred.predict_many(pd.DataFrame(queries, [7, 7, 1, 0]), notes=True)
    for query, row in zip(queries, answers.to_dict("records"), strict=True):
        alone = latpred.predict(**query)
        assert row["gpu_time_ms"] == pytest.approx(alone.gpu_time_ms)
        assert (row["support"], list(row["notes"])) == (alone.support, alone.notes)
    assert answers.index.tolist() == [7, 7, 1, 0] and not recwarn
    assert latpred.featurize(pd.DataFrame(queries))["bound"].isna().tolist() == [1, 0, 1, 0]
    with pytest.raises(QueryError, match=r"row 2: mode='quick' must be one of: exact, fast"):
        latpred.predict_many(pd.DataFrame(queries).assign(mode=["fast", None, "quick", None]))


def test_past_the_tables_range_it_says_so_and_widens(scan):
    inside = latpred.predict("scan", gpu="H100", **NEW)
    outside = latpred.predict("scan", gpu="H100", **NEW | {"rows": 500_000})
    assert not outside.in_range and "rows from 64 to 16,384" in outside.notes[0]
    assert outside.high_ms / outside.low_ms > 3 * inside.high_ms / inside.low_ms
    assert outside.low_ms < scan_ms(500_000, 1000, "Exact") < outside.high_ms


def test_a_constant_column_is_named_and_other_values_are_out_of_range():
    table = scan_sweep().assign(heads=8, num_ctas=1)
    error = latpred.learn(
        table, name="scan", sizes=["rows", "width", "heads"], config=["mode", "num_ctas"]
    )
    assert any(note.startswith("heads, num_ctas: constant") for note in error.notes)
    large = {"rows": 16000, "width": 8000, "mode": "Fast"}
    usual, more = (latpred.predict("scan", gpu="H100", **large, **x) for x in ({}, {"heads": 32}))
    assert usual.in_range and not more.in_range and "heads only 8" in more.notes[0]
    assert more.gpu_time_ms == pytest.approx(4 * usual.gpu_time_ms, rel=0.15)
    assert more.low_ms < usual.gpu_time_ms and more.high_ms > 15 * usual.gpu_time_ms


def test_a_flag_that_no_row_sets_is_out_of_range():
    latpred.learn(matmul_sweep(), name="my_mm", like="gemm")
    p = latpred.predict("my_mm", gpu="H100", M=512, N=512, K=512, layout="tn", **CONFIGS[1])
    assert not p.in_range and p.notes == ["No timed row has this layout."] and p.tile == (64, 64)


@pytest.mark.parametrize("mark", [math.inf, math.nan, -1, "OutOfResources", 1e10])
def test_failed_configurations_are_counted_and_ranked_last(mark):
    table = matmul_sweep(20).astype({"gpu_time_ms": object})
    table.loc[table["BLOCK_M"] == 128, "gpu_time_ms"] = mark
    error = latpred.learn(table, name="my_mm", like="gemm")
    assert error.rows == 60 and any(note.startswith("20 rows failed") for note in error.notes)
    shape = {"M": 4096, "N": 4096, "K": 4096}
    last = latpred.rank("my_mm", gpu="H100", **shape).iloc[-1]
    assert (last["BLOCK_M"], last["fits"], last["why_not"]) == (
        128,
        False,
        "it failed in your table",
    )
    p = latpred.predict("my_mm", gpu="H100", **shape, **CONFIGS[3])
    assert not p.in_range and "failed in your table" in p.notes[-1]


def test_rank_picks_by_the_learned_times_and_knows_what_cannot_launch():
    latpred.learn(matmul_sweep(), name="my_mm", like="gemm")
    too_large = CONFIGS[3] | {"BLOCK_K": 256, "num_stages": 5}
    for shape in shapes(10, seed=5):
        ranked = latpred.rank("my_mm", [*CONFIGS, too_large], gpu="H100", **shape)
        times_ms = [matmul_ms(**shape, **config) for config in CONFIGS]
        assert times_ms[ranked.index[0]] < 1.25 * min(times_ms)
        assert ranked.index[-1] == 4 and "shared memory" in ranked.iloc[-1]["why_not"]


def test_one_shape_is_split_by_configuration_and_says_so():
    sides = [(m, n) for m in (16, 32, 64, 128) for n in (16, 32, 64, 128)]
    table = pd.DataFrame(sides, columns=["BLOCK_M", "BLOCK_N"]).assign(M=4096, N=4096, K=512)
    error = latpred.learn(
        table.assign(gpu_time_ms=matmul_ms(**table)), name="one", like="gemm", gpu="H100"
    )
    assert error.split == "configuration" and "too few shapes" in error.notes[-1]
    assert not latpred.predict(
        "one", gpu="H100", M=64, N=4096, K=512, BLOCK_M=16, BLOCK_N=16
    ).in_range


@pytest.mark.parametrize("table", [scan_sweep().head(9), pd.concat([scan_sweep().head(4)] * 10)])
def test_too_few_rows(table):
    with pytest.raises(DataError, match=r"Too few rows.*at least 10"):
        latpred.learn(table, **SCAN)
    assert latpred.learned_ops() == {}


@pytest.mark.parametrize("name", ["gemm", "Layer-Norm", "../up", "", "a b", None])
def test_a_name_that_is_ours_or_no_name(name):
    with pytest.raises(QueryError, match=r"taken by latpred's own op|must start with a letter"):
        latpred.learn(scan_sweep(), **SCAN | {"name": name})


def test_an_op_is_replaced_only_where_nothing_is_lost(scan):
    before = latpred.predict("scan", gpu="H100", **NEW)
    slower = scan_sweep().assign(gpu_time_ms=lambda t: 2 * t["gpu_time_ms"])
    for name in ("scan", "S_can"):
        with pytest.raises(QueryError, match="replace=True"):
            latpred.learn(slower, **SCAN | {"name": name})
    assert latpred.predict("scan", gpu="H100", **NEW).gpu_time_ms == before.gpu_time_ms

    more = scan_sweep().head(1).assign(mode="Approximate")
    assert latpred.learn(pd.concat([more, scan_sweep()]), **SCAN).rows == 41
    latpred.learn(slower, **SCAN, replace=True)
    after = latpred.predict("scan", gpu="H100", **NEW)
    assert after.gpu_time_ms == pytest.approx(2 * before.gpu_time_ms, rel=0.05)


def test_listing_and_removing(scan, home, monkeypatch):
    assert latpred.learned_ops() == {"scan": scan}
    with pytest.raises(QueryError, match="Did you mean scan"):
        latpred.predict("scam", gpu="H100", **NEW)
    monkeypatch.setenv("LATPRED_HOME", str(home / "another"))
    assert latpred.learned_ops() == {}
    monkeypatch.setenv("LATPRED_HOME", str(home))
    for name in ("..", "", "gemm"):
        with pytest.raises(QueryError, match="no learned op"):
            latpred.forget(name)
    latpred.forget("scan")
    with pytest.raises(QueryError, match="Unknown op"):
        latpred.predict("scan", gpu="H100", **NEW)


@pytest.mark.parametrize("file", ["rows.npz", "model/manifest.json", "model/scan.table.zip"])
def test_a_damaged_op_says_so_and_disturbs_no_other(scan, home, file, cli):
    path = home / "ops" / "scan" / "fit" / file
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ModelError, match=r"scan is damaged.*replace=True"):
        latpred.predict("scan", gpu="H100", **NEW)
    assert latpred.predict_many(pd.DataFrame([{"op": "add", "gpu": "H100", "numel": 8}])).size
    assert "damaged" in cli("ops")[2]
    assert latpred.learn(scan_sweep(), **SCAN, replace=True) == scan


def test_our_own_rows_of_an_op_under_another_name():
    rows = pd.read_parquet(latpred.core.paths.packaged("_data") / "kernels.parquet")
    error = latpred.learn(rows, name="my_attention", like="attention")
    assert error < 20 and error.baseline_mape > 50 and 82 < error.coverage < 96
    assert "other ops were left out" in error.notes[0]
    shape = {"bs": 4, "seq": 2048, "n_heads": 16, "head_dim": 128, "backend": "flash"}
    ours, theirs = (
        latpred.predict(op, gpu="H100", **shape) for op in ("attention", "my_attention")
    )
    assert theirs.gpu_time_ms == pytest.approx(ours.gpu_time_ms, rel=0.2)
    assert theirs.flops == ours.flops


def test_clblasts_sweep(shared):
    sweep = pd.read_parquet(shared / "runs" / "clblast_sweep.parquet")
    own = sweep[sweep["gpu"] == "RTX3090"].sample(frac=1, random_state=0)
    config = list(sweep.columns[:10])
    error = latpred.learn(own.head(2000), name="clblast", like="gemm", config=config)
    assert error < 10 and error.baseline_mape > 50
    ranked = latpred.rank("clblast", own.iloc[2000:], gpu="RTX3090")
    assert ranked["measured_ms"].head(5).min() < 1.15 * ranked["measured_ms"].min()
