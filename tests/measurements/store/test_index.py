"""The store's index follows its batches through anything, and keys outlive changes to an op."""

import os
import random
import signal
import struct
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import latpred
from latpred.measurements import schema
from latpred.measurements.store import index, indexing, keys, lookup, store
from latpred.ops import OPS
from latpred.ops.base import Field
from latpred.ops.query import Query, check_shape, make_query
from random_queries import random_queries

GEMM = {"op": "gemm", "gpu": "H100-SXM", "dtype": "bf16", "N": 64, "K": 64}


def write_version_1(count):
    """Batches of two rows, as 0.1 left them. Batch n has M=n."""
    store.folder().mkdir(parents=True)
    for m in range(1, count + 1):
        rows = [GEMM | {"M": m, "gpu_time_ms": m + late} for late in (0.0, 0.5)]
        table = pa.Table.from_pylist(rows).replace_schema_metadata({"latpred.schema_version": "1"})
        pq.write_table(table, store.folder() / f"{m:04}.parquet")


def stored_times(m):
    found = lookup.Stored().timings(make_query(**GEMM, M=m))
    return sorted(timing.time_ms for timing in found)


def test_a_query_and_its_row_have_one_key_and_other_queries_have_others():
    ops = ("gemm", "attention", "moe", "rms_norm")
    rows = pd.concat([random_queries(op, 50, 0, ["H100", "A100"]) for op in ops], ignore_index=True)
    options = {"bias": True, "layout": "tn", "kv_dtype": "fp8", "skew": 0.5, "dtype": "fp16"}
    rows = pd.concat([rows, *(rows.assign(**{k: v}) for k, v in options.items())])
    checked = schema.check_queries(rows.reset_index(drop=True))
    queries = list(schema.row_queries(checked))
    assert keys.of_rows(checked).tolist() == list(map(keys.of_query, queries))
    assert len(set(keys.of_rows(checked))) == len(set(queries)) == 600


def test_a_key_outlives_a_new_field_and_a_new_order(monkeypatch):
    before = keys.of_query(make_query(**GEMM, M=8, bias=True))
    # Every stored index holds these, so they cannot change without its version.
    assert before == -2019620930013308307

    class Later(type(OPS["gemm"])):
        fields = (Field("splits", default=1), *reversed(OPS["gemm"].fields))

    def later_key(**more):
        values = check_shape(Later(), {"M": 8, "N": 64, "K": 64, "bias": True, **more}, "bf16")
        return keys.of_query(Query("gemm", "H100-SXM", "bf16", values))

    monkeypatch.setitem(OPS, "gemm", Later())
    assert later_key() == before != later_key(splits=2)


def test_an_answer_reads_no_batch_and_imports_no_pandas_even_after_a_change():
    store.append(pd.DataFrame([GEMM | {"M": 1, "gpu_time_ms": 0.25}]))
    store.remove(store.append(pd.DataFrame([GEMM | {"M": 1, "gpu_time_ms": 9.0}])))
    code = f"""import sys, latpred
assert latpred.predict(**{GEMM}, M=1).gpu_time_ms == 0.25
assert not {{"pandas", "pyarrow"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked copy of this process")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("statements", [1, 4, 8, 15, 24, 33, "saving"])
def test_indexing_an_old_store_survives_being_killed(monkeypatch, statements):
    write_version_1(6)
    files = {path: path.read_bytes() for path in store.folder().iterdir()}
    monkeypatch.setattr(store, "_ROWS_AT_A_TIME", 4)
    if (child := os.fork()) == 0:
        try:

            def die(*_):
                os.kill(os.getpid(), signal.SIGKILL)

            stale = index.Index(store.update_index)
            if statements == "saving":
                monkeypatch.setattr(index, "_crc", die)
            else:
                left = iter(range(statements - 1, -1, -1))
                stale._db.set_trace_callback(lambda _: next(left) or die())
            stale.catch_up()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert [stored_times(m) for m in range(1, 7)] == [[m, m + 0.5] for m in range(1, 7)]
    assert {path: path.read_bytes() for path in store.folder().iterdir()} == files


def test_only_batches_that_came_or_changed_are_read_again(monkeypatch):
    write_version_1(3)
    assert stored_times(3) == [3, 3.5]
    read, add = [], indexing.add
    monkeypatch.setattr(indexing, "add", lambda *args: read.extend(args[1]) or add(*args))
    (store.folder() / "0001.parquet").replace(store.folder() / "0002.parquet")
    (store.folder() / "0003.parquet").unlink()
    os.utime(store.folder() / "0002.parquet", ns=(1, 1))
    assert [stored_times(m) for m in (1, 2, 3)] == [[1, 1.5], [], []]
    assert read == ["0002"]


@pytest.mark.parametrize("damage", ["deleted", "text", "cut off", "unwritable"])
def test_a_lost_index_loses_nothing(damage):
    write_version_1(2)
    stored_times(1)
    whole = index.path().read_bytes()
    index.path().unlink()
    if damage == "unwritable":
        index.path().parent.rmdir()
        index.path().parent.write_text("a file")
    elif damage != "deleted":
        index.path().write_bytes(b"text" * 999 if damage == "text" else whole[:5000])
    store.append(pd.DataFrame([GEMM | {"M": 2, "gpu_time_ms": 7.0}]))
    assert stored_times(2) == [2, 2.5, 7]


def damaged(whole, rng):
    """An index less its end, with a zeroed page, with each stored time flipped, and at random."""
    yield whole[:-100]
    for page in range(0, len(whole) - 4096, 4096):
        yield whole[:page] + bytes(4096) + whole[page + 4096 :]
    times = [whole.index(struct.pack(">d", m + 0.5)) + 1 for m in (1, 2)]
    for at in [*times, *rng.sample(range(len(whole)), 10)]:
        yield whole[:at] + bytes([whole[at] ^ 0x20]) + whole[at + 1 :]


def test_any_damage_to_the_index_is_noticed_and_mended():
    write_version_1(2)
    stored_times(1)
    for content in damaged(index.path().read_bytes(), random.Random(0)):
        status = index.path().stat()
        index.path().write_bytes(content)
        os.utime(index.path(), ns=(status.st_atime_ns, status.st_mtime_ns))
        assert [stored_times(1), stored_times(2)] == [[1, 1.5], [2, 2.5]]
        assert index.Index().stamps().keys() == {"0001", "0002"}


def test_a_running_process_notices_that_its_index_was_damaged():
    store.append(pd.DataFrame([GEMM | {"M": m, "gpu_time_ms": m / 8} for m in range(1, 400)]))
    assert latpred.predict(**GEMM, M=1).gpu_time_ms == 1 / 8
    with index.path().open("rb+") as file:
        file.truncate(8192)
    times_ms = [latpred.predict(**GEMM, M=m).gpu_time_ms for m in range(1, 400)]
    assert times_ms == [m / 8 for m in range(1, 400)]


def test_a_table_finds_its_measured_rows_with_their_spread():
    detail = '{"p10_ms": 0.9, "p90_ms": 1.2}'
    rows = [{"M": 1, "detail": detail}, {"M": 2, "status": "failed"}, {"M": 3, "layout": "nn"}]
    store.append(pd.DataFrame([GEMM | row | {"gpu_time_ms": 1.0} for row in rows]))
    answers = latpred.predict_many(pd.DataFrame([GEMM | {"M": m} for m in (3, 1, 2, 1)]))
    assert answers["source"].tolist() == ["model", "measured", "model", "measured"]
    assert answers.loc[1, ["low_ms", "gpu_time_ms", "high_ms"]].tolist() == [0.9, 1.0, 1.2]
