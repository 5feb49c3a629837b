"""What the pictures hold, read back from their axes. The timings here are made up."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import latpred
from latpred.fitting.evaluation.splits import REVEALED, SPLITS
from latpred.measurements.store import store

pytest.importorskip("matplotlib")
plotting = pytest.importorskip("latpred.plotting")

GEMM = {"op": "gemm", "gpu": "H100", "dtype": "bf16", "N": 4096, "K": 4096}
EVALUATION = pd.DataFrame(
    {
        "split": ["shapes"] * 2 + ["family"] * 2,
        "op": "gemm",
        "gpu": ["H100-SXM", "L40S"] * 2,
        "measured_ms": [1.0, 2.0, 1.0, 2.0],
        "gpu_time_ms": [1.1, 1.4, 2.0, 2.0],
        "low_ms": [0.9, 1.0, 0.5, 1.0],
        "high_ms": [1.2, 1.5, 3.0, 3.0],
        "baseline_ms": [0.5, 1.0, 0.5, 1.0],
    }
)


@pytest.fixture
def drawn(cli, tmp_path, monkeypatch):
    """Run `latpred plot`, check that it wrote a PNG, and return the figure's first axes."""
    figures, save = [], plotting.save
    monkeypatch.setattr(plotting, "save", lambda f, path: (figures.append(f), save(f, path)))

    def run(*args):
        code, _, err = cli("plot", *args, "--out", tmp_path / "out.png")
        assert code == 0, err
        assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
        return figures[-1].axes[0]

    return run


def test_a_sweep_shows_predictions_and_only_the_matching_measurements(drawn):
    rows = [{"M": 100}, {"M": 64}, {"M": 7, "K": 512}, {"M": 9, "backend": "triton"}]
    rows += [{"M": 11, "cache": "warm"}, {"M": 13, "status": "quarantined"}, {"M": 9000}]
    store.append(pd.DataFrame([GEMM | row | {"gpu_time_ms": 0.5} for row in rows]))
    axes = drawn("sweep", "gemm", "M=1:4096", "N=4096", "K=4096", "--gpu", "H100")
    band, dots = axes.collections
    assert dots.get_offsets().tolist() == [[100, 0.5], [64, 0.5]]
    line = dict(axes.lines[0].get_xydata())
    expected = latpred.predict(**GEMM, M=1024)
    assert line[1024] == expected.gpu_time_ms and 64 not in line
    assert (min(line), max(line)) == (1, 4096)
    assert {y for x, y in band.get_paths()[0].vertices if x == 1024} == {
        expected.low_ms,
        expected.high_ms,
    }


def test_a_sweep_of_seq_moves_kv_len_with_it(drawn, tmp_path):
    shape = {"op": "attention", "gpu": "H100", "bs": 1, "n_heads": 8, "head_dim": 64}
    rows = [shape | {"seq": 256, "kv_len": n, "gpu_time_ms": n / 1e4} for n in (256, 512)]
    pd.DataFrame(rows).assign(dtype="bf16").to_csv(tmp_path / "mine.csv", index=False)
    fields = ["seq=128,256,512", "bs=1", "n_heads=8", "head_dim=64"]
    axes = drawn("sweep", "attention", *fields, "--gpu", "H100", "--data", tmp_path / "mine.csv")
    assert axes.collections[1].get_offsets().tolist() == [[256, 0.0256]]


def test_the_line_is_dotted_out_of_range(drawn):
    axes = drawn("sweep", "gemm", "M=64,128,16777216", "N=4096", "K=4096", "--gpu", "H100")
    assert np.isnan(axes.lines[1].get_ydata()).tolist() == [False, False, True]


def test_a_roofline_places_kernels_by_intensity_and_rate(drawn):
    kernels = ["gemm", "M=512", "N=4096", "K=4096", "add numel=1000000"]
    axes = drawn("roofline", "--gpu", "H100", *kernels)
    flops, moved = 2 * 512 * 4096**2, 2 * (4096**2 + 2 * 512 * 4096)
    rate = flops / latpred.predict(**GEMM, M=512).gpu_time_ms / 1e9
    assert axes.collections[1].get_offsets()[0].tolist() == pytest.approx([flops / moved, rate])
    assert axes.lines[0].get_xydata()[1].tolist() == pytest.approx([989.4 / 3.352, 989.4])
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["gemm M=512 N=4096 K=4096", "add numel=1000000"]


