"""A replay's wall time and steps. The traces are made up, but for those of the last test."""

import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import latpred
from import_samples import H100, save

FUSED = "triton_poi_fused_add_0"
NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(Args)"
SLOWER, FASTER = "L4", "B200"


class Program:
    """Writes the trace of a program on a GPU whose launches take 4 us and arrive after 7."""

    def __init__(self):
        self.events, self.host_us, self.free_us, self.ends_us = [], 1e6, {}, []

    def _event(self, cat, name, start_us, end_us, tid=1, **args):
        when = {"ts": start_us, "dur": end_us - start_us}
        self.events.append(dict(ph="X", cat=cat, name=name, pid=1, tid=tid, args=args, **when))

    def _call(self, name, until_us=0):
        start_us, self.host_us = self.host_us, max(self.host_us + 4, until_us)
        self._event("cuda_runtime", name, start_us, self.host_us, correlation=len(self.events) + 1)
        return len(self.events)

    def work(self, time_us):
        self.host_us += time_us
        return self

    def launch(self, time_us, name=FUSED, stream=7, cat="kernel", call="cudaLaunchKernel"):
        room_us = self.ends_us[-1024] + 1 if len(self.ends_us) >= 1024 else 0
        correlation = self._call(call, room_us)
        start_us = max(self.host_us + 3, self.free_us.get(stream, 0) + 1)
        end_us = self.free_us[stream] = start_us + time_us
        self.ends_us.append(end_us)
        self._event(cat, name, start_us, end_us, correlation=correlation, device=0, stream=stream)
        return self

    def read_back(self):
        """The call itself lasts until the copy has ended."""
        self.free_us[7] = self.free_us.get(7, 0) + 9  # a copy follows a kernel after a longer gap
        self.launch(2, "Memcpy DtoH (Device -> Pageable)", 7, "gpu_memcpy", "cudaMemcpyAsync")
        self.host_us = self.free_us[7] + 2
        self.events[-2]["dur"] = self.host_us - self.events[-2]["ts"]
        return self

    def wait_stream(self, stream, other, recorded=True):
        if recorded:
            self._call("cudaStreamWaitEvent")
        self.free_us[stream] = max(self.free_us.get(stream, 0), self.free_us[other])
        return self

    def synchronize(self):
        self._call("cudaDeviceSynchronize", max(self.free_us.values(), default=0) + 2)
        return self

    def step(self, body):
        start_us, number = self.host_us, sum("Step" in event["name"] for event in self.events)
        body(self)
        self._event("user_annotation", f"ProfilerStep#{number}", start_us, self.host_us)
        return self

    def __str__(self):
        devices = [{"id": 0, "name": H100}]
        return json.dumps({"deviceProperties": devices, "traceEvents": self.events})


@pytest.fixture
def replay(tmp_path):
    return lambda program, gpu: latpred.replay(save(tmp_path, program), gpu)


def repeat(times, body):
    program = Program()
    for _ in range(times):
        body(program)
    return program


def ratio(result):
    """Of the kernels that are no collectives."""
    ops = result.ops[result.ops["method"] != "communication"]
    return ops["gpu_time_ms"].sum() / ops["measured_ms"].sum()


def test_a_busy_gpus_wall_time_has_the_ends_of_its_kernels_total(replay):
    program = repeat(10, lambda p: (p.launch(500), p.launch(300, name="nvjet_tst_256x128_64x4")))
    r = replay(program, FASTER)
    assert len(r.ops) == 2 and r.high_ms < r.ops["high_ms"].sum()
    gaps_ms = r.wall_ms - r.gpu_time_ms
    assert (r.wall_low_ms, r.wall_high_ms) == pytest.approx(
        (r.low_ms + gaps_ms, r.high_ms + gaps_ms)
    )


