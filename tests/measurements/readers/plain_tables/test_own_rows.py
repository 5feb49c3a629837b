"""A stored row answers only the question that it measured. Every time here is made up."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest

import latpred
from import_samples import PLAIN, Trace, mm, save
from latpred.measurements import schema
from latpred.measurements.importing import ledger
from latpred.measurements.sources import own
from latpred.measurements.store import store
from random_queries import random_queries

INPUTS = Path(__file__).parent / "inputs"
CUBE = {"op": "gemm", "gpu": "H100", "M": 4096, "N": 4096, "K": 4096}


def table(folder, columns, *rows):
    """Timings of `CUBE`. Each row is its further cells, and then its time."""
    lines = [
        f"op,gpu,M,N,K,{columns},gpu_time_ms",
        *(f"gemm,H100,4096,4096,4096,{r}" for r in rows),
    ]
    return save(folder, "\n".join(lines))


def test_a_file_in_microseconds_is_quarantined_and_changes_no_answer(cli):
    before = latpred.predict_model("llama8b", gpu="H100").gpu_time_ms
    report = json.loads(cli("import", INPUTS / "microseconds.csv", "--json")[1])
    assert (report["imported"], report["quarantined"]) == (0, 4)
    assert "microseconds" in report["notes"][0]
    assert latpred.predict_model("llama8b", gpu="H100").gpu_time_ms == before
    assert len(store.load(usable_only=False)) == 4


def test_one_row_in_microseconds_goes_and_its_neighbours_stay(tmp_path):
    reading = latpred.read(save(tmp_path, PLAIN.replace("0.3512", "351.2")))
    assert reading.rows["status"].tolist() == ["quarantined", "ok", "ok", "ok"]
    assert "Divide the times by 1,000." in reading.rows["reason"][0]


@pytest.mark.parametrize("backend", [None, "mine"])
@pytest.mark.parametrize(("factor", "usable"), [(1e-3, 0), (1, 1), (3, 1), (1e3, 0)])
def test_any_ops_times_are_usable_in_milliseconds_alone(tmp_path, factor, usable, backend):
    ops = ("gemm", "attention", "rms_norm", "add", "moe", "all_reduce")
    asked = pd.concat([random_queries(op, 20, 1, ["H100", "A100"]) for op in ops])
    times_ms = latpred.predict_many(asked)["gpu_time_ms"] * 1.2 * factor
    rows = asked.assign(gpu_time_ms=times_ms)[times_ms < 3e6]
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert len(latpred.read(tmp_path / "rows.csv", backend=backend).usable) == usable * len(rows)


def test_a_first_draft_of_a_kernel_is_slow_and_in_no_other_unit(tmp_path):
    # 60 us would be 2,300 TFLOP/s.
    assert len(latpred.read(table(tmp_path, "backend", "naive,60")).usable) == 1
    assert len(latpred.read(table(tmp_path, "backend", "naive,230")).usable) == 0


def test_a_profiled_draft_stays_usable_through_an_export(tmp_path):
    assert len(latpred.read(table(tmp_path, "backend,kernel,timer", "mm,mm,ncu,450")).usable) == 1


@pytest.mark.parametrize(
    ("kernel", "time_us", "options", "caches"),
    [
        ("gemm", 14, {}, ["cold"]),
        ("gemm", 6, {}, ["warm"]),  # DRAM takes 10 us to send the 34 MB of weights
        ("gemm", 8.5, {}, ["warm"]),  # 18% quicker than DRAM: the same margin as for nsys
        ("gemm", 9.5, {}, ["cold"]),
        ("gemm", 14, {"cache": "warm"}, ["warm"]),
        ("ampere_h16816gemm_128x128_ldg8_tn", 14, {}, []),
    ],
)
def test_a_traced_loop_over_one_weight_is_warm(tmp_path, kernel, time_us, options, caches):
    trace = Trace().call(mm(1, 4096, 4096), kernels=[(kernel, time_us)])
    assert latpred.read(save(tmp_path, trace), **options).usable["cache"].tolist() == caches


def test_an_autotuners_sweep_answers_under_its_name_with_its_fastest_configuration(cli):
    before = latpred.predict(**CUBE)
    assert cli("import", INPUTS / "autotune-sweep.csv", "--backend", "my_mm")[0] == 0
    assert latpred.predict(**CUBE) == before
    assert latpred.predict_many(pd.DataFrame([CUBE]))["source"][0] == "model"
    mine = latpred.predict(**CUBE, backend="my_mm")
    assert (mine.gpu_time_ms, mine.high_ms, mine.source) == (0.23, 0.23, "measured")
    runs = ledger.runs_of(ledger.records())
    assert {run.settings["BLOCK_M"]: run.samples_ms for run in runs} == {
        "16": [2.9],
        "32": [0.95],
        "64": [0.61],
    }


def test_an_own_backend_is_unseen_at_a_shape_that_it_lacks(cli, tmp_path):
    assert cli("import", table(tmp_path, "backend", "mine,0.9"))[0] == 0
    other = latpred.predict(**CUBE | {"M": 2048}, backend="mine")
    assert other.support == "unseen" and "calibrate" in other.notes[0] and len(other.notes) == 1


def test_an_own_backend_is_not_the_default_on_a_processor_either():
    query = CUBE | {"gpu": "cpu", "dtype": "fp32"}
    store.append(pd.DataFrame([query | {"backend": "mine", "gpu_time_ms": 900.0}]))
    with pytest.raises(latpred.MissError):
        latpred.predict(**query)


def test_one_set_of_weights_is_a_warm_row(cli, tmp_path):
    assert cli("import", table(tmp_path, "cache,weight_copies", "rotating,1,0.19"))[0] == 0
    sources = [latpred.predict(**CUBE, cache=cache).source for cache in ("cold", "warm")]
    assert sources == ["model", "measured"]


def test_a_hosts_timing_answers_only_where_the_launch_is_a_small_part_of_it(cli, tmp_path):
    rows = "op,gpu,numel,timer,gpu_time_ms\nadd,H100,1024,host,0.012\nadd,H100,1e8,host,0.22\n"
    assert "1 of the rows took under 50 us" in cli("import", save(tmp_path, rows))[1]
    sources = [latpred.predict("add", gpu="H100", numel=n).source for n in (1024, 10**8)]
    assert sources == ["model", "measured"]


def test_repeats_of_the_fastest_configuration_all_count(tmp_path):
    rows = ["0,4,0.1e1", "1,4,0.2", "2,4,0.9", "0,8,0.4", "1,8,0.3", "2,8,0.5"]
    reading = latpred.read(table(tmp_path, "trial,num_warps", *rows), backend="mine")
    assert reading.usable["gpu_time_ms"].tolist() == [0.4, 0.3, 0.5]
    assert [run.samples_ms for run in reading.runs] == [[1.0, 0.2, 0.9]]


@pytest.mark.parametrize(
    ("columns", "rows", "usable_ms", "fix"),
    [
        ("BLOCK_SIZE_M", ["64,0.6"], [], "--backend"),
        ("impl", ["cuBLAS,0.2", "my kernel,0.6"], [0.2], "Call it backend"),
        ("direction", ["fwd,0.2", "bwd,0.45"], [0.2], "no forward pass"),
        ("backward", ["false,0.2", "true,0.45"], [0.2], "no such field"),
        ("batch_size", ["1,0.2", "64,12.8"], [0.2], "batched op"),
        ("bs", ["16,3.2"], [], "batched op"),
        ("flush_l2", ["yes,0.2", "no,0.19"], [0.2], "cache=warm"),
        ("algo", ["0,0.2", "7,0.6"], [], "differ in algo"),
        ("kernel", ["naive,2.9", "nvjet_tst_128x256,0.2"], [0.2], "no library's kernel"),
        ("backend,kernel", ["mine,tiled,0.95", "mine,wgmma,0.23"], [], "differ in kernel"),
        ("config", ['"BLOCK_M: 16, num_warps: 4",2.9'], [], "--backend"),
        ("block_size", ["256,2.9"], [], "--backend"),
        ("sm_clock_mhz", ["600,0.6", "1980,0.18"], [], "differ in sm_clock_mhz"),
        ("batch", ["2,0.35"], [], "batched op"),
        ("cache_state", ["cold,0.2", "warm,0.19"], [0.2], "cache=warm"),
        ("layout,mode", ["nn,bwd,0.2", "nn,fwd_bwd,0.6"], [0.2], "one pass"),
        ("sparsity", ["none,0.2", "2:4,0.15"], [0.2], "no such field"),
        ("kernel,origin", ["my_triton_mm,bench.py,0.2"], [], "no library's kernel"),
        ("kernel,origin", ["mm_backward,old.json,0.2"], [], "another direction"),
        ("name", ["second try,2.9"], [], "far slower"),
        ("config", ["64x64x32,0.25"], [], "--backend"),
        ("TM,TN", ["64,64,0.25"], [], "--backend"),
        ("runtime", ["mine,0.4", "cublas,0.2"], [], "differ in runtime"),
        ("trial", ["0,2.9", "1,0.95", "2,0.61", "3,0.23"], [], "too far apart"),
        ("iters", ["1,0.2", "100,20.1"], [0.2], "one call"),
        ("mode", ["train,0.2", "train,0.6"], [0.2], "one pass"),
        ("trial", ["0,1.9", "1,0.2", "2,0.21"], [1.9, 0.2, 0.21], None),  # a warm-up
        ("module", ["a,0.3", *(f"{n},0.2" for n in "bcde")], [0.3, *[0.2] * 4], None),
        ("iters,name", ["100,q_proj,0.2"], [0.2], None),
        ("mode,impl", ["no_grad,torch.matmul,0.2", "eval,hipBLASLt,0.2"], [0.2, 0.2], None),
        ("kernel", ["my label,0.2"], [0.2], None),
        ("bs", ["16,0.2"], [0.2], None),  # the model's batch: too quick for 16 products
        ("layer", ["q_proj,0.2", "o_proj,0.21"], [0.2, 0.21], None),
        ("trial,TFLOPS", ["1,229,0.6", "2,687,0.2"], [0.6, 0.2], None),
    ],
)
def test_a_row_that_other_columns_put_in_doubt_is_a_run(tmp_path, columns, rows, usable_ms, fix):
    reading = latpred.read(table(tmp_path, columns, *rows))
    assert reading.usable["gpu_time_ms"].tolist() == usable_ms
    assert len(reading.rows) + sum(len(run.samples_ms) for run in reading.runs) == len(rows)
    assert [fix in note for note in reading.notes if "as runs" in note] == [True] * bool(fix)


@pytest.mark.parametrize("column", ["kernel", "kernel_name"])
def test_a_librarys_kernel_in_a_plain_table_answers_under_that_library(cli, tmp_path, column):
    before = latpred.predict(**CUBE)
    out = cli("import", table(tmp_path, column, "cutlass_simt_hgemm_256x128_8x2_tn_align1,3.1"))[1]
    assert "Rows of cutlass answer only" in out and latpred.predict(**CUBE) == before
    assert latpred.predict(**CUBE, backend="cutlass").gpu_time_ms == 3.1


@pytest.mark.parametrize("labels", [{"kernel": "lm_head"}, {"batch_size": 4}, {"name": "a"}])
def test_a_models_usual_kernels_stay_rows_whatever_they_are_labelled(tmp_path, labels):
    steps = (latpred.predict_model(name, "H100", bs=4) for name in ("gpt2-large", "qwen3-4b"))
    ops = pd.concat(step.ops for step in steps).query("op == 'gemm'")
    rows = ops[["op", "M", "N", "K"]].assign(gpu="H100", gpu_time_ms=ops["per_call_ms"], **labels)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert len(latpred.read(tmp_path / "rows.csv").usable) == len(rows)


@pytest.mark.parametrize(("column", "cell"), [("unit", "us"), ("kernel", "mm"), ("batch", 64)])
def test_a_wrong_unit_is_named_as_that_whatever_the_other_columns_say(tmp_path, column, cell):
    assert len(latpred.read(table(tmp_path, column, f"{cell},210")).quarantined) == 1


@pytest.mark.parametrize("labels", [{"repeats": 3}, {"mode": "train"}, {"kernel": "a"}])
def test_our_own_h100s_rows_stay_rows_beside_a_column_that_might_have_meant_more(tmp_path, labels):
    rows = schema.plain(own.read_packaged()[0]).query("op in ('attention', 'conv2d')")
    rows = rows.drop(columns=["backend", "kernel"]).dropna(axis=1, how="all").assign(**labels)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert not latpred.read(tmp_path / "rows.csv").runs


def test_a_list_of_kernels_is_a_cell_like_any_other(tmp_path):
    row = CUBE | {"gpu_time_ms": 0.2, "kernel_name": ["nvjet_a", "splitKreduce"]}
    assert len(latpred.read(save(tmp_path, json.dumps(row), "rows.jsonl")).usable) == 1


def test_scattered_repeats_come_back_from_an_export(cli, tmp_path):
    rows = [CUBE | {"gpu_time_ms": ms} for ms in (0.2, 0.6, 0.7)]
    store.append(pd.DataFrame([*rows, CUBE | {"M": 2048, "gpu_time_ms": 0.1, "kernel": "linear"}]))
    assert cli("data", "export", "--out", tmp_path / "out.csv")[0] == 0
    assert len(latpred.read(tmp_path / "out.csv").usable) == 4


def test_a_library_that_is_its_ops_default_may_be_named(tmp_path):
    text = "op,gpu,numel,gpus,gpu_time_ms,library\nall_reduce,H100,40960000,8,0.45,NCCL\n"
    assert len(latpred.read(save(tmp_path, text)).usable) == 1


@pytest.mark.parametrize("name", ["my_mm", "my kernel/../v1.2"])
def test_training_keeps_an_own_backend_and_a_wrong_unit_out_of_the_default(cli, tmp_path, name):
    asked = random_queries("add", 60, 0, ["H100"])
    usual = asked.assign(gpu_time_ms=0.004 + asked["numel"] / 4e8)
    slow = usual.assign(backend=name, gpu_time_ms=usual["gpu_time_ms"] * 6)
    wrong = usual.assign(gpu_time_ms=usual["gpu_time_ms"] * 1e3)
    words = ["train", "--no-public", "--out", tmp_path / "model"]
    for file, rows in (("a.csv", pd.concat([usual, slow, slow])), ("b.csv", wrong)):
        rows.to_csv(tmp_path / file, index=False)
        words += ["--data", tmp_path / file]
    assert cli(*words)[0] == 0
    predictor = latpred.load(tmp_path / "model")
    for backend, time_ms in ((None, 0.254), (name, 1.524)):
        answer = predictor.predict("add", gpu="H100", numel=10**8, backend=backend)
        assert answer.gpu_time_ms == pytest.approx(time_ms, rel=0.2)


def test_a_table_of_queries_hears_of_its_unused_columns():
    frame = pd.DataFrame([CUBE | {"BLOCK_M": 64, "label": "a"}])
    with pytest.warns(UserWarning, match="BLOCK_M was not used"):
        (notes,) = latpred.predict_many(frame, notes=True)["notes"]
    assert [note.split()[2] for note in notes] == ["BLOCK_M", "label"]
    with pytest.warns(UserWarning, match="not those of that configuration"):
        latpred.predict_many(frame)


@pytest.mark.parametrize("seed", range(3))
def test_the_store_holds_just_what_the_remaining_imports_brought(cli, tmp_path, seed):
    rng, files = random.Random(seed), {}
    for step in range(10):
        if files and rng.random() < 0.4:
            del files[gone := rng.choice(list(files))]
            assert cli("import", "--undo", gone)[0] == 0
        else:
            times_ms = rng.choices([0.2, 0.21, 0.23, 0.27], k=rng.randint(1, 4))
            # Each is a row, and as a slower configuration also a run.
            rows = [f"mine,{warps},{ms * warps}" for ms in times_ms for warps in (1, 2)]
            path = table(tmp_path, "backend,num_warps", *rows).rename(tmp_path / f"{step}.csv")
            files[path] = times_ms
            assert cli("import", path)[0] == 0
        most = {ms: max(t.count(ms) for t in files.values()) for t in files.values() for ms in t}
        expected = sorted(ms for ms, count in most.items() for _ in range(count))
        assert sorted(store.load()["gpu_time_ms"]) == expected
        assert len(ledger.runs_of(ledger.records())) == len(set(map(tuple, files.values())))
        if expected:
            answer = latpred.predict(**CUBE, backend="mine")
            assert answer.gpu_time_ms == pytest.approx(pd.Series(expected).median())


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_an_export_names_no_host_and_no_device(cli, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("platform.node", lambda: "login3.lab.example")
    uuid = "GPU-5e1f0c3a-9b7d-4e2f-8a61-0d4c7b9e2f13"
    device = {"name": "NVIDIA H100 80GB HBM3", "uuid": uuid, "host": "gpu-node-17"}
    log = "gpu-node-17 at 10.1.2.3 wrote /home/login3/out.txt"
    detail = json.dumps({"p10_ms": 0.19, "device": device, "visible": [uuid], "log": log})
    origins = ["collect", "gpu-node-17_4242.1700000000.pt.trace.json.gz", "report_login3.sqlite"]
    origins.append("profile_gpu-node-17.csv")
    rows = [CUBE | {"gpu_time_ms": 0.2, "detail": detail, "origin": name} for name in origins]
    store.append(pd.DataFrame(rows))
    out = tmp_path / f"out{suffix}"
    assert cli("data", "export", "--out", out)[0] == 0
    exported = latpred.read(out).rows
    text = exported.to_csv()
    assert not any(word in text for word in ("gpu-node", "login3", "5e1f0c3a", "10.1.2.3"))
    kept = json.loads(exported["detail"][0])
    assert (kept["p10_ms"], kept["device"]) == (0.19, {"name": "NVIDIA H100 80GB HBM3"})
