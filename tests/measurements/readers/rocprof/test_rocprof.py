"""One made-up profile, in each of rocprofv3's formats."""

import json
import sqlite3
from contextlib import closing

import pytest

import latpred
from import_samples import as_csv, save
from latpred import LatpredError
from latpred.measurements.tables import files
from tool_samples import cells

GEMM = "Cijk_Alik_Bljk_BBS_BH_MT256x256x64"
LABEL = "gemm M=8192 N=8192 K=8192"
CARD = {"name": "gfx942", "product_name": "AMD Instinct MI300X", "cu_count": 304}
SIZES = [256, 1, 1, 262144, 2, 1]
NAMES = [GEMM, "scale(float*)"]
# Ranges are (correlation, start, end, text); HIP's calls (correlation, start); and dispatches
# (kernel, correlation, start, end). The kernels run after their ranges have closed.
RANGES = [(1, 100, 200, LABEL), (3, 300, 400, LABEL)]
CALLS = [(2, 150), (4, 350), (5, 450)]
DISPATCHES = [(0, 2, 10**6, 3 * 10**6), (0, 4, 4 * 10**6, 61 * 10**5), (1, 5, 7 * 10**6, 8 * 10**6)]


def as_json(folder, ranges, calls, dispatches, card=CARD):
    def record(correlation, start, end, **more):
        times = {"start_timestamp": start, "end_timestamp": end}
        return {"correlation_id": {"internal": correlation}, "thread_id": 9, **times, **more}

    def info(kernel):
        sizes = [dict(zip("xyz", part, strict=True)) for part in (SIZES[:3], SIZES[3:])]
        where = {"agent_id": {"handle": 77}, "kernel_id": kernel}
        return where | {"workgroup_size": sizes[0], "grid_size": sizes[1]}

    process = {
        "metadata": {"pid": 9, "command": ["python"]},
        "agents": [{"id": {"handle": 76}, "product_name": "EPYC"}, {"id": {"handle": 77}} | card],
        "strings": {"marker_api": [{"key": r[0], "value": r[3]} for r in ranges]},
        "kernel_symbols": [
            {"kernel_id": at, "kernel_name": "_Z1k.kd", "formatted_kernel_name": name}
            for at, name in enumerate(NAMES)
        ],
        "buffer_records": {
            "kernel_dispatch": [record(*d[1:], dispatch_info=info(d[0])) for d in dispatches],
            "hip_api": [record(ident, start, start + 5) for ident, start in calls],
            "marker_api": [record(*span[:3]) for span in ranges],
            "hsa_api": [record(0, 0, 1)] * 50,
        },
    }
    return save(folder, json.dumps({"rocprofiler-sdk-tool": [process]}), "9_results.json")


def as_csvs(folder, ranges, calls, dispatches):
    def write(name, header, rows):
        return save(folder, as_csv([header.split(), *rows]), f"9_{name}.csv")

    times = "Thread_Id Correlation_Id Start_Timestamp End_Timestamp"
    agents = [[0, 0, "CPU", 0, "EPYC", "EPYC"], [1, 1, "GPU", 304, "gfx942", CARD["product_name"]]]
    write("agent_info", "Node_Id Logical_Node_Id Agent_Type Cu_Count Name Product_Name", agents)
    markers = [["MARKER_CORE_RANGE_API", span[3], 9, *span[:3]] for span in ranges]
    write("marker_api_trace", f"Domain Function {times}", markers)
    launches = [["HIP_RUNTIME_API", "hipLaunchKernel", 9, ident, at, at + 5] for ident, at in calls]
    write("hip_api_trace", f"Domain Function {times}", launches)
    sizes = " ".join(f"{of}_Size_{axis}" for of in ("Workgroup", "Grid") for axis in "XYZ")
    rows = [["Agent 1", NAMES[d[0]], 9, *d[1:], *SIZES] for d in dispatches]
    return write("kernel_trace", f"Agent_Id Kernel_Name {times} {sizes}", rows)


def as_database(folder, ranges, calls, dispatches, version=3):
    events, stamps = [], []

    def timed(correlation, start, end, message=None):
        extra = json.dumps({"message": message} if message else {})
        events.append({"stack_id": correlation, "extdata": extra})
        stamps.extend([{"value": start}, {"value": end}])
        inline = {"tid": 9, "agent_id": 1, "start": start, "end": end}
        linked = {"track_id": 1, "start_id": len(stamps) - 1, "end_id": len(stamps)}
        return {"event_id": len(events)} | (inline if version == 3 else linked)

    names = [f"{of}_size_{axis}" for of in ("workgroup", "grid") for axis in "xyz"]
    sizes = dict(zip(names, SIZES, strict=True))
    tables = {
        "info_agent": [{"product_name": CARD["product_name"], "name": "gfx942"}],
        "info_kernel_symbol": [{"display_name": name} for name in NAMES],
        "region": [timed(*span) for span in ranges] + [timed(i, at, at + 5) for i, at in calls],
        "kernel_dispatch": [timed(*d[1:]) | {"kernel_id": d[0] + 1} | sizes for d in dispatches],
        "event": events,
        "timestamp": stamps,
        "track": [{"tid": 9, "agent_id": 1}],
    }
    with closing(sqlite3.connect(folder / "9_results.db")) as database, database:
        for name, rows in tables.items():
            table, columns = f"rocpd_{name}_0001_abcd", ", ".join(rows[0])
            database.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {columns})")
            insert = f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(rows[0]))})"
            database.executemany(insert, [list(row.values()) for row in rows])
    return folder / "9_results.db"


