import json
import subprocess
import sys

import pytest

import latpred
from import_samples import EVERY_FORMAT, GENERATION, INDUCTOR, PLAIN, labelled, save
from latpred.errors import DataError
from latpred.measurements.importing import ledger
from latpred.measurements.store import store

COUNTS = ("imported", "quarantined", "runs", "skipped")


@pytest.fixture
def counts(cli):
    def run(*args):
        code, out, err = cli("import", *args, "--json")
        assert code == 0, err
        return [tuple(json.loads(line)[name] for name in COUNTS) for line in out.splitlines()]

    return run


@pytest.fixture
def summary(cli):
    return lambda: json.loads(cli("data", "summary", "--json")[1])


def test_one_line_for_each_file_and_a_second_import_adds_nothing(tmp_path, counts):
    texts = {"a": PLAIN, "b": INDUCTOR, "c": labelled({"N": 1024}, {"N": 1024})}
    paths = [save(tmp_path, text, name) for name, text in texts.items()]
    assert counts(*paths) == [(4, 0, 0, 0), (0, 0, 2, 0), (0, 2, 0, 0)]
    copies = [save(tmp_path, text.encode("utf-16"), f"{name}2") for name, text in texts.items()]
    assert counts(*copies) == [(0, 0, 0, 4), (0, 0, 0, 2), (0, 0, 0, 2)]
    assert len(store.load(usable_only=False)) == 6 and len(ledger.runs_of(ledger.records())) == 2
    batches = store.batches()
    assert counts(*paths) == [(0, 0, 0, 4), (0, 0, 0, 2), (0, 0, 0, 2)]
    assert store.batches() == batches


def test_a_file_that_has_grown_adds_only_its_new_rows(tmp_path, counts):
    counts(save(tmp_path, labelled({})))
    assert counts(save(tmp_path, labelled({}, {}))) == [(1, 0, 0, 1)]
    assert len(store.load()) == 2


def test_a_dry_run_stores_nothing(tmp_path, counts, home):
    assert counts(save(tmp_path, PLAIN), "--dry-run") == [(4, 0, 0, 0)]
    assert not home.exists()


def test_one_bad_file_stops_them_all(tmp_path, cli, home):
    code, out, err = cli("import", save(tmp_path, PLAIN), save(tmp_path, "junk", "bad"), "--json")
    assert (code, out) == (1, "")
    assert "bad, line 1" in err
    assert not home.exists()


def test_runs_do_not_outlive_a_failed_write(tmp_path, cli, monkeypatch, summary):
    def full_disk(*args):
        raise DataError("No space left.")

    monkeypatch.setattr(store, "append", full_disk)
    assert cli("import", save(tmp_path, INDUCTOR))[0] == 1
    assert summary()["runs"] == []


def test_processes_that_import_one_file_at_once_store_it_once(tmp_path):
    command = [sys.executable, "-m", "latpred", "import", save(tmp_path, PLAIN)]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert len(store.load()) == 4


def test_undo_by_file_by_id_and_latest(tmp_path, cli, counts, summary):
    texts = {"a": PLAIN, "b": INDUCTOR, "c": GENERATION, "d": labelled({})}
    a, b, c, d = (save(tmp_path, text, name) for name, text in texts.items())
    for paths in ([a], [b, c], [d]):
        counts(*paths)
    assert cli("import", "--undo", "--dry-run")[0] == 0
    assert summary()["rows"] == 5
    assert cli("import", "--undo")[0] == 0
    assert summary()["rows"] == 4
    assert "imported together with" in cli("import", "--undo", b)[2]
    assert cli("import", "--undo", summary()["imports"][1]["id"])[0] == 0
    assert (summary()["rows"], summary()["runs"]) == (4, [])
    assert cli("import", "--undo", a)[0] == 0
    assert "no import to undo" in cli("import", "--undo")[2]
    assert counts(a) == [(4, 0, 0, 0)]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_export_imports_back_as_the_same_rows(tmp_path, cli, counts, monkeypatch, suffix):
    cpu = "op,gpu,numel,gpu_time_ms,model,held_out\nadd,cpu,8,0.1234567890123456,=cmd(),true\n"
    paths = [save(tmp_path, text, name) for name, text in {**EVERY_FORMAT, "cpu": cpu}.items()]
    counts(*paths, "--gpu", "A100")
    before, out = store.load().drop(columns="batch"), tmp_path / f"out.{suffix}"
    assert cli("data", "export", "--out", out)[0] == 0
    assert counts(out) == [(0, 0, 0, len(before))]
    monkeypatch.setenv("LATPRED_HOME", str(tmp_path / "other"))
    assert counts(out) == [(len(before), 0, 0, 0)]
    assert store.load().drop(columns="batch").to_csv() == before.to_csv()
    assert "cpu" in set(before["gpu"])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_empty_export_reads_back(tmp_path, cli, counts, suffix):
    cli("data", "export", "--out", tmp_path / f"out.{suffix}")
    assert counts(tmp_path / f"out.{suffix}") == [(0, 0, 0, 0)]


