"""Changes that later releases will make. A user's model, calibration and rows must survive each."""

import dataclasses
import json

import pandas as pd
import pytest

import latpred
from latpred import ops
from latpred.core import catalog
from latpred.errors import ModelError
from latpred.fitting.training.kernel_models import fit_model
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.measurements.store import lookup, store
from latpred.ops.attention import Attention
from latpred.ops.base import Constant, Field
from latpred.ops.matmul import Gemm
from latpred.predicting.calibration import storage
from latpred.predicting.model import model_folder
from made_up import gemms

HEADS = {"op": "attention", "bs": 4, "n_heads": 16, "head_dim": 128, "dtype": "fp16"}
GEMM = {"op": "gemm", "M": 100, "N": 3072, "K": 2048, "dtype": "fp16"}
QUERIES = {
    "seen": GEMM | {"gpu": "A40"},
    "calibrated": GEMM | {"gpu": "A10"},
    "measured": GEMM | {"gpu": "A10", "M": 16, "N": 1280, "K": 1536},
    "attention": HEADS | {"gpu": "A40", "seq": 700},
}


@pytest.fixture(scope="module")
def model():
    prompts = [
        HEADS | {"gpu": "A40", "seq": 256 * n, "gpu_time_ms": 0.02 * n * n} for n in range(1, 9)
    ]
    tables = {"gemm": gemms(), "attention": pd.DataFrame(prompts)}
    rows = {op: schema.check_measurements(table) for op, table in tables.items()}
    return fit_model(rows, Settings(intervals=False))


@pytest.fixture
def answers(model, cli, tmp_path):
    """Gives the answers from a user's files, as a new process would read them."""
    model_folder.save(model, tmp_path / "model")
    slow = gemms(("A10",))
    store.append(slow.assign(gpu_time_ms=1.5 * slow["gpu_time_ms"]))
    assert cli("calibrate", "--gpu", "A10", "--model", tmp_path / "model")[0] == 0

    def read(queries=QUERIES):
        lookup.measurements._cached = storage.corrections._cached = None
        predictor = latpred.load(tmp_path / "model")
        return {name: predictor.predict(**query) for name, query in queries.items()}

    before = read()
    assert [before[name].support for name in ("seen", "calibrated")] == ["seen", "calibrated"]
    assert before["measured"].source == "measured"
    return read


def replace_op(monkeypatch, op):
    monkeypatch.setitem(ops.OPS, op.name, op)
    monkeypatch.setitem(ops._BY_SPELLING, op.name, op)
    for field in op.fields:
        monkeypatch.setitem(ops.FIELDS, field.name, field)


def test_a_new_gemm_field(answers, monkeypatch, tmp_path):
    before = answers()

    class Later(Gemm):
        fields = (Field("sparse", "flag", False), *Gemm.fields)

    replace_op(monkeypatch, Later())
    assert answers() == before
    [sparse] = answers({"sparse": QUERIES["seen"] | {"sparse": True}}).values()
    assert sparse.support == "unseen" and "older than the field sparse" in sparse.notes[0]
    table = pd.DataFrame([QUERIES["seen"] | {"sparse": flag} for flag in (True, False)])
    supports = latpred.load(tmp_path / "model").predict_many(table)["support"]
    assert list(supports) == ["unseen", "seen"]


def test_a_new_attention_constant(answers, monkeypatch):
    before = answers()

    class Later(Attention):
        constants = Attention.constants | {"gain": Constant(2.0, 1.0, 4.0, "A new mechanism")}

        def cost(self, xp, s, hw, k):
            cost = super().cost(xp, s, hw, k)
            return cost._replace(time_us=k.gain * cost.time_us)

    replace_op(monkeypatch, Later())
    assert answers() == before


def test_a_renamed_feature(answers, monkeypatch):
    before = answers()

    class Later(Gemm):
        def cost(self, xp, s, hw, k):
            cost = super().cost(xp, s, hw, k)
            return cost._replace(features={f"new_{n}": v for n, v in cost.features.items()})

    replace_op(monkeypatch, Later())
    assert answers() == before


def test_a_corrected_figure_of_a_listed_gpu(answers, monkeypatch):
    before = answers()
    for gpu in ("A40", "A10"):
        spec = catalog.listed_gpus()[gpu]
        corrected = dataclasses.replace(spec, mem_bw_gbs=1.02 * spec.mem_bw_gbs)
        monkeypatch.setitem(catalog.listed_gpus(), gpu, corrected)
        for key in [key for key, named in catalog._by_name().items() if named is spec]:
            monkeypatch.setitem(catalog._by_name(), key, corrected)
    after = answers()
    assert all(after[name] == before[name] for name in ("seen", "measured", "attention"))
    assert after["calibrated"].support == "calibrated"
    assert float(after["calibrated"]) == pytest.approx(float(before["calibrated"]), rel=0.02)


def test_a_damaged_head_fails_only_its_own_queries(model, tmp_path):
    model_folder.save(model, tmp_path / "model")
    (tmp_path / "model" / "attention.16bit.zip").write_bytes(b"")
    predictor = latpred.load(tmp_path / "model")
    assert predictor.predict(**QUERIES["seen"]).support == "seen"
    with pytest.raises(ModelError, match=r"attention\.16bit\.zip is damaged"):
        predictor.predict(**QUERIES["attention"])


def test_a_tree_input_that_the_formula_lacks_is_an_error(model):
    head = model.kernel_models["gemm.16bit"]
    renamed = dataclasses.replace(head, inputs=["gone", *head.inputs[1:]])
    with pytest.raises(ModelError, match="lacks the tree input gone"):
        latpred.Predictor(model_folder.Model({head.name: renamed}, {})).predict(**QUERIES["seen"])


def test_an_op_newer_than_the_model_is_answered_by_the_bundled_one(model):
    older = dataclasses.replace(model, ops=["gemm", "attention"])
    asked = {"op": "silu", "numel": 10**6, "gpu": "H100"}
    p = latpred.Predictor(older).predict(**asked)
    assert p.gpu_time_ms == latpred.predict(**asked).gpu_time_ms and "bundled" in p.notes[0]
    with pytest.raises(ModelError, match="no data for silu"):
        latpred.Predictor(model).predict(**asked)


def test_a_calibration_names_its_fields(answers):
    [correction] = json.loads(storage.path_of("A10").read_text())["corrections"]
    assert {"M", "N", "K", "layout"} <= correction["points"][0]["shape"].keys()
