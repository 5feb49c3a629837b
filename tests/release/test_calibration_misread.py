"""An older calibration follows its rows, where they are now known to have timed something else."""

import json
import shutil
from pathlib import Path

import pytest

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.predicting.calibration import storage as calibrations

SWEEP = {"op": "gemm", "gpu": "H100"} | dict.fromkeys("MNK", 4096)  # an autotuner's
LOOP = {"op": "gemm", "gpu": "A100", "M": 1, "N": 4096, "K": 4096}  # stays in L2


@pytest.fixture(autouse=True)
def stored(home):
    shutil.copytree(Path(__file__).parent / "misread", home)


def force_as_version_3(query, time_us):
    point = {"dtype": "bf16", "backend": None, "cache": "cold", "weight_copies": 0}
    point |= {"shape": {name: query[name] for name in "MNK"}, "time_us": time_us}
    spec = resolve_gpu(query["gpu"])
    corrections = [{"op": "gemm", "forced": True, "points": [point]}]
    path = calibrations.path_of(spec.id)
    path.parent.mkdir()
    path.write_text(
        json.dumps({"format_version": 3, "gpu": spec.to_dict(), "corrections": corrections})
    )


@pytest.mark.parametrize(("query", "time_us"), [(SWEEP, 780), (LOOP, 11)])
def test_it_leaves_the_default_alone_before_and_after_an_undo(cli, home, query, time_us):
    before = latpred.predict(**query)
    force_as_version_3(query, time_us)
    assert latpred.predict(**query) == before
    for record in list((home / "imports").glob("*.json")):
        assert cli("import", "--undo", record.stem)[0] == 0
    assert latpred.predict(**query) == before and not calibrations.read_all()


def test_a_warm_loop_corrects_warm_queries():
    force_as_version_3(LOOP, 11)
    assert latpred.predict(**LOOP | {"M": 2}, cache="warm").notes[0].startswith("Calibrated on 1 ")
