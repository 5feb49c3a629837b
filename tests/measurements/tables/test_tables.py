import codecs
import csv
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from import_samples import PLAIN, as_csv, save
from latpred import LatpredError
from latpred.measurements import tables
from latpred.measurements.tables import files, json_text, numbers

ROWS = list(csv.reader(PLAIN.splitlines()))


def numbers_as(write):
    def cell(text):
        return write(f"{float(text):,.10g}") if text[:1].isdigit() else text

    return [[cell(text) for text in row] for row in ROWS]


GERMAN = str.maketrans(",.", ".,")
SAVED = {
    "utf-8 mark": codecs.BOM_UTF8 + PLAIN.encode(),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16, big end first": codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
    "utf-32": PLAIN.encode("utf-32"),
    "windows": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r"),
    "decomposed accents": PLAIN.replace("é", "e\u0301"),
    "gzip": gzip.compress(PLAIN.encode(), mtime=0),
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "thousands commas": as_csv(numbers_as(str)),
    "thousands points": as_csv(numbers_as(lambda t: t.translate(GERMAN)), delimiter=";"),
    "thousands spaces": as_csv(numbers_as(lambda t: t.replace(",", "\u202f"))),
    "spaces after commas": PLAIN.replace(",", ", "),
    "header in words": PLAIN.replace("gpu_time_ms", "GPU Time (ms)").replace("op,", " OP ,", 1),
    "title": "GPU op timings\nResults: op, gpu and more\nsep=,\n\n" + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n\n,,,\n"),
    "footer": PLAIN + "\nExported on Monday\n",
    "fence": f"```csv\n{PLAIN}```",
    "markdown": "".join(f"| {' | '.join(r)} |\n" for r in [ROWS[0], ["---"] * 11, *ROWS[1:]]),
    "joined": "\n".join(",".join(row) for row in [*ROWS[:3], ROWS[0], *ROWS[3:]]),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_saved_table_reads_as_the_clean_one(tmp_path, saved):
    frame = tables.read_table(save(tmp_path, SAVED[saved]))
    assert frame["gpu_time_ms"].tolist() == [0.3512, 0.215, 1.234, 2345.678]
    assert frame["N"].dropna().tolist() == [28672, 4096, 65536]
    assert frame["model"].dropna().tolist() == ["Llama 3", "café"]
    assert list(frame) == ROWS[0]


def test_the_index_is_the_line_and_other_columns_stay_text(tmp_path):
    text = 'Title\n\nop,gpu,numel,Job ID\nadd,T4,8,"0\n07"\n\nmul,T4,9,008\n'
    frame = tables.read_table(save(tmp_path, text))
    assert frame["Job ID"].to_dict() == {4: "0\n07", 7: "008"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('op,gpu,numel,gpu_time_ms\nadd,T4,8,"1,234"\n', "line 2.*ambiguous: 1234 or 1.234"),
        ("op;gpu;numel\nadd;T4;4.000\n", "line 2.*ambiguous"),
        ("op,gpu,numel,gpu_time_ms\nadd,T4,8,0,5\n", "line 2: it has 5 cells"),
        ("op,gpu,numel,gpu_time_ms\nadd,T4,8,0.5\nadd,T", "line 3.*cut off"),
        ("op,gpu,numel\nadd,T4,8\nad", "line 3.*cut off"),
        ('op,gpu,numel\nadd,"T4,8\nadd,T4,8\n', "line 2.*quote"),
        ("op,gpu,numel\nadd,T4,8\nsome words here\nadd,T4,8\n", "line 3: it is not a row"),
        ("op,gpu,numel,NUMEL\nadd,T4,8,9\n", "two columns named 'numel'"),
        ('{"op": "add"}\n{"op": "add", "gp', "line 2.*cut off"),
        ('{"op": "add"}\n{"op": add}\n{"op": "add"}\n', "line 2: bad JSON"),
        ('{"op": "add"}\n"op": "add"}\n', "line 2: expected a JSON object"),
        ('{"op": ' + "[" * 70 + "]" * 70 + "}", "nested deeper than the limit of 64"),
        ("[" * 500_000, "nested deeper"),
        ('{"M": ' + "1" * 9000 + "}", "thousands of digits"),
        ("\n\nDear all,\n", "line 3: no header"),
        (" \n", "empty"),
        (b"PK\x03\x04" + bytes(50), "workbook"),
        (bytes(range(256)), "binary"),
        (PLAIN.encode("utf-16-be"), "UTF-16 with no byte-order mark"),
        (b"PAR1 and no more", "Parquet is damaged"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-20], r"line \d: the gzip data is cut off"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_names_itself_the_line_and_the_cause(tmp_path, text, words):
    with pytest.raises(LatpredError, match=f"file.txt.*{words}"):
        tables.read_table(save(tmp_path, text))


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(LatpredError, match="No such file"):
        tables.read_table(tmp_path / "absent.csv")
    with pytest.raises(LatpredError, match="folder"):
        tables.read_table(tmp_path)


def test_the_size_limit_counts_every_member_of_a_gzip(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100_000)
    with pytest.raises(LatpredError, match="unpacks to more than the limit"):
        tables.read_table(save(tmp_path, gzip.compress(b" " * 60_000, mtime=0) * 2))


def test_a_file_over_two_gigabytes_is_refused_unread(tmp_path):
    path = save(tmp_path, PLAIN)
    with path.open("r+b") as sparse:
        sparse.truncate(files.MAX_BYTES + 1)
    with pytest.raises(LatpredError, match="limit of 2 GB"):
        tables.read_table(path)


@given(st.integers(0, 10**12), st.integers(0, 99), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_grouping_reads_back(whole, cents, marks):
    text = f"{whole:,}.{cents:02}".translate(str.maketrans(",.", marks))
    assert numbers.parse(text) == float(f"{whole}.{cents:02}")
    assert numbers.decimal_marks([text]) == {marks[1]}


@pytest.mark.parametrize("text", ["1,2,3", "1.2.3", "12,34.5", "1_000", "0x10", "1e", ","])
def test_what_is_no_number_is_not_read_as_one(text):
    assert numbers.parse(text) is None


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


class Trickle(io.StringIO):
    def read(self, size):
        return super().read(3)


@given(st.lists(JSON, max_size=5), st.sampled_from([None, 1]))
def test_json_reads_the_same_wherever_its_chunks_end(values, indent):
    text = json.dumps(values, indent=indent)
    stream = json_text.JsonStream("file", Trickle(text))
    assert [stream.value() for _ in stream.items()] == values
    assert stream.line == text.count("\n") + 1


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
@given(
    label=st.text("'=+-@\"#,;|é{ a1\n", min_size=1).map(str.strip).filter(bool),
    time_ms=st.floats(1e-6, 1e6),
)
def test_what_is_written_reads_back(tmp_path_factory, suffix, label, time_ms):
    path = tmp_path_factory.getbasetemp() / f"written{suffix}"
    row = {"op": "add", "gpu": "T4", "numel": 2**40, "gpu_time_ms": time_ms, "model": label}
    tables.write_table(pd.DataFrame([row]), path)
    assert tables.read_table(path).to_dict("records") == [row]


def test_a_spreadsheet_runs_no_formula(tmp_path):
    tables.write_table(pd.DataFrame({"=name": ["=1+1", "@x", "-5"]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ["'=name", "'=1+1", "'@x", "-5"]


def test_an_unknown_suffix_is_not_written(tmp_path):
    with pytest.raises(LatpredError, match=r"\.csv"):
        tables.write_table(pd.DataFrame(), tmp_path / "out.xlsx")
    assert not (tmp_path / "out.xlsx").exists()
