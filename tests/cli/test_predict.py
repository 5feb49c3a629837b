"""`latpred predict`, for one query and for a file of them."""

import csv
import json

import pandas as pd
import pytest

import latpred
from latpred.measurements import tables
from latpred.measurements.store import store
from latpred.ops import OPS

EXAMPLE = ["predict", "gemm", "M=1", "N=28672", "K=8192"]
GEMM = {"op": "gemm", "gpu": "A100", "M": 1, "N": 28672, "K": 8192}
NORM = {"op": "rms_norm", "gpu": "RTX4090", "rows": 2048, "hidden": 4096, "residual": True}
SHAPES = """op,gpu,M,N,K,rows,hidden,residual
gemm,A100,1,28672,8192,,,
rms_norm,RTX4090,,,,2048,4096,true
"""


def expected_ms(*queries):
    return pytest.approx([latpred.predict(**query).gpu_time_ms for query in queries])


@pytest.fixture
def file(tmp_path):
    def write(content=SHAPES):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_the_example_shows_the_time_the_interval_and_the_variant(cli):
    code, out, err = cli(*EXAMPLE, "--gpu", "A100")
    assert (code, err) == (0, "")
    assert float(out.split()[0]) == pytest.approx(latpred.predict(**GEMM).gpu_time_ms, rel=1e-3)
    assert "90% interval" in out
    assert "A100 means A100-SXM4-40GB" in out and "A100-SXM4-80GB" in out
    assert "means" not in cli(*EXAMPLE, "--gpu", "A100-SXM4-40GB")[1]


def test_json_is_the_prediction_and_the_options_reach_it(cli):
    options = {"gpu": "H100", "dtype": "fp8", "backend": "vllm", "cache": "warm"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    code, out, _ = cli(*EXAMPLE, "bias=true", *flags, "--json")
    p = latpred.predict(**GEMM | options, bias=True)
    assert (code, json.loads(out)) == (0, p.to_dict() | {"tile": list(p.tile)})


def test_a_spec_file_as_the_gpu(cli, tmp_path):
    spec = "id = 'next'\nsms = 200\nmem_bw_gbs = 8000\nl2_mb = 64\nfp32_tflops = 100\n"
    (tmp_path / "next.toml").write_text(spec)
    code, out, _ = cli(*EXAMPLE, "--gpu", tmp_path / "next.toml")
    assert code == 0 and "fp32 on next" in out


def test_a_measurement_and_an_extrapolation_say_what_they_are(cli):
    store.append(pd.DataFrame([GEMM | {"gpu_time_ms": 0.5}]))
    out = cli(*EXAMPLE, "--gpu", "A100")[1]
    assert out.startswith("0.5000 ms") and "measured" in out and "90%" not in out
    assert "OUT OF range" in cli("predict", "gemm", "M=1e8", "N=64", "K=64", "--gpu", "A100")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Give either an op"),
        ("gemm M=1 N=8 K=8", "--gpu H100"),
        ("gemm M=0 N=8 K=8 --gpu T4", "M='0' must be a whole number"),
        ("gemm M=1 N=8 --gpu T4", "needs K"),
        ("gemm 1 8 8 --gpu T4", "not FIELD=VALUE"),
        ("gemm M=1 M=2 N=8 K=8 --gpu T4", "given twice"),
        ("gemm M=1 N=8 K=8 gpu=L4 --gpu T4", "Give it once"),
        ("gemm M=1 N=8 K=8 on_miss=raise --gpu T4", "not a size"),
        ("gem M=1 N=8 K=8 --gpu T4", "Did you mean gemm"),
        ("gemm M=1 N=8 K=8 --gpu H1000 --json", "Did you mean H100"),
        ("gemm M=1 N=8 K=8 --gpu T4 --dtype bf16", "no bf16 units"),
        ("gemm M=1 N=8 K=8 --gpu T4 --backend vlm", "Did you mean vllm"),
        ("gemm M=1 N=8 K=8 --gpu T4 --model nowhere", "nowhere"),
        ("gemm M=1 N=8 K=8 --gpu T4 --out a.csv", "--file"),
        ("--file nowhere.csv", "nowhere.csv"),
        ("--file nowhere.csv --out a.xlsx", "End it in .csv"),
    ],
)
def test_an_error_is_a_line_or_two(cli, words, cause):
    code, out, err = cli("predict", *words.split())
    assert (code, out) == (1, "")
    assert err.startswith("Error: ") and cause in err and len(err.splitlines()) <= 2


def test_help_lists_every_op(cli):
    code, out, _ = cli("predict", "--help")
    assert code == 0 and all(f"{name}:" in out for name in OPS)


def test_a_file_prints_a_table_with_the_variant(cli, file):
    code, out, _ = cli("predict", "--file", file())
    assert code == 0
    assert out.index("M=1 N=28672 K=8192") < out.index("rows=2048 hidden=4096")
    assert out.count("A100 means A100-SXM4-40GB") == 1


@pytest.mark.parametrize(
    "content",
    [
        SHAPES,
        SHAPES.replace("\n", "\r\n").encode("utf-8-sig"),
        SHAPES.replace(",", "\t").encode("utf-16"),
        "My shapes\n\n" + SHAPES.replace(",", ";").replace("true", "TRUE") + ";;;;;;;\n",
        SHAPES.replace("op,gpu", " Op , GPU ").replace("28672", '"28,672"').replace("96", "96.0"),
        "".join(f"{json.dumps(query)}\n" for query in (GEMM, NORM)),
    ],
    ids=["clean", "excel", "utf-16", "title and semicolons", "typed", "json lines"],
)
def test_a_file_as_people_save_it(cli, file, content):
    code, out, _ = cli("predict", "--file", file(content), "--json")
    assert code == 0
    assert [row["gpu_time_ms"] for row in json.loads(out)] == expected_ms(GEMM, NORM)