WRITERS = [as_json, as_csvs, as_database, lambda *profile: as_database(*profile, version=4)]
EXPECTED = [["MI300X", "bf16", time_ms, (1024, 2, 1)] for time_ms in (2, 2.1)]


@pytest.mark.parametrize("write", WRITERS)
def test_a_kernel_belongs_to_the_range_that_launched_it(tmp_path, write):
    reading = latpred.read(write(tmp_path, RANGES, CALLS, DISPATCHES))
    assert reading.format == "rocprofv3"
    assert cells(reading, "gpu", "dtype", "gpu_time_ms", "grid") == EXPECTED
    assert list(reading.launches["kernel"]) == [GEMM, GEMM, "scale(float*)"]


@pytest.mark.parametrize("write", WRITERS)
def test_without_hips_calls_a_dispatch_has_its_ranges_id(tmp_path, write):
    dispatches = [(k, ident, *t) for (k, _, *t), ident in zip(DISPATCHES, (1, 3, 5), strict=True)]
    reading = latpred.read(write(tmp_path, RANGES, [], dispatches))
    assert cells(reading, "gpu", "dtype", "gpu_time_ms", "grid") == EXPECTED


def test_times_alone_place_a_kernel_only_if_it_ran_within_its_range(tmp_path):
    ranges = [
        (1, 0, 35 * 10**5, LABEL),
        (3, 39 * 10**5, 5 * 10**6, LABEL),
        (6, 62 * 10**5, 10**7, LABEL),
    ]
    reading = latpred.read(as_json(tmp_path, ranges, [], DISPATCHES))
    assert (cells(reading, "gpu_time_ms"), [run.median_ms for run in reading.runs]) == (
        [[2]],
        [2.1],
    )
    assert "no shape" in reading.launches["skipped"][2]


def test_json_is_read_a_record_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr("latpred.measurements.tables.json_text._CHUNK_CHARS", 100)
    path = as_json(tmp_path, RANGES, CALLS, DISPATCHES)
    assert len(latpred.read(path).usable) == 2
    with pytest.raises(LatpredError, match="cut off"):
        latpred.read(save(tmp_path, path.read_text()[:1500]))
    with pytest.raises(LatpredError, match="--kernel-trace"):
        latpred.read(as_json(tmp_path, RANGES, CALLS, []))


def test_a_nameless_card(tmp_path):
    card = CARD | {"product_name": "AMD Radeon Graphics"}
    path = as_json(tmp_path, RANGES, CALLS, DISPATCHES, card)
    with pytest.raises(LatpredError, match="--gpu"):
        latpred.read(path)
    with pytest.raises(LatpredError, match="gfx942, but MI210"):
        latpred.read(path, gpu="MI210")
    card["mem_banks"] = [{"size_in_bytes": 206_141_652_992}]
    assert cells(latpred.read(as_json(tmp_path, RANGES, CALLS, DISPATCHES, card)), "gpu")[0] == [
        "MI300X"
    ]


def test_statistics_and_a_whole_folder(tmp_path, cli):
    as_csvs(tmp_path, RANGES, CALLS, DISPATCHES)
    header = ["Name", "Calls", "TotalDurationNs", "AverageNs", "Percentage", "MinNs", "MaxNs"]
    row = [GEMM, 2, 4_100_000, 2_050_000, 100, 2_000_000, 2_100_000]
    stats = save(tmp_path, as_csv([header, row]), "9_kernel_stats.csv")
    assert cells(latpred.read(stats, shape=LABEL), "gpu", "gpu_time_ms") == [["MI300X", 2.05]]
    calls = save(tmp_path, as_csv([header, ["hipMalloc", *row[1:]]]), "9_hip_api_stats.csv")
    assert latpred.read(calls).launches is None
    code, out, *_ = cli("import", *sorted(tmp_path.glob("9_*.csv")), "--json")
    assert (code, sum(json.loads(line)["imported"] for line in out.splitlines())) == (0, 2)


def test_an_average_of_unknown_launches_or_kernels_is_a_run(tmp_path):
    bare = save(tmp_path, f"Name,Calls,TotalDurationNs\n{GEMM},2,4100000\n")
    reading = latpred.read(bare, gpu="MI300X", shape=LABEL)
    assert (len(reading.rows), len(reading.runs)) == (0, 1)
    renamed = f"Name,Calls,TotalDurationNs,MinNs,MaxNs\n{LABEL} bf16,2,4100000,2000000,2100000\n"
    assert "--kernel-rename" in next(iter(latpred.read(save(tmp_path, renamed)).skipped))
