"""Batched mode: dealing out the work, and real processes on CPU kernels and CUDA stand-ins."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from collect_fakes import H100, KERNEL_US, calls, fake_cuda, in_workers, is_running, relu_sweep
from latpred.collectors.messages import Device, DeviceError, Result, Retry, TimingJob, failure
from latpred.collectors.workers import backlog, batches, serve
from latpred.collectors.workers.process import NoAnswer
from latpred.measurements.store import store
from latpred.ops.query import make_query

CARD = Device("cuda", 0, "card", 79.2, 50, host="node", host_cores=16)


def relus(sizes, backend="torch"):
    return [make_query("relu", "H100", None, backend, numel=size) for size in sizes]


# Dealing out the work.


def test_a_batch_ends_at_its_count_or_its_time_and_compiled_shapes_go_alone():
    eager, [compiled] = relus(range(1, 201)), relus([7], "inductor")
    seconds = dict.fromkeys(eager, 0.0) | {eager[130]: 5.0}
    waiting = backlog.Backlog([*eager[:9], compiled, *eager[9:]], backlog.Batching(seconds, 2))
    taken = [waiting.take(CARD, [CARD]) for _ in range(4)]
    assert taken == [(eager[:128], 2), ([compiled], 0), (eager[128:131], 2), (eager[131:], 2)]
    waiting.put_back({eager[0]: Retry.IN_BATCH, eager[1]: Retry.ALONE, eager[2]: Retry.IN_BATCH})
    assert [waiting.take(CARD, [CARD]) for _ in "12"] == [(eager[:3:2], 2), ([eager[1]], 0)]
    assert not waiting


@pytest.mark.parametrize(
    ("device", "on_host", "expected"),
    [(CARD, 1, 8), (CARD, 4, 2), (CARD._replace(mem_gb=22), 1, 2), (CARD._replace(mem_gb=4), 1, 1)],
)
def test_the_default_processes_fit_the_memory_and_the_cores(device, on_host, expected):
    devices = [device] * on_host + [device._replace(host="elsewhere")]
    assert backlog.default_processes(device, devices) == expected


class Scripted:
    """A process that gives each job its size as its time, or ends as `fault` says in a stage."""

    def __init__(self, log, fault=None):
        self.log, self.fault, self.killed = log, fault or {}, False

    def ask(self, request, timeout_s):
        if request:
            self.jobs = request.get("jobs") or self.jobs
            self.lines = self.stage(request["stage"])
        line = next(self.lines)
        if isinstance(line, Exception):
            raise line
        return line

    def stage(self, name):
        self.log.append(f"begin {name}")
        yield from self.fault.get(name, ())
        if name == "read":
            times = [Result(job.query.values[0], {}) for job in self.jobs]
            yield {"results": list(enumerate(times))}
        self.log.append(f"end {name}")
        yield {"done": True}

    def kill(self):
        self.killed = True


RUINED = failure("device_error", "Ruined.")
JOBS = [TimingJob(query, "module", 0) for query in relus(range(1, 8))]


def test_no_process_runs_anything_while_another_times():
    log = []
    answers = batches.measure([Scripted(log) for _ in range(3)], JOBS, 1, {})
    assert [answer.gpu_time_ms for answer in answers] == list(range(1, 8))
    assert log[6:12] == ["begin time", "end time"] * 3


@pytest.mark.parametrize("stage", ["check", "time"])
@pytest.mark.parametrize(
    ("lines", "blamed", "others"),
    [
        ([{"at": 1}, NoAnswer("crash", "Gone.")], failure("crash", "Gone."), Retry.IN_BATCH),
        ([{"results": [(1, RUINED)]}], RUINED, Retry.IN_BATCH),
        ([{"at": 1}, {"at": None}, NoAnswer("crash", "Gone.")], Retry.ALONE, Retry.ALONE),
        ([DeviceError("No profiler.")], Retry.ALONE, Retry.ALONE),
    ],
)
def test_only_the_shape_that_was_running_is_blamed(stage, lines, blamed, others):
    answers = batches.measure([Scripted([]), Scripted([], {stage: lines})], JOBS, 1, {})
    assert [answer.gpu_time_ms for answer in answers[::2]] == [1, 3, 5, 7]
    assert answers[1::2] == [others, blamed, others]


# Real worker processes.


@pytest.fixture
def faults(monkeypatch, tmp_path):
    def plant(*more):
        folder = tmp_path / "calls"
        folder.mkdir()
        hooks = [f"plant_faults({str(folder)!r})", *more]
        in_workers(monkeypatch, tmp_path, "; collect_fakes.".join(hooks))
        return folder

    return plant


def details():
    rows = store.load(usable_only=False)
    assert rows["numel"].is_unique
    return dict(zip(rows["numel"], map(json.loads, rows["detail"]), strict=True))


def test_a_batch_keeps_kernels_and_conditions_and_pins_faults_on_their_shapes(
    cli, faults, tmp_path
):
    folder = faults(f"fake_cuda({[H100]}, processes=2)")
    sweep = relu_sweep(tmp_path, [*range(1, 21), 905, 908])
    code, out, _ = cli("collect", "--gpu", "--batch", "--processes", 2, "--sweep", sweep, "--json")
    facts, found = json.loads(out), details()
    assert (code, facts["measured"], facts["batched"], facts["left"]) == (0, 20, 20, 0)
    assert [found.pop(size)["failure"] for size in (905, 908)] == ["wrong_output", "crash"]
    rows = store.load()
    assert set(zip(rows["timer"], rows["kernel"], strict=True)) == {
        ("profiler", "aten::relu_kernel")
    }
    for detail in found.values():
        assert detail["samples_ms"] == [KERNEL_US / 1e3] * 5 and detail["checked"]
        assert (detail["kernels"][0]["grid"], detail["sm_clocks_mhz"]) == ([4, 2, 1], [1900])
        # The second process on the card is our own.
        assert (detail["flags"], detail["versions"]["driver"]) == ([], "999.1")
    assert not any(is_running(pid) for _, pid in calls(folder))


def test_a_refusal_is_stored_and_costs_the_batch_neither_a_process_nor_a_shape(
    cli, faults, tmp_path
):
    folder = faults(f"fake_cuda({[H100]})")
    sweep = relu_sweep(tmp_path, [*range(1, 9), 904, *range(910, 916), 980])
    code, out, _ = cli("collect", "--gpu", "--batch", "--processes", 1, "--sweep", sweep, "--json")
    facts = json.loads(out)
    assert (code, facts["measured"], facts["batched"], facts["failed"]) == (0, 9, 9, 7)
    kinds = {size: detail["failure"] for size, detail in details().items() if "failure" in detail}
    refused = dict.fromkeys([910, 911, 912, 913, 915], "unsupported")
    assert kinds == refused | {904: "out_of_memory", 914: "error"}
    assert len({pid for _, pid in calls(folder)}) == 1
    assert set(store.load()["gpu_time_ms"]) == {KERNEL_US / 1e3}

    reasons = [failure["reason"] for failure in facts["failures"]]
    assert "RuntimeError: Cannot write <path> on <host>." in reasons
    assert "ada" not in " ".join(store.load(usable_only=False)["reason"].dropna())


def test_where_the_profiler_sees_nothing_each_shape_is_timed_alone(cli, faults, tmp_path):
    faults(f"fake_cuda({[H100]}, profiler_works=False)")
    code, out, _ = cli("collect", "--gpu", "--batch", "--sweep", relu_sweep(tmp_path, [1, 2]))
    assert (code, list(store.load()["timer"])) == (0, ["events"] * 2)
    assert "2 shapes could not be timed in a batch" in out


def test_on_the_cpu_a_hang_costs_one_shape_and_the_same_command_resumes(cli, faults, tmp_path):
    folder = faults()
    command = ("collect", "--device", "cpu", "--batch", "--sweep")
    assert cli(*command, relu_sweep(tmp_path, [2, 500, 989, 990]), "--timeout", "3s")[0] == 0
    kinds = {size: detail.get("failure") for size, detail in details().items()}
    assert kinds == {2: None, 500: None, 989: None, 990: "timeout"}

    before = calls(folder)
    code, out, _ = cli(*command, relu_sweep(tmp_path, [2, 3, 500, 990]))
    assert code == 0 and "2 already measured" in out and "1 failed before" in out
    assert [size for size, _ in Counter(calls(folder)) - Counter(before)] == [3]
    assert set(store.load()["timer"]) == {"host"} and details()[3]["batched"]


def test_a_shape_over_its_share_of_memory_is_left_out_and_a_stranger_is_flagged(monkeypatch):
    torch = pytest.importorskip("torch")
    from latpred.collectors.timing import devices, harness

    fake_cuda([H100], patch=monkeypatch.setattr, processes=5)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with torch.enable_grad():  # the harness turns it off
        bench = harness.Harness(devices.Cuda(0))
        bench.companions = 3
        small, large = relus([1, 2])
        sent = []
        caller = SimpleNamespace(send=sent.append, wait_for_next_stage=lambda: None)
        jobs = [TimingJob(large, "", 2**27 + 1), TimingJob(small, "", 2**27)]
        serve._measure_batch(bench, jobs, caller)
    assert [line["at"] for line in sent[:-1]] == [1, None] * 2
    [(at, result)] = sent[-1]["results"]
    assert (at, result.detail["flags"]) == (1, ["shared"])


def test_a_fault_that_passes_for_a_refusal_is_raised_on_its_own_shape(monkeypatch):
    torch = pytest.importorskip("torch")
    from latpred.collectors.timing import devices, harness

    def refuse(*args):
        raise harness.Unsupported("cudnn does not take it")

    def ruined():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    target = devices.Cpu(0)
    monkeypatch.setattr(harness, "build", refuse)
    monkeypatch.setattr(target, "synchronize", ruined)
    # The harness turns gradients off.
    with torch.enable_grad(), pytest.raises(RuntimeError, match="CUDA error"):
        harness.Harness(target).check_for_batch(JOBS[0].query)


def test_a_batched_dry_run_states_no_duration(cli):
    command = ("collect", "--gpu", "--like", "H100", "--dry-run", "--batch", "--sweep", "smoke")
    assert "Predicted duration" not in cli(*command)[1]
    assert json.loads(cli(*command, "--json")[1])["plans"][0]["predicted_duration_s"] is None
