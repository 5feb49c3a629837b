"""The notebooks run from top to bottom, with no network and no public data."""

from pathlib import Path

import pandas as pd
import pytest

import latpred

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Run a notebook; return what it printed and how many pictures it showed."""
    for name in ("GPU_FILE", "GPU_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def run(name):
        notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=600, startup_timeout=300)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        pictures = sum("image/png" in output.get("data", {}) for output in outputs)
        return "".join(output.get("text", "") for output in outputs), pictures

    return run


def test_a_first_prediction(execute):
    text, pictures = execute("1_first_prediction")
    expected = latpred.predict(op="gemm", M=1, N=28672, K=8192, gpu="A100")
    assert f"{expected.gpu_time_ms:.3f} ms on A100-SXM4-40GB" in text and pictures == 2


def test_choosing_a_gpu(execute):
    text, pictures = execute("2_choosing_a_gpu")
    assert "fits: True" in text and pictures == 2


def test_your_own_measurements(execute, home):
    text, pictures = execute("3_your_own_measurements")
    assert "source: measured" in text and "5 imported" in text and pictures == 1
    assert not home.exists()


def test_calibrating_on_the_readers_file(execute, tmp_path, monkeypatch):
    # Made up: a card that takes half as long again as the model says.
    shapes = [{"M": 2**m, "N": 2**n, "K": 4096} for m in range(12) for n in range(11, 16)]
    rows = pd.DataFrame(shapes).assign(op="gemm", gpu="L4", dtype="bf16")
    rows["gpu_time_ms"] = 1.5 * latpred.predict_many(rows)["gpu_time_ms"]
    rows.to_csv(tmp_path / "l4.csv", index=False)
    monkeypatch.setenv("GPU_FILE", str(tmp_path / "l4.csv"))
    text, pictures = execute("3_your_own_measurements")
    assert "60 imported" in text and "on L4, calibrated" in text and pictures == 2


def test_whole_steps(execute, tmp_path, monkeypatch):
    monkeypatch.setenv("STEP_FILES", str(tmp_path / "missing"))
    text, pictures = execute("4_whole_steps")
    assert "Predictions alone" in text and "host-bound: True" in text and pictures == 1


def test_your_own_kernel(execute, home):
    pytest.importorskip("triton")
    text, pictures = execute("5_your_own_kernel")
    assert "Learned blocked_mm from 800 timings" in text and "Timing 5 of 16" in text
    assert text.count("), measured") == 2 and pictures == 1 and not home.exists()


def test_training_jobs(execute):
    text, pictures = execute("6_training_jobs")
    assert "fits: True" in text and "Cheapest:" in text and pictures == 1