def test_a_busy_gpu_sets_the_wall_time_and_keeps_its_gaps(replay):
    own = replay(repeat(20, lambda p: p.launch(500)), "H100")
    assert own.wall_ms == pytest.approx(0.007 + 20 * 0.5 + 19 * 0.001)
    assert own.wall_low_ms == own.wall_ms == own.wall_high_ms and not own.host_bound
    faster = own.on(FASTER)
    assert faster.wall_ms == pytest.approx(faster.gpu_time_ms + 0.007 + 19 * 0.001)
    assert faster.wall_high_ms == pytest.approx(faster.high_ms + 0.007 + 19 * 0.001)
    assert own.steps.empty


def test_a_faster_gpu_does_not_help_a_slow_host_and_a_slower_one_closes_the_gaps(replay):
    own = replay(repeat(50, lambda p: p.launch(100).work(296)), "H100")
    assert own.wall_ms == pytest.approx(49 * 0.3 + 0.107) and own.host_bound
    faster, slower = own.on(FASTER), own.on(SLOWER)
    assert faster.wall_ms == pytest.approx(49 * 0.3 + 0.007 + 0.1 * ratio(faster))
    assert "host sets the wall time" in faster.notes[-1]
    assert slower.gpu_time_ms < slower.wall_ms < slower.gpu_time_ms + 50 * 0.002 + 0.007
    assert not slower.host_bound


@pytest.mark.parametrize(("wait", "wait_us"), [(Program.synchronize, 2), (Program.read_back, 14)])
@pytest.mark.parametrize("gpu", [FASTER, SLOWER])
def test_the_hosts_waiting_is_not_taken_for_its_work(replay, wait, wait_us, gpu):
    r = replay(repeat(5, lambda p: wait(p.launch(10_000)).work(3000)), gpu)
    assert r.wall_ms == pytest.approx(r.gpu_time_ms + 4 * 3 + 5 * (7 + wait_us) / 1e3, abs=0.003)


def test_nor_is_its_waiting_for_room_in_the_queue(replay):
    r = replay(repeat(5000, lambda p: p.launch(400)), FASTER)
    assert ratio(r) < 0.6
    assert r.wall_ms == pytest.approx(r.gpu_time_ms + 5, rel=0.001)


def data_parallel(recorded=True):
    """Four layers of 1 ms, each with an all-reduce of 0.8 beside the next, and then an update."""

    def layer(program):
        program.launch(1000).wait_stream(9, 7, recorded).launch(800, NCCL, stream=9)

    return repeat(4, layer).wait_stream(7, 9, recorded).launch(1000)


@pytest.mark.parametrize("recorded", [True, False], ids=["by the host", "as in a CUDA graph"])
def test_overlap_counts_once_and_streams_keep_their_order(replay, recorded):
    own = replay(data_parallel(recorded), "H100")
    assert (own.gpu_time_ms, own.wall_ms) == pytest.approx((8.2, 5.8), abs=0.02)
    # There a layer takes longer than an all-reduce, and so hides all but the last.
    slower = own.on("A100")
    layer_ms, reduce_ms = ratio(slower), slower.communication_ms / 4
    assert layer_ms > reduce_ms
    assert slower.wall_ms == pytest.approx(5 * layer_ms + reduce_ms, abs=0.02)
    # With the same link and quicker layers, the all-reduces are all that counts in between.
    faster = own.on("H200")
    assert ratio(faster) < 0.8
    assert faster.wall_ms == pytest.approx(2 * ratio(faster) + 4 * 0.8, abs=0.02)


def test_a_wait_that_held_nothing_up_in_the_trace_does_on_a_faster_gpu(replay):
    program = Program().launch(900, NCCL, stream=9).launch(1000).wait_stream(7, 9).launch(1000)
    r = replay(program, "H200")
    assert ratio(r) < 0.8
    assert r.wall_ms == pytest.approx(0.9 + ratio(r), abs=0.02)


def test_streams_that_do_not_wait_for_each_other_stay_free(replay):
    r = replay(Program().launch(900, NCCL, stream=9).launch(1000).launch(1000), "H200")
    assert r.wall_ms == pytest.approx(2 * ratio(r), abs=0.02)


