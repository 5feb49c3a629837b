"""Nothing is lost: every test here runs real worker processes on real CPU kernels."""

import json
import os
import signal
import subprocess
import sys

import pytest

from collect_fakes import calls, in_workers, is_running, relu_sweep, wait_until
from latpred.measurements.store import store

COLLECT = [sys.executable, "-m", "latpred", "collect", "--device", "cpu"]


@pytest.fixture
def faults(monkeypatch, tmp_path):
    folder = tmp_path / "calls"
    folder.mkdir()
    in_workers(monkeypatch, tmp_path, f"plant_faults({str(folder)!r})")
    return folder


@pytest.fixture
def launch():
    started = []
    # A suite that runs in the background inherits an ignored SIGINT, and would pass that on.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(*args):
        command = [*COLLECT, *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, start_new_session=True, **pipes))
        return started[-1]

    yield run
    signal.signal(signal.SIGINT, before)
    for process in started:
        process.kill()
        process.communicate()


def stored_sizes():
    rows = store.load()
    return sorted(rows["numel"]) if len(rows) else []


def test_smoke_sweep_runs_on_the_cpu_with_few_libraries_and_only_once(cli, tmp_path):
    absent = "lightgbm llvmlite sklearn scipy pynvml joblib pooch ijson".split()  # noqa: SIM905
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    lean = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*COLLECT, "--sweep", "smoke"], env=lean, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    rows = store.load(usable_only=False)
    assert {"gemm", "layer_norm", "attention"} <= set(rows["op"])
    assert f"Measured {len(rows)} shapes" in done.stdout
    labels = rows[["gpu", "status", "timer", "cache", "origin", "backend"]].drop_duplicates()
    assert labels.to_numpy().tolist() == [["cpu", "ok", "host", "cold", "collect", "torch"]]
    for time_ms, detail in zip(rows["gpu_time_ms"], map(json.loads, rows["detail"]), strict=True):
        assert min(detail["samples_ms"]) <= detail["p10_ms"] <= time_ms <= detail["p90_ms"]
        assert detail["versions"]["torch"] and detail["device"]["name"]

    batches = store.batches()
    code, out, _ = cli("collect", "--device", "cpu", "--sweep", "smoke")
    assert (code, store.batches()) == (0, batches)
    assert "already measured" in out


def test_each_failure_is_stored_against_its_shape_and_the_sweep_goes_on(cli, faults, tmp_path):
    sweep = relu_sweep(tmp_path, [10, 20, 901, 902, 903, 904, 905])
    code, out, _ = cli("collect", "--device", "cpu", "--sweep", sweep)
    rows = store.load(usable_only=False).set_index("numel")
    assert (code, stored_sizes()) == (0, [10, 20])
    assert "5 failed" in out
    for numel, (kind, words) in {
        901: ("crash", "SIGSEGV"),
        902: ("crash", "SIGKILL"),
        903: ("device_error", "illegal memory access"),
        904: ("out_of_memory", "Out of memory"),
        905: ("wrong_output", "off the reference"),
    }.items():
        assert rows.loc[numel, "status"] == "failed"
        assert words in rows.loc[numel, "reason"]
        assert json.loads(rows.loc[numel, "detail"])["failure"] == kind
    failed_in = [pid for numel, pid in calls(faults) if numel in (901, 902, 903, 905)]
    assert len(set(failed_in)) == 4  # running out of memory costs no process
    assert not any(map(is_running, failed_in))

    plan = ("collect", "--device", "cpu", "--sweep", sweep, "--dry-run")
    assert "nothing to measure" in cli(*plan)[1]
    assert "5 shapes to measure" in cli(*plan, "--retry-failed")[1]
    assert "7 shapes to measure" in cli(*plan, "--again")[1]
    assert "7 shapes to measure" in cli(*plan, "--cache", "warm")[1]


def test_a_hang_times_out_and_a_later_try_can_succeed(cli, faults, tmp_path):
    command = ("collect", "--device", "cpu", "--sweep", relu_sweep(tmp_path, [990]))
    code, out, _ = cli(*command, "--timeout", "1s")
    assert (code, stored_sizes()) == (1, [])
    assert "Timed out" in out
    assert not any(is_running(pid) for _, pid in calls(faults))
    (faults / "go").touch()
    assert cli(*command, "--retry-failed")[0] == 0
    assert stored_sizes() == [990]


def test_the_budget_ends_a_sweep_without_blaming_the_running_shape(cli, faults, tmp_path):
    sweep = relu_sweep(tmp_path, [990, 991])
    code, out, _ = cli("collect", "--device", "cpu", "--sweep", sweep, "--budget", "0.2s", "--json")
    assert (code, json.loads(out)["left"], store.batches()) == (0, 2, [])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_keeps_its_rows_and_resumes(cli, faults, launch, tmp_path, how):
    # The middling size goes first, then the two far ones; the last, 990, waits for a sign.
    sizes = [2, 500, 989, 990]
    sweep = relu_sweep(tmp_path, sizes)
    process = launch("--sweep", sweep)
    worker = wait_until(lambda: dict(calls(faults)).get(990))
    finished = sorted(numel for numel, _ in calls(faults) if numel != 990)
    assert finished
    if how == signal.SIGKILL:
        wait_until(lambda: stored_sizes() == finished)
    os.killpg(process.pid, how)  # as a terminal does
    out = process.communicate(timeout=120)[0]
    wait_until(lambda: not is_running(worker))

    assert sorted(store.load(usable_only=False)["numel"]) == finished
    if how != signal.SIGKILL:
        assert process.returncode == 130
        assert "The same command resumes" in out and "Traceback" not in out
    if how != signal.SIGTERM:
        (faults / "go").touch()
        assert cli("collect", "--device", "cpu", "--sweep", sweep)[0] == 0
        assert stored_sizes() == sizes


def test_shards_and_their_workers_share_one_store(faults, launch, tmp_path):
    sweep = relu_sweep(tmp_path, range(1, 25))
    shards = [
        launch("--sweep", sweep, "--shard", "0/2", "--index", "0,1"),
        launch("--sweep", sweep, "--shard", "1/2"),
    ]
    assert [process.wait(300) for process in shards] == [0, 0]
    assert stored_sizes() == list(range(1, 25))
    assert len({pid for _, pid in calls(faults)}) == 3


def test_without_cuda_it_says_what_is_missing_in_two_lines(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code, out, err = cli("collect", "--gpu")
    assert (code, out, len(err.splitlines())) == (1, "", 2)
    assert "CUDA" in err


def test_without_torch_it_says_how_to_get_it_in_two_lines(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    code, _, err = cli("collect", "--gpu")
    assert (code, len(err.splitlines())) == (1, 2)
    assert "pip install 'latpred[collect]'" in err


def test_a_broken_torch_is_named_too(cli, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    code, _, err = cli("collect", "--gpu")
    assert (code, len(err.splitlines())) == (1, 2)
    assert "libcudnn.so.9" in err
