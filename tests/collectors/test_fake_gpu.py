"""The CUDA path against stand-ins. That proves our logic, and nothing about a real GPU's times."""

import json
import sys

import pytest

import latpred
from collect_fakes import (
    EVENT_MS,
    H100,
    KERNEL_US,
    L4,
    SLICE,
    fake_cuda,
    fake_nvml,
    in_workers,
    relu_sweep,
    write_sweep,
)
from latpred.cli import collect_summary as summary
from latpred.collectors import misses
from latpred.collectors.messages import Device, DeviceError, Result
from latpred.collectors.recorder import RowWriter
from latpred.collectors.timing import nvml
from latpred.collectors.workers import identity
from latpred.core import catalog
from latpred.measurements.store import store
from latpred.ops.query import make_query

torch = pytest.importorskip("torch")
pynvml = pytest.importorskip("pynvml")

from latpred.collectors.timing import devices  # noqa: E402
from latpred.collectors.timing.harness import Harness  # noqa: E402

GEMM = make_query("gemm", "H100", backend="torch", M=8, N=64, K=32)


@pytest.fixture(autouse=True)
def forget_gpus():
    yield
    misses._local_gpus.cache_clear()
    torch.set_grad_enabled(True)


def test_the_profiler_times_the_op_and_not_the_flush(monkeypatch):
    log = fake_cuda([L4, H100], patch=monkeypatch.setattr)
    target = devices.Cuda(1)
    result = Harness(target).measure(GEMM)
    assert (result.timer, result.kernel) == ("profiler", "aten::linear_kernel")
    assert result.gpu_time_ms == pytest.approx(KERNEL_US / 1e3)
    launch = result.detail["kernels"][0]
    assert (launch["grid"], launch["block"], launch["registers"]) == ((4, 2, 1), (128, 1, 1), 40)
    assert set(result.detail["sm_clocks_mhz"]) == {1901}
    assert target.conditions["versions"]["driver"] == "999.1"
    assert log[0] == "set_device 1" and target.warnings == []


def test_events_take_over_when_the_profiler_sees_nothing(monkeypatch):
    log = fake_cuda([H100], profiler_works=False, patch=monkeypatch.setattr)
    result = Harness(devices.Cuda(0)).measure(GEMM)
    assert (result.timer, result.gpu_time_ms, result.kernel) == ("events", EVENT_MS, None)
    assert log[-4:] == ["stall", "record", "record", "synchronize"]


def test_a_busy_and_hot_gpu_is_warned_of_and_flagged(monkeypatch):
    hot = pynvml.nvmlClocksEventReasonHwThermalSlowdown
    fake_cuda([H100], patch=monkeypatch.setattr, load=80, processes=3, reasons=hot)
    target = devices.Cuda(0)
    detail = Harness(target).measure(GEMM).detail
    assert "busy (load 80%, other processes: 2)" in target.warnings[0]
    assert detail["flags"] == ["throttled", "shared"]
    assert detail["throttle_reasons"] == ["hw_thermal"]
    assert detail["discarded_samples"] > 0


def test_an_index_past_the_last_gpu_is_refused(monkeypatch):
    fake_cuda([H100], patch=monkeypatch.setattr)
    with pytest.raises(DeviceError, match="no GPU 1"):
        devices.Cuda(1)


def test_the_reason_bits_are_nvmls():
    names = {"idle": "GpuIdle", "application_clocks": "ApplicationsClocksSetting"}
    names |= {"power_cap": "SwPowerCap", "hw_slowdown": "HwSlowdown"}
    names |= {"sw_thermal": "SwThermalSlowdown", "hw_thermal": "HwThermalSlowdown"}
    names |= {"power_brake": "HwPowerBrakeSlowdown"}
    for ours, theirs in names.items():
        assert nvml.REASONS[getattr(pynvml, f"nvmlClocksEventReason{theirs}")] == ours


def test_a_mig_slice_reads_its_boards_clock_on_an_old_driver(monkeypatch):
    old = ["nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetUtilizationRates"]
    fake = fake_nvml({"MIG-s": "GPU-board", "GPU-board": 1410}, reasons=0x4, lacks=old)
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    monitor = nvml.Monitor("s")
    assert monitor.clock() == (1410, 1980, ("power_cap",))
    assert (monitor.load_percent(), monitor.problem) == (0, None)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (lambda: None, "not installed"),
        (lambda: fake_nvml({}, lacks=["nvmlInit"]), "did not start"),
        (lambda: fake_nvml({"GPU-other": 1}), "UUID mine"),
    ],
)
def test_without_nvml_there_are_no_readings_and_no_crash(monkeypatch, module, words):
    monkeypatch.setitem(sys.modules, "pynvml", module())
    monitor = nvml.Monitor("mine")
    assert words in monitor.problem
    assert (monitor.clock(), monitor.load_percent(), monitor.other_processes()) == (None, 0, 0)