def test_a_step_ends_with_its_last_kernel_although_the_host_runs_ahead(replay):
    program = Program()
    for time_us in (3000, 1000, 2000):
        program.step(lambda p, time_us=time_us: p.launch(time_us).work(50))
    program.step(lambda p: p.work(90_000))  # the profiler's own last step, in which it stops
    own = replay(program, "H100")
    assert own.steps["step"].tolist() == [f"ProfilerStep#{n}" for n in range(3)]
    assert own.steps["measured_wall_ms"].tolist() == pytest.approx([3.007, 1.001, 2.001])
    assert own.wall_ms == pytest.approx(6.009)
    slower = own.on(SLOWER)
    expected = [time_ms * ratio(slower) for time_ms in (3, 1, 2)]
    assert slower.steps["wall_ms"].tolist() == pytest.approx(expected, abs=0.01)
    assert (slower.steps["wall_low_ms"] < slower.steps["wall_ms"]).all()
    assert slower.to_dict()["steps"][0]["step"] == "ProfilerStep#0"


def test_a_step_has_the_hosts_work_before_and_after_its_kernels(replay):
    program = Program().step(lambda p: p.work(2000).launch(1000).synchronize().work(500))
    r = replay(program, SLOWER)
    assert r.measured_wall_ms == pytest.approx(3.509)
    assert r.steps["wall_ms"].tolist() == [r.wall_ms] == pytest.approx([2.509 + r.gpu_time_ms])


def test_a_trace_without_the_hosts_launches_keeps_its_gaps(replay):
    program = repeat(10, lambda p: p.launch(100).launch(100).work(992))
    program.events = [event for event in program.events if event["cat"] == "kernel"]
    own = replay(program, "H100")
    assert own.wall_ms == pytest.approx(own.measured_wall_ms) == pytest.approx(9.201)
    assert own.on(FASTER).wall_ms == pytest.approx(9, abs=0.2)


def on_gpu(program):
    return [event for event in program.events if event["cat"] in ("kernel", "gpu_memcpy")]


def host_bound(between=lambda p: p):
    """Ten steps of 2 ms on the host, whose 0.3 ms of kernels take over 2 on the slower GPU."""
    return repeat(10, lambda p: between(p.launch(100).launch(100).launch(100)).work(1988))


def assert_never_idle(result):
    assert result.gpu_time_ms > 20
    assert result.wall_ms == pytest.approx(result.gpu_time_ms, rel=0.01)


@pytest.mark.parametrize("ahead_us", [-1000, 25, 50, 2000])
def test_a_gpu_whose_clock_is_off_gets_the_same_wall_time(replay, ahead_us):
    program = host_bound()
    expected = [replay(program, gpu).wall_ms for gpu in ("H100", SLOWER)]
    for event in on_gpu(program):
        event["ts"] += ahead_us
    assert [replay(program, gpu).wall_ms for gpu in ("H100", SLOWER)] == pytest.approx(expected)


@pytest.mark.parametrize("memory", ["Pinned", "Host", "Pageable"])
def test_a_small_upload_does_not_stop_the_host(replay, memory):
    upload = (2, f"Memcpy HtoD ({memory} -> Device)", 7, "gpu_memcpy", "cudaMemcpyAsync")
    assert_never_idle(replay(host_bound(lambda p: p.work(400).launch(*upload)), SLOWER))


def test_waiting_for_a_side_stream_is_not_waiting_for_the_main_one(replay):
    def fetch(program):
        program.work(400).launch(5, "Memcpy DtoH (Device -> Pinned)", 9, "gpu_memcpy")
        program._call("cudaStreamSynchronize", program.free_us[9] + 2)
        return program

    assert_never_idle(replay(host_bound(fetch), SLOWER))


def test_a_stream_may_be_told_to_wait_by_another_thread_than_launches_on_it(replay):
    program = Program().launch(900, NCCL, stream=9).launch(1000).wait_stream(7, 9)
    program.events[-1]["tid"] = 2
    r = replay(program.launch(1000), "H200")
    assert r.wall_ms == pytest.approx(0.9 + ratio(r), abs=0.02)


