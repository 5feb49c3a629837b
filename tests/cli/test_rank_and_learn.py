"""`latpred rank`, `learn` and `ops`, and a learned op in the other commands."""

import json

import pandas as pd
import pytest

import latpred
from own_kernel import CONFIG, CONFIGS, matmul_sweep, scan_ms, scan_sweep

LARGE = ("M=4096", "N=4096", "K=4096", "--gpu", "H100")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan_sweep().to_csv("scan.csv", index=False)


@pytest.fixture
def scan(cli):
    work = ("--flops", "rows * width", "--bytes", "4 * rows * width")
    code, out, err = cli(
        "learn", "scan.csv", "--name", "scan", "--size", "rows", "width", "--config", "mode", *work
    )
    assert code == 0, err
    return out


def test_rank_with_the_usual_configurations(cli):
    code, out, _ = cli("rank", "gemm", *LARGE)
    best = latpred.rank("gemm", gpu="H100", M=4096, N=4096, K=4096).iloc[0]
    assert code == 0 and out.splitlines()[2].split()[:5] == [str(best[name]) for name in CONFIG]
    assert "not been checked" in out


def test_rank_with_a_file_of_them(cli):
    rows = "BLOCK_SIZE_M;BLOCK_SIZE_N;BLOCK_SIZE_K;num_stages\n"
    rows += "32;32;32;2\n512;512;64;3\n128;128;64;3\n"
    with open("configs.csv", "w", encoding="utf-8-sig") as file:  # noqa: PTH123
        file.write(rows)
    ranked = json.loads(cli("rank", "gemm", *LARGE, "--configs", "configs.csv", "--json")[1])
    assert [(row["BLOCK_SIZE_M"], row["fits"]) for row in ranked] == [(128, 1), (32, 1), (512, 0)]
    assert ranked[2]["gpu_time_ms"] is None
    assert "shared memory" in cli("rank", "gemm", *LARGE, "--configs", "configs.csv")[1]
    assert cli("rank", "gemm", *LARGE, "--configs", "configs.csv", "--out", "ranked.csv")[0] == 0
    assert pd.read_csv("ranked.csv")["BLOCK_SIZE_M"].tolist() == [128, 32, 512]
    assert (
        "configs.csv: gemm needs K"
        in cli("rank", "gemm", *LARGE[:2], *LARGE[3:], "--configs", "configs.csv")[2]
    )


@pytest.mark.parametrize(
    "words",
    [
        ("sweep.csv", "--config", *CONFIG, "--name", "mm", "--like", "gemm"),
        ("--name", "mm", "--like", "gemm", f"--config={','.join(CONFIG)}", "sweep.csv"),
        (
            "sweep.csv",
            "--name",
            "mm",
            "--like",
            "gemm",
            *(w for c in CONFIG for w in ("--config", c)),
        ),
    ],
)
def test_the_ways_to_list_columns(cli, words):
    matmul_sweep(10).to_csv("sweep.csv")
    assert json.loads(cli("learn", *words, "--json")[1])["configurations"] == len(CONFIGS)
    [listed] = json.loads(cli("ops", "--json")[1])
    assert listed["fields"][-5:] == CONFIG


def test_a_mistyped_option_is_not_taken_for_a_column(cli):
    code, _, err = cli("learn", "scan.csv", "--name", "scan", "--sizes", "rows")
    assert code == 1 and "no option --sizes" in err


def test_learning_predicting_ranking_listing_and_removing(cli, scan):
    assert "40 timings of 20 shapes" in scan and "baseline" in scan and "90% interval" in scan
    query = ("scan", "rows=3000", "width=1000", "--gpu", "H100")
    answer = json.loads(cli("predict", *query, "mode=Exact", "--json")[1])
    assert answer["gpu_time_ms"] == pytest.approx(scan_ms(3000, 1000, "Exact"), rel=0.1)
    assert "your table" in cli("predict", *query, "mode=Exact", "--explain")[1]
    assert [row["mode"] for row in json.loads(cli("rank", *query, "--json")[1])] == [
        "Fast",
        "Exact",
    ]
    assert "rows width mode" in cli("ops")[1]
    assert "one --gpu at a time" in cli("rank", *query, "--gpu", "L4")[2]
    assert "no learned op 'other'" in cli("ops", "--remove", "scan", "--remove", "other")[2]
    assert cli("ops", "--remove", "scan")[:2] == (0, "Removed scan.\n")
    assert "No op has been learned" in cli("ops")[1]


def test_a_file_of_queries(cli, scan):
    with open("queries.csv", "w") as file:  # noqa: PTH123
        file.write('op,rows,width,mode,numel\nscan,"4,096","2,048",Fast,\nadd,,,,1000\n')
    code, out, err = cli("predict", "--file", "queries.csv", "--gpu", "H100")
    assert code == 0 and "not used" not in err
    assert "rows=4096 width=2048 mode=Fast" in out and "measured" in out


def test_plots(cli, scan):
    pytest.importorskip("matplotlib")
    figure = latpred.plotting.plot_sweep(
        "scan", gpu=["H100", "L4"], rows=[64, 100, 4096], width=512, mode="fast"
    )
    dots = [each.get_offsets().tolist() for each in figure.axes[0].collections[1::2]]
    assert dots == [[[rows, scan_ms(rows, 512)] for rows in (64, 256, 1024, 4096)], []]
    assert "unseen" in figure.axes[0].get_legend().get_texts()[1].get_text()
    fields = ("scan", "width=512", "mode=fast", "--gpu", "H100")
    assert cli("plot", "sweep", *fields, "rows=64:4096")[0] == 0
    assert cli("plot", "sweep", *fields, "rows=64:4096", "--data", "scan.csv")[0] == 0
    assert cli("plot", "roofline", *fields[:3], "rows=64", "add", "numel=8", *fields[3:])[0] == 0
