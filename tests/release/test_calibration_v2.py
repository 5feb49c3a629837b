"""A calibration in format version 2 keeps its answers.

Commit b70bfbf wrote the fixture. It ran `latpred calibrate --gpu L40S` on the model and the made-up
rows of the `v0.1` folder, and then answered the queries.
"""

import json
import shutil
from pathlib import Path

import pytest

import latpred
from release_answers import assert_same_answers, read_lines

FIXTURE = Path(__file__).parent / "calibration_v2"
MODEL = "home/models/model-1"


@pytest.fixture
def stored(released):
    (source,) = FIXTURE.glob("*.json")
    assert json.loads(source.read_text())["format_version"] == 2
    return Path(shutil.copy(source, released / "home" / "calibrations"))


def test_it_gives_the_same_answers(stored):
    supports = {line["answer"]["support"] for line in read_lines(FIXTURE / "answers.jsonl")}
    assert supports == {"calibrated", "unseen"}
    assert_same_answers(latpred.load(MODEL), FIXTURE / "answers.jsonl", rel=1e-6)


def test_calibrating_another_op_rewrites_the_file_and_keeps_those_answers(stored, released, cli):
    assert cli("calibrate", "--gpu", "L40S", "--op", "attention", "--model", MODEL)[0] == 0
    assert json.loads(stored.read_text())["format_version"] > 2
    gemms = [
        each for each in read_lines(FIXTURE / "answers.jsonl") if each["query"]["op"] == "gemm"
    ]
    (released / "gemms.jsonl").write_text("\n".join(map(json.dumps, gemms)))
    assert_same_answers(latpred.load(MODEL), released / "gemms.jsonl", rel=1e-6)