def test_a_queue_that_fills_only_on_the_slower_gpu_holds_the_host_up(replay):
    program = repeat(3000, lambda p: p.launch(50).work(56)).work(1e6).launch(50)
    r = replay(program, SLOWER)
    each_ms = r.gpu_time_ms / 3001 + 0.0015
    assert r.wall_ms == pytest.approx((3000 - 1024) * each_ms + 1000, rel=0.01)


def test_blocking_launches_are_waiting_too(replay):
    program = Program()
    for _ in range(10):
        program.launch(1000)
        program.host_us = program.free_us[7] + 2
        program.events[-2]["dur"] = program.host_us - program.events[-2]["ts"]
    r = replay(program, FASTER)
    assert r.wall_ms == pytest.approx(r.gpu_time_ms + 10 * 0.009, abs=0.003)


def test_a_step_that_is_marked_twice_is_one_step(replay):
    program = Program().step(lambda p: p.launch(3000)).step(lambda p: p.launch(1000))
    program.events += [e | {"pid": 2} for e in program.events if "Step" in e["name"]]
    assert replay(program, "H100").steps["wall_ms"].tolist() == pytest.approx([3.007, 1.001])


def test_what_was_queued_before_the_trace_is_in_no_step(replay):
    program = Program().launch(5000).work(100).step(lambda p: p.launch(1000))
    del program.events[0]
    assert replay(program, "H100").steps["wall_ms"].tolist() == pytest.approx([1.001])


@pytest.mark.parametrize("lost", [0, 1], ids=["the launch's", "the kernel's"])
def test_a_lost_time_stamp_is_not_the_start_of_the_trace(replay, lost):
    program = repeat(5, lambda p: p.launch(1000))
    program.events[lost]["ts"] = 0
    assert replay(program, "H100").wall_ms == pytest.approx(5, rel=0.01)


def test_a_launch_that_lost_its_time_stamp_stays_in_its_step(replay):
    program = Program().step(lambda p: p.launch(1000).launch(1000))
    program.events[0]["ts"] = None
    assert replay(program, "H100").steps["wall_ms"].tolist() == pytest.approx([2.008])


def test_what_a_trace_leaves_open_is_noted(replay):
    def notes(program):
        return " ".join(replay(program, SLOWER).notes)

    graph = Program().launch(100).launch(100, stream=9)
    graph.events[-1]["args"]["correlation"] = graph.events[0]["args"]["correlation"]
    assert "graph ran on several streams" in notes(graph)
    assert "1 launches have no timed kernel" in notes(graph)
    ranks = Program().launch(100).launch(100)
    assert "wall time" not in notes(ranks).lower()
    ranks.events[0]["pid"] = 2
    ranks._call("cudaEventSynchronize")
    assert "several processes" in notes(ranks) and "which events" in notes(ranks)
    ranks.events = on_gpu(ranks)
    assert "launches are not in the trace" in notes(ranks)


def waits_for_the_step_before(scale):
    program, ended_us = Program(), 0

    def body(p):
        nonlocal ended_us
        p.launch(1000 * scale).work(1100)._call("cudaEventSynchronize", ended_us + 2)
        ended_us = p.work(4000).free_us[7]

    for _ in range(20):
        program.step(body)
    return program


def graph_with_hidden_waits(scale):
    copy = (1000, "Memcpy HtoD (Pinned -> Device)", 7, "gpu_memcpy")  # as long on any GPU
    program = Program().launch(*copy).launch(900 * scale, stream=9)
    program.wait_stream(7, 9, recorded=False).launch(*copy)
    for event in on_gpu(program):
        event["args"]["correlation"] = 1
    program.events = [program.events[0] | {"name": "cudaGraphLaunch"}, *on_gpu(program)]
    return program


def without_launches(scale):
    program = repeat(10, lambda p: p.launch(1000 * scale).synchronize().work(5000))
    program.events = on_gpu(program)
    return program


