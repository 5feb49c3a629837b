"""A trained folder is written whole or not at all, and a damaged one is named."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import latpred
from latpred.errors import ModelError
from latpred.fitting.training import command as training
from latpred.fitting.training.holdouts import HoldOut
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.measurements.sources import corpus
from latpred.measurements.sources.base import Rows
from latpred.predicting.model import model_folder
from made_up import gemms

ASKED = {"op": "gemm", "gpu": "A40", "M": 8, "N": 2048, "K": 2048}
COMMAND = ["predict", "gemm", "M=8", "N=2048", "K=2048", "--gpu", "A40"]


@pytest.fixture(scope="module")
def model():
    rows = corpus.gather([Rows(schema.check_measurements(gemms()[::7]), Counter())])
    return training.train(rows, HoldOut(), Settings()).model


@pytest.fixture
def folder(model, tmp_path):
    model_folder.save(model, tmp_path / "models" / "mine")
    return tmp_path / "models" / "mine"


def contents(folder):
    return {
        path.relative_to(folder): path.is_dir() or path.read_bytes() for path in folder.rglob("*")
    }


def test_a_moved_folder_answers_as_the_model_in_memory_did(model, folder, tmp_path):
    predictor = latpred.load(str(folder.rename(tmp_path / "moved")))
    shutil.rmtree(tmp_path / "moved")
    assert predictor.predict(**ASKED) == latpred.Predictor(model).predict(**ASKED)


def flip_a_bit(content):
    at = len(content) // 2
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "missing": None,
    "empty": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "one bit": flip_a_bit,
    "a pointer to large file storage": lambda content: b"version 1\noid sha256:0\nsize 1\n",
    "other json": lambda content: b'{"name": "an app"}',
    "a list": lambda content: b"[1, 2]",
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=list(DAMAGE))
def test_damage_to_any_file_is_named_with_the_fix(folder, damage):
    files = list(folder.iterdir())
    assert len(files) > 1
    for path in files:
        whole = path.read_bytes()
        path.write_bytes(damage(whole)) if damage else path.unlink()
        with pytest.raises(ModelError, match=f"{path.name}.*Train it again"):
            latpred.load(folder)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("step", "fix"), [(1, "Upgrade latpred"), (-model_folder.FORMAT_VERSION, "Train it again")]
)
def test_another_format_version_is_refused(folder, step, fix):
    path, version = folder / model_folder.MANIFEST, model_folder.FORMAT_VERSION + step
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))
    with pytest.raises(ModelError, match=f"version {version}.*{fix}"):
        latpred.load(folder)


def test_a_missing_model_never_falls_back_to_the_bundled_one(cli, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    for path in (tmp_path / "nowhere", tmp_path, tmp_path / "a file"):
        monkeypatch.setenv("LATPRED_MODEL", str(path))
        with pytest.raises(ModelError, match=path.name):
            latpred.predict(**ASKED)
        code, out, err = cli(*COMMAND)
        assert (code, out) == (1, "") and len(err.splitlines()) == 1 and "LATPRED_MODEL" in err


def test_a_named_folder_wins_over_the_setting(folder, cli, monkeypatch):
    monkeypatch.setenv("LATPRED_MODEL", str(folder / "nowhere"))
    assert cli(*COMMAND, "--model", folder)[0] == 0


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("step", ["write_bytes", "write_text", "rename"])
@pytest.mark.parametrize("name", ["mine", "new"], ids=["replacing", "new"])
def test_an_interrupted_save_changes_nothing(model, folder, monkeypatch, name, step, fault):
    before, real, target = contents(folder.parent), getattr(Path, step), folder.with_name(name)

    def interrupted(path, argument, *rest, **options):
        if step == "rename" and argument != target:
            return real(path, argument)
        monkeypatch.setattr(Path, step, real)
        raise fault

    monkeypatch.setattr(Path, step, interrupted)
    with pytest.raises(ModelError if isinstance(fault, OSError) else KeyboardInterrupt):
        model_folder.save(model, target)
    assert contents(folder.parent) == before


def test_a_model_is_replaced_but_not_with_other_files_in_its_folder(model, folder):
    before = contents(folder.parent)
    (folder / "holdout.json").write_text("[]")
    model_folder.save(model, folder)
    assert contents(folder.parent) == before
    (folder / "thesis.tex").write_text("mine")
    with pytest.raises(ModelError, match="not a model's"):
        model_folder.save(model, folder)
    assert (folder / "thesis.tex").read_text() == "mine"


def test_a_manifest_is_checked_by_its_figures_whatever_its_layout(folder):
    path = folder / model_folder.MANIFEST
    written = path.read_text()
    path.write_text(json.dumps(json.loads(written), indent=1))
    assert latpred.load(folder).predict(**ASKED).gpu_time_ms > 0
    path.write_text(written.replace('"rows":', '"rows":1', 1))
    with pytest.raises(ModelError, match="checksum"):
        latpred.load(folder)