@pytest.mark.parametrize(
    ("name", "sms", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 132, "H100-SXM"),
        ("NVIDIA H20", 78, "H20"),
        ("NVIDIA A100 80GB PCIe MIG 1g.10gb", 14, "NVIDIA A100 80GB PCIe MIG 1g.10gb"),
        ("NVIDIA A100 80GB PCIe", 14, "NVIDIA A100 80GB PCIe 14SM"),
        ("NVIDIA H100", 132, "NVIDIA H100 132SM"),
        ("NVIDIA A100-PG509-200", 108, "NVIDIA A100-PG509-200"),
    ],
)
def test_a_device_never_passes_for_another_card(name, sms, expected):
    assert identity.gpu_id(Device("cuda", 0, name, 80, 40, sms, "8.0")) == expected


def test_every_local_gpu_gets_the_sweep_and_an_unlisted_one_a_spec(cli, monkeypatch, tmp_path):
    in_workers(monkeypatch, tmp_path, f"fake_cuda({[H100, SLICE]})")
    text = "[[grid]]\nop='gemm'\ndtype=['bf16','fp8']\nM=[1,2]\nN=32\nK=32\nmodel='tiny'"
    sweep = write_sweep(tmp_path, text)
    code, out, err = cli("collect", "--gpu", "--index", "all", "--sweep", sweep)
    assert code == 0, err

    rows, sliced = store.load(), "NVIDIA A100 80GB PCIe 14SM"
    assert rows["gpu"].value_counts().to_dict() == {"H100-SXM": 4, sliced: 2}
    assert set(rows["model"]) == {"tiny"} and set(rows["timer"]) == {"profiler"}
    assert "not a listed GPU" in err and "has no fp8 units" in out
    assert "The error on the new rows" in out
    spec = catalog.resolve_gpu(sliced)
    assert (spec.sms, spec.mem_gb, spec.compute_capability, spec.fp8_tflops) == (
        14,
        10,
        "8.0",
        None,
    )
    assert spec.bf16_tflops == pytest.approx(2 * 128**3 / KERNEL_US / 1e6, rel=1e-3)
    assert spec.mem_bw_gbs == pytest.approx(3 * 2**20 / KERNEL_US / 1e3, rel=1e-3)
    assert catalog.resolve_gpu("NVIDIA A100 80GB PCIe").sms == 108


def test_misses_go_to_the_gpu_that_is_here_and_the_rest_wait(cli, monkeypatch, tmp_path):
    in_workers(monkeypatch, tmp_path, f"fake_cuda({[L4, H100]})")
    misses._local_gpus.cache_clear()
    elsewhere = GEMM._replace(gpu="B200")
    assert list(misses.measure([GEMM, elsewhere, GEMM])) == [elsewhere]
    assert [json.loads(text)["device"]["ordinal"] for text in store.load()["detail"]] == [1]

    misses.enqueue([GEMM._replace(gpu="L4", backend=None, cache="warm")])
    code, out, _ = cli("collect", "--gpu", "--misses")
    assert code == 0 and "1 skipped: queued for B200" in out
    assert store.load()[["gpu", "cache"]].to_numpy().tolist()[1] == ["L4", "warm"]
    assert list(misses.queued().values()) == [elsewhere]


def test_a_dry_run_without_a_gpu_says_what_it_plans_for(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    code, out, err = cli("collect", "--gpu", "--dry-run", "--sweep", relu_sweep(tmp_path, [7]))
    assert code == 0 and "relu numel=7" in out and "This plan is for an H100-SXM" in err


def test_an_impossible_time_is_kept_out_of_use():
    recorder = RowWriter()
    large = make_query("gemm", "H100", backend="torch", M=8192, N=8192, K=8192)
    for query in (GEMM, large):
        recorder.add(query, Result(0.01, {}, "profiler"))
    recorder.flush()
    assert list(store.load(usable_only=False)["status"]) == ["ok", "quarantined"]


def test_the_summary_scores_the_model_and_not_the_rows_themselves():
    predicted_ms = latpred.predict("gemm", gpu="H100", backend="torch", **GEMM.shape).gpu_time_ms
    recorder = RowWriter()
    recorder.add(GEMM, Result(2 * predicted_ms, {"flags": ["noisy"]}, "profiler"))
    recorder.flush()
    facts = summary.summarise(recorder.rows)
    assert facts["predictor"] == "the bundled model"
    assert facts["groups"][0]["mape_percent"] == pytest.approx(50, abs=0.1)
    assert facts["groups"][0]["noisy"] == 1


def test_the_summary_falls_back_on_the_analytic_estimate_and_says_so(monkeypatch):
    def load(*args, **kwargs):
        raise ImportError("No module named 'something'")

    monkeypatch.setattr(latpred, "load", load)
    row = {"status": "ok", "gpu_time_ms": 0.004, "timer": "profiler", "detail": '{"flags": []}'}
    facts = summary.summarise({GEMM: row})
    assert "analytic" in facts["predictor"] and 0 < facts["groups"][0]["mape_percent"] < 100