def with_lost_kernels(scale):
    program = repeat(9, lambda p: p.launch(1000 * scale))
    lost = on_gpu(program)[1:-1]
    program.events = [event for event in program.events if event not in lost]
    return program


@pytest.mark.parametrize(
    ("program", "gpu"),
    [
        (waits_for_the_step_before, "A100"),
        (graph_with_hidden_waits, "A100"),
        (without_launches, "A40"),
        (without_launches, FASTER),
        (with_lost_kernels, "A40"),
        (with_lost_kernels, FASTER),
    ],
)
def test_the_interval_holds_the_true_time_where_a_trace_leaves_it_open(replay, program, gpu):
    own = replay(program(1), "H100")
    assert own.wall_low_ms == own.wall_ms == own.wall_high_ms
    r = own.on(gpu)
    for kernels_ms in (r.low_ms, r.gpu_time_ms, r.high_ms):
        true = replay(program(kernels_ms / r.measured_ms), "H100")
        assert 0.995 * r.wall_low_ms <= true.measured_wall_ms <= 1.005 * r.wall_high_ms
        true_ms = true.steps["measured_wall_ms"]
        assert true_ms.between(
            0.995 * r.steps["wall_low_ms"], 1.005 * r.steps["wall_high_ms"]
        ).all()


ACTIONS = st.one_of(
    st.tuples(st.just("launch"), st.sampled_from([2, 30, 900]), st.just(FUSED), st.integers(7, 9)),
    st.tuples(st.just("work"), st.sampled_from([1, 50, 2000])),
    st.tuples(st.just("wait_stream"), st.integers(7, 9), st.just(7), st.booleans()),
    st.tuples(st.sampled_from(["synchronize", "read_back"])),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(ACTIONS, max_size=12), min_size=1, max_size=3))
def test_any_program_replays_on_its_own_gpu_as_it_ran(replay, steps):
    program = Program()
    for actions in steps:
        first = [("launch", 300), *actions]
        program.step(lambda p, all=first: [getattr(p, name)(*args) for name, *args in all])
    r = replay(program, "H100")
    end_us = max(program.host_us, *program.free_us.values())
    assert r.wall_ms == pytest.approx((end_us - 1e6) / 1e3, rel=0.01)
    assert r.steps["wall_ms"].sum() == pytest.approx(r.wall_ms)
    assert r.steps["wall_ms"].tolist() == pytest.approx(r.steps["measured_wall_ms"], abs=0.01)


def test_a_replay_writes_its_timeline(replay, tmp_path):
    replay(data_parallel(), SLOWER).write_timeline(tmp_path / "a.json")
    events = json.loads((tmp_path / "a.json").read_text())["traceEvents"]
    streams = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert streams == ["stream 7", "stream 9"]


def test_the_command_shows_each_step(tmp_path, cli):
    program = Program().step(lambda p: p.launch(3000)).step(lambda p: p.launch(1000))
    code, out, _ = cli("replay", save(tmp_path, program), "--gpu", "H100", "--gpu", "B200")
    rows = [line.split() for line in out.splitlines() if "Step" in line or "whole trace" in line]
    assert code == 0 and [row[-5] for row in rows] == ["4.008", "3.007", "1.001"]


@pytest.mark.parametrize(
    ("name", "gpu", "steps"),
    [
        ("h100_vit", "H100", 1),
        ("mi300x_bert_small", "MI300X", 1),
        ("kineto_2021_resnet50", "V100", 6),
    ],
)
def test_real_traces(shared, name, gpu, steps):
    path = shared / f"files/torch_trace/{name}.json.gz"
    with gzip.open(path) as file:
        events = json.load(file)["traceEvents"]
    marks = [e for e in events if e["name"].startswith("ProfilerStep") and "gpu" not in e["cat"]]
    span_us = max(e["ts"] + e["dur"] for e in marks) - min(e["ts"] for e in marks)
    r = latpred.replay(path, gpu, recorded_on=gpu)
    assert len(r.steps) == steps
    assert r.wall_ms == pytest.approx(span_us / 1e3, rel=0.001)