def test_users_labels_stay_text(tmp_path):
    names = [r"$\bad{$", "_hidden"]
    kernels = pd.DataFrame([GEMM | {"M": 8, "name": name} for name in names])
    figure = plotting.plot_roofline(kernels, gpu="H100")
    plotting.save(figure, tmp_path / "out.svg")
    assert len(figure.axes[0].get_legend().get_texts()) == 2


def test_a_models_bars_add_up_to_its_time(drawn):
    axes = drawn("model", "llama70b", "--gpu", "H100", "--gpu", "B200", "--bs", 16)
    for row, gpu in enumerate(["H100", "B200"]):
        step = latpred.predict_model("llama70b", gpu=gpu, bs=16)
        assert sum(bars[row].get_width() for bars in axes.containers) == pytest.approx(float(step))
        assert list(axes.lines[row].get_xdata()) == [step.low_ms, step.high_ms]
    assert ["does not fit" in text.get_text() for text in axes.texts] == [True, False]


def test_an_evaluation_has_a_panel_for_each_split(drawn, tmp_path):
    EVALUATION.to_parquet(tmp_path / "predictions.parquet")
    axes = drawn("evaluation", tmp_path)
    assert [each.get_title("left") for each in axes.figure.axes] == ["shapes", "family"]
    assert sorted(axes.collections[0].get_offsets().tolist()) == [[1, 1.1], [2, 1.4]]
    for figure in ("MAPE 20.0%", "baseline MAPE 50.0%", "50% in interval", "2 rows"):
        assert figure in axes.texts[0].get_text()
    assert len(drawn("evaluation", tmp_path, "--split", "family").figure.axes) == 1


def test_every_split_of_a_full_evaluation_fits(drawn, tmp_path):
    labels = [*SPLITS, *(f"calibration-{count}" for count in REVEALED)]
    rows = pd.DataFrame({"split": labels, "op": "gemm", "measured_ms": 1.0, "gpu_time_ms": 1.1})
    rows.to_parquet(tmp_path / "predictions.parquet")
    assert [axes.get_title("left") for axes in drawn("evaluation", tmp_path).figure.axes] == labels


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep gemm M=1 N=8 K=8 --gpu H100", "exactly one field"),
        ("sweep gemm M=1:9 N=1:9 K=8 --gpu H100", "exactly one field"),
        ("sweep gemm M=9:1 N=8 K=8 --gpu H100", "must rise"),
        ("sweep gemm M=0:9 N=8 K=8 --gpu H100", "whole number"),
        ("sweep gemm M=1:2000000000:1 N=8 K=8 --gpu H100", "2,000 values"),
        ("sweep gemm m=1:9 N=8 K=8 --gpu H100", "Did you mean M"),
        ("sweep gemm M=1:9 N=8 K=8 --gpu cpu", "no model of a cpu"),
        ("sweep gemm M=1:9 N=8 K=8 --gpu H100 --out a.txt", ".png, .svg or .pdf"),
        ("roofline --gpu H100", "Give either"),
        ("roofline --gpu H100 gemm M=1 N=2", "kernel 1: gemm needs K"),
        ("evaluation .", "latpred evaluate --out"),
        ("evaluation queries.csv", "no measured_ms"),
        ("evaluation run.parquet --split shape", "Did you mean shapes"),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    EVALUATION.to_parquet("run.parquet")
    pd.DataFrame([GEMM]).to_csv("queries.csv", index=False)
    code, _, err = cli("plot", *words.split())
    assert code == 1 and message in err
    assert not list(tmp_path.glob("*.png"))


def test_without_matplotlib_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "latpred.plotting")
    code, _, err = cli("plot", "model", "llama8b", "--gpu", "H100")
    assert code == 1 and "latpred[plot]" in err


def test_plotting_needs_no_import_of_its_own():
    code = "import latpred, sys; assert 'matplotlib' not in sys.modules; latpred.plotting.plot_step"
    subprocess.run([sys.executable, "-c", code], check=True)