def test_options_fill_only_empty_cells(cli, file):
    path = file("op,gpu,M,N,K\ngemm,,1,28672,8192\ngemm,A100,1,28672,8192\n")
    rows = json.loads(cli("predict", "--file", path, "--gpu", "T4", "--dtype", "fp16", "--json")[1])
    expected = expected_ms(GEMM | {"gpu": "T4"}, GEMM | {"dtype": "fp16"})
    assert [row["gpu_time_ms"] for row in rows] == expected


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
def test_the_output_can_be_asked_again_but_not_imported(cli, file, tmp_path, suffix):
    path = tmp_path / f"answers{suffix}"
    for source in (file(), path):
        code, out, err = cli("predict", "--file", source, "--out", path)
        assert (code, out) == (0, "") and "A100-SXM4-40GB" in err
        answers = tables.read_table(path)
        assert list(answers["gpu_time_ms"]) == expected_ms(GEMM, NORM)
        assert not [name for name in answers if name.startswith("input_")]
    code, _, err = cli("import", path)
    assert code == 1 and "prediction" in err


def test_the_users_own_columns_survive(cli, file):
    path = file("op,gpu,numel,gpu_time_ms,notes,source\nadd,T4,8,0.5,ask Ada,a slide\n")
    [row] = json.loads(cli("predict", "--file", path, "--json")[1])
    kept = {"measured_ms": 0.5, "input_notes": "ask Ada", "input_source": "a slide"}
    assert row.items() >= (kept | {"source": "model"}).items()


def test_a_bad_row_is_named_by_its_line_and_nothing_is_written(cli, file, tmp_path):
    path, out = file("A title\n\n" + SHAPES.replace("2048", "-3")), tmp_path / "answers.csv"
    code, _, err = cli("predict", "--file", path, "--out", out)
    assert code == 1 and "shapes.csv" in err and "line 5: rows=-3" in err
    assert not out.exists()


def test_a_file_with_only_a_header(cli, file, tmp_path):
    path, out = file("op,gpu,M,N,K\n"), tmp_path / "answers.csv"
    assert cli("predict", "--file", path)[0] == 0
    assert cli("predict", "--file", path, "--out", out, "--json")[:2] == (0, "[]\n")
    assert "gpu_time_ms" in out.read_text()


def test_a_long_table_is_cut_short_only_on_screen(cli, file):
    path = file("op,gpu,numel\n" + "".join(f"add,T4,{n}\n" for n in range(1, 206)))
    assert "5 more rows" in cli("predict", "--file", path)[1]
    assert len(json.loads(cli("predict", "--file", path, "--json")[1])) == 205


def test_text_is_run_by_neither_a_spreadsheet_nor_a_terminal(cli, file, tmp_path):
    out = tmp_path / "answers.csv"
    cli("predict", "--file", file("op,gpu,numel,@label\nadd,T4,8,=1+1\n"), "--out", out)
    [row] = csv.DictReader(out.read_text().splitlines())
    assert row["'@label"] == "'=1+1"
    err = cli("predict", "add", "numel=8", "--gpu", "\x1b[2J[bold]Z9.toml")[2]
    assert "\x1b" not in err and "[bold]Z9" in err


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_last_row_with_another_separator_is_no_footnote(cli, tmp_path, separator):
    row = separator.join(["gemm", "A100", "2", "64", "64"])
    (tmp_path / "q.csv").write_text(f"op,gpu,M,N,K\ngemm,A100,1,64,64\n{row}\n")
    code, _, err = cli("predict", "--file", tmp_path / "q.csv")
    assert code == 1 and "line 3" in err and "Separate them with ','" in err


def test_text_below_the_table_is_pointed_out(cli, tmp_path):
    (tmp_path / "q.csv").write_text(SHAPES + "Timed by the team\n")
    code, _, err = cli("predict", "--file", tmp_path / "q.csv")
    assert code == 0 and "from line 4 on is not part of the table" in err


def test_no_measurements_asks_the_model(cli):
    store.append(pd.DataFrame([GEMM | {"gpu_time_ms": 0.35}]))
    answers = (cli(*EXAMPLE, "--gpu=A100", "--json", *more) for more in ([], ["--no-measurements"]))
    assert [json.loads(out)["source"] for _, out, _ in answers] == ["measured", "model"]


def test_a_column_that_changes_nothing_is_named(cli, file):
    _, out, err = cli("predict", "--file", file("op,gpu,bs,M,N,K\ngemm,H100,64,512,512,512\n"))
    assert "column bs was not used in 1 row: gemm" in err and "bs=64" not in out
    err = cli("predict", "--file", file("op,gpu,precision,numel\nadd,H100,fp32,4096\n"))[2]
    assert "column precision was not used" in err and "name it dtype" in err
    assert cli("predict", "--file", file())[2] == ""


def test_an_option_that_the_file_overrules_is_warned_of(cli, file):
    err = cli("predict", "--file", file("op,gpu,numel\nadd,T4,8\n"), "--gpu", "L4")[2]
    assert "--gpu L4 changed nothing" in err
    err = cli("predict", "--file", file("op,gpu,numel\nadd,T4,8\nadd,,8\n"), "--gpu", "L4")[2]
    assert "changed only 1 of the rows" in err