def test_an_unlisted_gpu_is_audited_by_its_spec_and_saved_with_the_rows(tmp_path, counts, home):
    figures = {"id": "Z900", "sms": 10, "mem_bw_gbs": 100, "l2_mb": 1, "fp32_tflops": 1}
    spec = save(tmp_path, json.dumps(figures), "z900.json")
    table = save(tmp_path, "op,numel,gpu_time_ms\nadd,100000000,13\nadd,100000000,1\n")
    assert counts(table, "--gpu", spec, "--dry-run") == [(1, 1, 0, 0)]
    assert not home.exists()
    counts(table, "--gpu", spec)
    assert store.load()["gpu"].tolist() == ["Z900"]


def test_summary_with_nothing(cli, summary):
    assert (summary()["public"]["rows"], summary()["rows"], summary()["runs"]) == (0, 0, [])
    assert "latpred data fetch" in cli("data", "summary")[1]


def test_summary_shows_rows_reasons_and_runs(tmp_path, cli, counts, summary):
    compiled = json.dumps({"100": [9.0, 0.5]})
    counts(
        save(tmp_path, labelled({}, {"N": 1024})),
        save(tmp_path, INDUCTOR.replace("Net", "\x1b[31m[red]Net"), "inductor"),
        save(tmp_path, GENERATION, "[T4]_[compile=no].json"),
        save(tmp_path, compiled, "[T4]_[compile=yes].json"),
    )
    found = summary()
    assert found["coverage"] == [
        {"op": "gemm", "gpu": "A100-SXM4-40GB", "dtype": "bf16", "rows": 1}
    ]
    assert found["reasons"] == {"DRAM traffic that cannot belong to the shape": 1}
    assert found["runs"][-1]["speedup"] == 2
    text = cli("data", "summary")[1]
    for words in ("holds 17 MB", "outlier 21.00", "warm-up 2,000", "1 failed", "[red]Net"):
        assert words in text
    assert "\x1b" not in text


def test_a_record_from_a_later_release_is_refused(tmp_path, cli, counts, home):
    counts(save(tmp_path, INDUCTOR))
    (record,) = (home / "imports").iterdir()
    record.write_text(json.dumps({"version": ledger.RECORD_VERSION + 1}))
    assert "Upgrade latpred" in cli("data", "summary")[2]


def test_imported_rows_answer_exact_queries_and_quarantined_ones_do_not(tmp_path, counts):
    counts(save(tmp_path, labelled({}, {"N": 1024})))
    good, bad = (latpred.predict("gemm", M=1, N=n, K=8192, gpu="A100") for n in (8192, 1024))
    assert (good.source, good.gpu_time_ms, bad.source) == ("measured", 0.105, "model")


def test_a_file_of_predictions_is_refused(tmp_path, cli):
    queries = save(tmp_path, "Shapes\nOP;GPU;M;N;K\ngemm;H100;1;4096;4096\n".encode("utf-16"))
    assert cli("predict", "--file", queries, "--out", tmp_path / "out.csv")[0] == 0
    code, _, err = cli("import", tmp_path / "out.csv")
    assert code == 1
    assert "prediction" in err


@pytest.mark.parametrize(
    ("name", "label"), [("torch_trace", "--model=bert"), ("inductor", "--gpu=A100")]
)
def test_a_file_is_not_stored_again_under_other_labels(cli, tmp_path, name, label):
    path = save(tmp_path, EVERY_FORMAT[name])
    assert cli("import", path)[0] == 0
    code, _, err = cli("import", path, label)
    assert code == 1 and "--undo" in err and len(ledger.records()) == 1
    assert cli("import", "--undo")[0] == cli("import", path, label)[0] == 0


def test_predictions_with_their_source_blanked_are_refused(tmp_path):
    text = "op,gpu,numel,gpu_time_ms,low_ms,high_ms,source\nadd,H100,64,0.003,0.002,0.004,\n"
    with pytest.raises(DataError, match="its times are predictions"):
        latpred.read(save(tmp_path, text))


def test_a_model_label_that_no_row_takes_is_noted(tmp_path):
    path = tmp_path / "rows.csv"
    for own, noted in (("net", True), ("", False)):
        path.write_text(f"op,gpu,M,N,K,gpu_time_ms,model\ngemm,H100,8,512,512,0.01,{own}\n")
        notes = latpred.read(path, model="other").notes
        assert any("--model other was not used" in note for note in notes) == noted
