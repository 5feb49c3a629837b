"""The user's store: whole batches, a schema version, and many writers."""

import contextlib
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import latpred
from latpred.core import catalog, paths
from latpred.errors import DataError
from latpred.measurements.store import batch_files, store

GEMM = {"op": "gemm", "gpu": "H100", "M": 8, "N": 64, "K": 32, "gpu_time_ms": 0.1 + 0.2}
NORM = {"op": "rms_norm", "gpu": "cpu", "rows": 4, "hidden": 16, "gpu_time_ms": 0.25}
CARD = latpred.GpuSpec(id="mine", sms=8, mem_bw_gbs=100, l2_mb=2, fp32_tflops=1)


def add(*rows):
    return store.folder() / f"{store.append(pd.DataFrame(rows))}.parquet"


def test_an_empty_store_reads_as_no_rows_and_is_not_created(home):
    assert store.load().empty and store.batches() == []
    assert not home.exists()


def test_batches_of_different_ops_read_back_exactly_and_in_order():
    first = add(GEMM | {"model": "café", "backend": "vllm", "cache": "warm"})
    written = first.read_bytes()
    second = add(NORM)
    rows = store.load()
    assert list(rows["batch"]) == [first.stem, second.stem]
    assert list(rows["gpu_time_ms"]) == [0.1 + 0.2, 0.25]
    assert rows.loc[0, ["model", "backend", "cache", "N"]].tolist() == ["café", "vllm", "warm", 64]
    assert first.read_bytes() == written
    store.remove(first.stem)
    assert list(store.load()["op"]) == ["rms_norm"]


def test_unusable_rows_are_kept_but_not_offered():
    add(GEMM | {"status": "failed", "gpu_time_ms": None})
    assert store.load().empty
    add(GEMM, GEMM | {"status": "quarantined"})
    assert len(store.load()) == 1
    assert list(store.load(usable_only=False)["status"]) == ["failed", "ok", "quarantined"]


def test_one_bad_row_stores_nothing():
    with pytest.raises(DataError, match="row 1: M=0"):
        add(GEMM, GEMM | {"M": 0})
    assert store.batches() == []


def test_predictions_cannot_be_stored():
    with pytest.raises(DataError, match="prediction"):
        store.append(latpred.predict_many(pd.DataFrame([GEMM])))
    assert store.batches() == []


def test_rows_of_a_gpu_that_could_not_be_named_again_are_refused():
    with pytest.raises(DataError, match="Unknown GPU 'mine'"):
        add(GEMM | {"gpu": CARD})
    assert store.batches() == []


def test_a_batch_whose_gpu_has_lost_its_spec_is_named(home):
    catalog.save_gpu(CARD)
    add(GEMM)
    path = add(GEMM | {"gpu": "mine"})
    next((home / "gpus").iterdir()).unlink()
    with pytest.raises(DataError, match=f"(?s){path.name}.*Unknown GPU 'mine'"):
        store.load()


def test_a_later_schema_version_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(batch_files, "SCHEMA_VERSION", batch_files.SCHEMA_VERSION + 1)
        path = add(GEMM)
    with pytest.raises(DataError, match=f"{path.name} has schema version .* Upgrade latpred"):
        store.load()


@pytest.mark.parametrize("damage", ["empty", "cut off", "text", "foreign", "no columns", "a bit"])
def test_a_damaged_batch_is_named_even_by_predict(damage):
    path = add(GEMM)
    whole = path.read_bytes()
    if damage == "foreign":
        pq.write_table(pa.table({"op": ["gemm"]}), path)
    elif damage == "no columns":
        store.write_parquet(pd.DataFrame({"colour": ["red"]}), path)
    elif damage == "a bit":
        # The time is stored as it is, so without a checksum this would read as another time.
        at = whole.index(pd.Series([GEMM["gpu_time_ms"]]).to_numpy().tobytes()) + 6
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    else:
        path.write_bytes({"empty": b"", "cut off": whole[:-20], "text": b"op,gpu\n"}[damage])
    with pytest.raises(DataError, match=f"(?s){path.name}.*Move it"):
        latpred.predict("gemm", gpu="H100", M=1, N=64, K=64)


def test_a_batch_that_is_removed_during_a_read_is_left_out(monkeypatch):
    kept = add(GEMM)
    monkeypatch.setattr(store, "batches", lambda: ["removed", kept.stem])
    assert list(store.load()["batch"]) == [kept.stem]


def test_hidden_files_are_not_batches():
    path = add(GEMM)
    path.with_name(f"._{path.name}").write_bytes(b"what macOS leaves on a shared drive")
    assert len(store.load()) == 1


def test_an_interrupted_write_leaves_nothing(monkeypatch):
    def interrupted(table, where, **options):
        where.write_bytes(b"PAR1")
        assert store.batches() == []
        raise KeyboardInterrupt

    monkeypatch.setattr(pq, "write_table", interrupted)
    with pytest.raises(KeyboardInterrupt):
        add(GEMM)
    assert list(store.folder().iterdir()) == []


def test_a_home_that_cannot_be_written_is_named(home):
    home.write_text("a file")
    with pytest.raises(DataError, match="Cannot write"):
        add(GEMM)


def test_the_home_setting_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LATPRED_HOME", "~/kept")
    assert (paths.home(), paths.downloads()) == (tmp_path / "kept", tmp_path / "kept/downloads")


WRITER = f"""
import sys, pandas
from latpred.measurements.store import store
for n in range(1, 11):
    store.append(pandas.DataFrame([{GEMM} | {{"M": int(sys.argv[1]), "N": n}}] * 3))
"""


def test_concurrent_writers_lose_nothing_and_a_reader_sees_whole_batches(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, str(m)], cwd=tmp_path) for m in (1, 2)
    ]
    for writer in writers:
        while writer.returncode is None:
            assert len(store.load()) % 3 == 0
            with contextlib.suppress(subprocess.TimeoutExpired):
                writer.wait(0.1)
    assert [writer.returncode for writer in writers] == [0, 0]
    assert store.load().groupby(["M", "N"]).size().tolist() == [3] * 20
