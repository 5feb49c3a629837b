"""Timing a learned op's miss with the user's own function, on the CPU."""

import errno
import subprocess
import sys
import time

import pandas as pd
import pytest

import latpred
from latpred.errors import MissError
from own_kernel import scan_sweep

torch = pytest.importorskip("torch")

SCAN = {"name": "scan", "sizes": ["rows", "width"], "config": ["mode"]}
FAR = {"gpu": "cpu", "rows": 100_000, "width": 512, "mode": "exact"}
SLEEP_MS = 3


@pytest.fixture
def built():
    """The fields that `measure` has been called with."""
    calls = []

    def measure(**fields):
        calls.append(fields)
        return lambda: time.sleep(SLEEP_MS / 1e3)

    latpred.learn(scan_sweep("cpu").assign(cache="warm"), **SCAN, measure=measure)
    return calls


def test_a_miss_is_timed_stored_and_answered_from_then_on(built):
    assert latpred.predict("scan", **FAR).source == "model"
    timed = latpred.predict("scan", on_miss="measure", **FAR)
    assert timed.source == "measured" and timed.low_ms <= timed.gpu_time_ms <= timed.high_ms
    assert SLEEP_MS <= timed.gpu_time_ms < 50 * SLEEP_MS
    assert latpred.predict("scan", on_miss="measure", **FAR).gpu_time_ms == timed.gpu_time_ms
    assert built == [{"rows": 100_000, "width": 512, "mode": "Exact"}]
    assert torch.is_grad_enabled()

    code = f"import latpred; print(latpred.predict('scan', **{FAR}).gpu_time_ms)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert float(done.stdout) == timed.gpu_time_ms


def test_only_misses_are_timed_and_each_once(built):
    inside = FAR | {"rows": 1000}
    frame = pd.DataFrame([FAR, inside, FAR]).assign(op="scan")
    answers = latpred.predict_many(frame, on_miss="measure")
    assert answers["source"].tolist() == ["measured", "model", "measured"] and len(built) == 1
    assert latpred.predict("scan", on_miss="measure", tolerance=0, **inside).source == "measured"


def test_learning_again_learns_from_the_misses_and_replacing_discards_them(built):
    latpred.predict("scan", on_miss="measure", **FAR)
    assert latpred.learn(scan_sweep("cpu"), **SCAN).rows == 41
    assert latpred.learn(scan_sweep("cpu"), **SCAN).rows == 41
    assert latpred.predict("scan", **FAR | {"rows": 50_000}).in_range
    assert latpred.learn(scan_sweep("cpu"), **SCAN, replace=True).rows == 40
    assert latpred.predict("scan", **FAR).source == "model"


def test_a_table_outranks_an_earlier_miss(built):
    latpred.predict("scan", on_miss="measure", **FAR)
    row = pd.DataFrame([FAR]).assign(dtype="fp16", gpu_time_ms=0.4)
    latpred.learn(pd.concat([scan_sweep("cpu"), row]), **SCAN)
    assert latpred.predict("scan", **FAR).gpu_time_ms == 0.4


def test_a_replacement_that_cannot_be_saved_loses_nothing(built, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    timed = latpred.predict("scan", on_miss="measure", **FAR)
    monkeypatch.setattr("numpy.savez_compressed", full_disk)
    with pytest.raises(latpred.LatpredError, match="No space"):
        latpred.learn(scan_sweep("cpu"), **SCAN, replace=True)
    assert latpred.predict("scan", **FAR).gpu_time_ms == timed.gpu_time_ms


def test_a_cpu_and_a_gpu_say_nothing_of_each_other():
    def measure(rows, width, mode):
        values = torch.ones(rows, width)
        return values.sum

    latpred.learn(scan_sweep("H100"), **SCAN, measure=measure)
    small = FAR | {"rows": 8}
    with pytest.raises(MissError, match="learned on GPUs"):
        latpred.predict("scan", **small)
    assert latpred.predict("scan", on_miss="measure", **small).source == "measured"
    if not torch.cuda.is_available():
        elsewhere = latpred.predict("scan", on_miss="measure", **small | {"gpu": "A100"})
        assert elsewhere.notes[-1] == "Not measured: this process has no CUDA device."


def fails():
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("measure", "words"),
    [
        (None, "pass measure= to learn"),
        (lambda **_: fails, "RuntimeError: out of shared memory"),
        (lambda **_: 0.25, "must return a function"),
        (lambda rows, width: fails, "has no parameter mode"),
    ],
)
def test_what_is_not_measured_says_why_and_is_not_stored(measure, words):
    latpred.learn(scan_sweep("cpu").assign(cache="warm"), **SCAN, measure=measure)
    p = latpred.predict("scan", on_miss="measure", cache="warm", **FAR)
    assert p.source == "model" and words in p.notes[-1]
    assert latpred.predict("scan", **FAR).source == "model"


def test_on_a_gpu_it_takes_the_profilers_time_and_only_that_gpus(monkeypatch):
    from collect_fakes import H100, KERNEL_US, fake_cuda
    from latpred.collectors import own_kernels

    fake_cuda([H100], patch=monkeypatch.setattr)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(own_kernels, "_target", own_kernels._target.__wrapped__)
    latpred.learn(scan_sweep(), **SCAN, measure=lambda **_: torch.ones(4).relu)
    timed = latpred.predict("scan", on_miss="measure", **FAR | {"gpu": "H100"})
    assert (timed.source, timed.gpu_time_ms) == ("measured", pytest.approx(KERNEL_US / 1e3))
    other = latpred.predict("scan", on_miss="measure", **FAR | {"gpu": "L4"})
    assert other.source == "model" and "is a H100-SXM, and not a L4" in other.notes[-1]
