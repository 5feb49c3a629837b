"""`latpred train` on small made-up tables: what is learned, what is held out, what is written."""

import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.errors import ModelError
from latpred.fitting.training import command as training
from latpred.fitting.training.holdouts import HoldOut
from latpred.measurements import schema
from latpred.measurements.sources import corpus
from latpred.measurements.sources.base import Rows
from latpred.measurements.store import store
from latpred.predicting.model import model_folder
from made_up import WEIGHTS, gemms, law_ms

ASKED = {"op": "gemm", "gpu": "A40", "dtype": "fp16", "M": 512, "N": 7168, "K": 3072}
ASKED_MS = law_ms("A40", 512, 7168, 3072)
FEW = gemms()[::10]
HEADS = {"op": "attention", "gpu": "H100", "bs": 1, "seq": 64, "head_dim": 128, "gpu_time_ms": 0.02}


@pytest.fixture
def table(tmp_path):
    def write(*parts):
        pd.concat(parts).to_csv(tmp_path / "rows.csv", index=False)
        return tmp_path / "rows.csv"

    return write


@pytest.fixture
def train(cli, table):
    """Train on the given frames alone, or with none on the store. Returns the JSON report."""

    def run(*words):
        frames = [word for word in words if isinstance(word, pd.DataFrame)]
        options = [word for word in words if not isinstance(word, pd.DataFrame)]
        data = ["--data", table(*frames)] if frames else []
        code, out, err = cli("train", "--no-public", "--json", *data, *options)
        assert code == 0, err
        return json.loads(out)

    return run


def trained_rows(report):
    return sum(report["training"]["rows_by_origin"].values())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def held(rows, **names):
    checked = schema.check_measurements(rows.reset_index(drop=True))
    return HoldOut.named(**names).mask(checked["op"][0], checked).tolist()


@pytest.mark.parametrize(("count", "error"), [(1, 1.0), (5, 0.6), (50, 0.2)])
def test_a_tiny_table_gives_a_working_model(train, count, error):
    rows = gemms().sample(count, random_state=0)
    report = train(rows)
    assert trained_rows(report) == count
    predictor = latpred.load(report["out"])
    p = predictor.predict(**ASKED)
    assert p.support == "seen" and 0 < p.low_ms < p.gpu_time_ms < p.high_ms
    assert p.gpu_time_ms == pytest.approx(ASKED_MS, rel=error)
    fitted = predictor.predict_many(rows)
    assert (fitted["gpu_time_ms"] / fitted["measured_ms"]).median() == pytest.approx(1, abs=0.25)
    assert fitted["in_range"].all() and not predictor.predict(**ASKED | {"M": 2**20}).in_range
    assert predictor.predict(**ASKED | {"gpu": "H100"}).support == "unseen"


def test_a_model_of_one_op_lends_to_its_neighbours_and_refuses_the_rest(train):
    sizes = pd.Series([2**20, 2**23, 2**26, 2**29])
    rows = pd.DataFrame({"op": "add", "gpu": "T4", "numel": sizes, "gpu_time_ms": sizes / 4e7})
    predictor = latpred.load(train(rows)["out"])
    own, borrowed = (predictor.predict(op, gpu="T4", numel=2**28) for op in ("add", "mul"))
    assert own.gpu_time_ms == pytest.approx(2**28 / 4e7, rel=0.2)
    assert borrowed.support == "unseen" and "borrows from add" in " ".join(borrowed.notes)
    with pytest.raises(ModelError, match="no data for gemm; it knows add"):
        predictor.predict(**ASKED)


def test_a_model_is_held_out_by_tag_and_scored_beside_the_baseline(cli, table, tmp_path):
    tagged = gemms(weights=[(7168, 3072)], model="Qwen/Qwen2.5-72B-Instruct")
    # Ten times too slow: a model that had seen these rows would not miss them by 90%.
    path = table(gemms(model="Net-7B"), tagged.assign(gpu_time_ms=10 * tagged["gpu_time_ms"]))
    out = tmp_path / "model"
    code, text, _ = cli("train", "--no-public", "--data", path, "--holdout=qwen72b", "--out", out)
    assert code == 0 and "baseline" in text and "A40" in text
    [figures] = json.loads((out / "holdout.json").read_text())
    assert (figures["op"], figures["gpu"], figures["rows"]) == ("gemm", "A40", 5)
    assert figures["mape"] == pytest.approx(90, abs=3)
    # The baseline runs at 80% of the roofline, so it is about half the law.
    assert figures["baseline_mape"] == pytest.approx(95, abs=0.5)


@pytest.mark.parametrize("tp", [1, 2, 4, 8])
def test_a_models_shapes_are_held_out_under_any_tag(tp):
    qwen_72b = [(24576 // tp, 8192), (8192, 8192 // tp), (49152 // tp, 8192), (8192, 24576 // tp)]
    qwen2_72b = [(10240 // tp, 8192), (59136 // tp, 8192), (8192, 29568 // tp)]
    others = [(4096, 59136 // tp), (28672 // tp, 4096)]
    rows = gemms(weights=qwen_72b + qwen2_72b + others, sizes=[3], model="Net-7B")
    assert held(rows, models=["qwen72b"]) == [True] * 7 + [False] * 2
    assert held(rows, models=["llama8b"])[-1]
    heads = [(64 // tp, 64 // tp), (64 // tp, 8 // tp), (64 // tp, 32 // tp)]
    attention = pd.DataFrame([HEADS | {"n_heads": n, "kv_heads": kv} for n, kv in heads])
    assert held(attention, models=["qwen72b"]) == [True, True, False]


def test_a_tag_holds_out_ops_that_have_no_weights():
    rows = pd.DataFrame({"op": "add", "gpu": "T4", "numel": 8, "gpu_time_ms": 0.01}, range(3))
    tagged = rows.assign(model=["Qwen/Qwen-72B", "Qwen/Qwen-7B", None])
    assert held(tagged, models=["qwen72b"]) == [True, False, False]


def test_a_family_is_a_compute_capability():
    rows = gemms(["A100", "A100-80GB", "A30", "A40", "B200", "GB300"], [(64, 64)], [1])
    assert held(rows, gpus=["A100"]) == [True] + [False] * 5
    assert held(rows, families=["A100-PCIE-40GB"]) == [True] * 3 + [False] * 3
    assert held(rows, families=["B300"]) == [False] * 4 + [True] * 2


@pytest.mark.parametrize(
    ("option", "scored"), [("--holdout-gpu", ["A10"]), ("--holdout-family", ["A10", "A40"])]
)
def test_held_out_gpus_are_scored_and_unseen(train, option, scored):
    report = train(gemms(["A10", "A40", "L4"], [(9984, 4608)]), option, "a10")
    assert [(row["gpu"], row["rows"]) for row in report["holdout"]] == [(gpu, 5) for gpu in scored]
    predictor = latpred.load(report["out"])
    for gpu in ("A10", "A40", "L4"):
        assert (predictor.predict(**ASKED | {"gpu": gpu}).support == "unseen") == (gpu in scored)


def test_an_op_whose_every_row_is_held_out_is_priced_by_its_formula(cli, table, tmp_path):
    norm = {"op": "batch_norm", "bs": 64, "channels": 256, "height": 56, "width": 56}
    held_out = pd.DataFrame([norm | {"gpu": "H100", "dtype": "fp16", "gpu_time_ms": 0.9}])
    rows = table(pd.concat([FEW, held_out]))
    options = ("--no-public", "--data", rows, "--holdout-gpu", "H100", "--out", tmp_path / "model")
    code, out, err = cli("train", *options)
    assert code == 0 and "batch_norm" in out and "formulas answer alone" in err
    p = latpred.load(tmp_path / "model").predict(gpu="H100", **norm)
    assert p.support == "unseen" and "this is the formula" in p.notes[0]
    # Two or three passes over 103 MB at 3.35 TB/s; nothing of the held-out 0.9 ms has leaked in.
    assert 0.06 < p.gpu_time_ms < 0.3 and p.high_ms == pytest.approx(2 * p.gpu_time_ms)


def test_held_out_rows_that_nothing_kept_can_price_do_not_go_to_the_bundled_model(train):
    rows = pd.concat([gemms(["L40S"]).assign(dtype="int4"), gemms(["H100"])])
    predictor = latpred.load(train(rows, "--holdout-gpu", "H100")["out"])
    p = predictor.predict(**ASKED | {"gpu": "H100"})
    assert p.support == "unseen" and not any("bundled" in note for note in p.notes)


def test_only_usable_gpu_rows_are_trained_on_and_the_rest_are_counted(train):
    marked = gemms()[1:3].assign(held_out="yes")
    unusable = [FEW[:1].assign(gpu="cpu"), FEW[:1].assign(status="failed", reason="it hung")]
    report = train(FEW, marked, *unusable, FEW[:3].assign(gpu_time_ms=1e-6))
    assert trained_rows(report) == len(FEW)
    assert [row["rows"] for row in report["holdout"]] == [2]
    assert sum(report["training"]["set_aside"].values()) == 1 + 3
    assert report["training"]["skipped"] == {"timed on a cpu": 1}


def test_stored_and_imported_rows_are_trained_on_unless_files_alone_are_asked_for(
    cli, train, table, monkeypatch
):
    store.append(pd.concat([FEW[:2], FEW[:1].assign(gpu="cpu")]).assign(origin="collected"))
    assert cli("import", table(FEW[2:]))[0] == 0
    assert train()["training"]["rows_by_origin"] == {"collected": 2, "rows.csv": 3}

    def origins(public):
        own = training.own_tables([table(FEW.assign(origin="file"))], public, print)
        rows = training.gather_rows(own, public, print).rows
        return set(rows["gemm"]["origin"])

    public = Rows(schema.check_measurements(FEW.assign(origin="public")), Counter())
    monkeypatch.setattr(corpus, "public_tables", lambda *_, **__: (iter([public]), []))
    assert origins(public=True) == {"file", "collected", "rows.csv", "public", "latpred"}
    assert origins(public=False) == {"file"}


def test_stored_measurements_do_not_flatter_the_score(train):
    slow = FEW[:1].assign(M=77, gpu_time_ms=100.0, held_out=True)
    store.append(pd.concat([FEW, slow]))
    assert train()["holdout"][0]["mape"] > 90


def test_a_hold_out_that_removes_nothing_is_noted(cli, table):
    code, _, err = cli("train", "--no-public", "--data", table(FEW), "--holdout", "qwen72b")
    assert code == 0 and "No rows belong to qwen72b" in err


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (FEW.assign(gpu="cpu"), [], "no GPU rows"),
        (FEW[:0], [], "no GPU rows"),
        (FEW.assign(source="model"), [], "prediction"),
        (FEW.assign(low_ms=0.0, high_ms=9.0), [], "prediction"),
        (FEW.assign(M=[1, 1, 0, 1, 1]), [], "rows.csv: 1 bad row. line 4: M=0"),
        (FEW.drop(columns="gpu_time_ms"), [], "no gpu_time_ms"),
        (FEW, ["--holdout-family", "A10"], "remove every row"),
        (FEW, ["--holdout", "qwen27b"], "Did you mean"),
        (FEW, ["--holdout-gpu", "H1000"], "Unknown GPU"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(cli, table, home, rows, options, words):
    code, out, err = cli("train", "--no-public", "--data", table(rows), *options)
    assert (code, out) == (1, "") and words in err
    assert not (home / "models").exists()


def test_the_same_seed_gives_the_same_bytes_in_a_new_folder(train, home):
    rows = gemms(["A40", "L4"], sizes=[1, 64, 4096])
    first, second = (Path(train(rows, "--seed", 7)["out"]) for _ in range(2))
    assert first != second and home in first.parents
    assert contents(first) == contents(second)


def test_training_activates_nothing_and_says_how_to(cli, table, tmp_path, monkeypatch):
    bundled, before = contents(model_folder.bundled_folder()), latpred.predict(**ASKED)
    out = tmp_path / "my model"
    code, text, _ = cli("train", "--no-public", "--data", table(FEW), "--out", out)
    assert code == 0 and f"--model '{out}'" in text and "LATPRED_MODEL" in text
    assert latpred.load().predict(**ASKED) == before
    assert contents(model_folder.bundled_folder()) == bundled

    own = latpred.load(out).predict(**ASKED)
    assert own.gpu_time_ms != before.gpu_time_ms
    command = ["predict", "gemm", *(f"{k}={v}" for k, v in ASKED.items() if k != "op"), "--json"]
    assert json.loads(cli(*command, "--model", out)[1])["gpu_time_ms"] == own.gpu_time_ms
    monkeypatch.setenv("LATPRED_MODEL", str(out))
    assert latpred.predict(**ASKED) == own
    assert json.loads(cli(*command)[1])["gpu_time_ms"] == own.gpu_time_ms


def test_the_bundled_folder_and_other_files_are_never_replaced(cli, table, tmp_path, monkeypatch):
    # A stand-in, so that a fault here cannot cost the real one.
    bundled = tmp_path / "site" / "_trained"
    bundled.mkdir(parents=True)
    monkeypatch.setattr(model_folder, "bundled_folder", lambda: bundled)
    (tmp_path / "link").symlink_to(bundled)
    path = table(FEW)
    for out in (bundled, bundled / "inner", tmp_path / "link", tmp_path, path):
        code, _, err = cli("train", "--no-public", "--data", path, "--out", out)
        assert code == 1 and "--out" in err
    assert not any(bundled.iterdir()) and path.is_file()


def test_a_timers_overhead_is_subtracted_only_where_the_rows_show_one(train):
    sizes = range(1, 41)
    long = gemms(sizes=sizes, weights=WEIGHTS[2:], timer="events")  # the shortest takes 36 us
    assert train(long)["training"]["rows_with_launch_overhead"] == {"subtracted": 0, "left_out": 0}
    tiny = gemms(sizes=sizes, weights=[(64, 64)], timer="events")
    slow = pd.concat([tiny, gemms(sizes=[1024 * size for size in sizes], timer="events")])
    slow["gpu_time_ms"] += 0.02
    counts = train(slow)["training"]["rows_with_launch_overhead"]
    assert counts == {"subtracted": len(slow) - len(tiny), "left_out": len(tiny)}


def test_a_held_out_row_takes_its_unflagged_twins_with_it(train):
    report = train(gemms(), gemms()[:7].assign(held_out=True))
    assert report["training"]["held_out"]["rows"] == 14
    assert trained_rows(report) == len(gemms()) - 7


def test_a_model_that_only_the_table_names_can_be_held_out(train):
    mine, twin = gemms(weights=WEIGHTS[:1], model="my net"), gemms(weights=WEIGHTS[:2])
    report = train(mine, twin, "--holdout", "my net")
    assert report["training"]["held_out"]["rows"] == 10 and trained_rows(report) == 5


def test_a_gpu_is_in_range_only_as_far_as_its_own_rows_reach(train):
    model = latpred.load(train(gemms(["A10"]), gemms(["A40"], sizes=[1]))["out"])
    wide, narrow = (model.predict(**ASKED | {"gpu": gpu}) for gpu in ("A10", "A40"))
    assert wide.in_range and not narrow.in_range
    assert any("M=512 is outside the training range (1 to 1)" in note for note in narrow.notes)


def test_eager_torch_stays_out_of_the_default_for_a_fused_op(train):
    sizes = pd.DataFrame({"op": "silu_mul", "gpu": "A40", "numel": [2**n for n in range(22, 30)]})
    fused = sizes.assign(backend="inductor", gpu_time_ms=sizes["numel"] * 1e-8)
    eager = sizes.assign(backend="torch", gpu_time_ms=sizes["numel"] * 2e-8)
    model = latpred.load(train(fused, eager)["out"])
    asked = {"op": "silu_mul", "gpu": "A40", "numel": 10**8}
    assert model.predict(**asked).gpu_time_ms == pytest.approx(1.0, rel=0.1)
    assert model.predict(**asked, backend="torch").gpu_time_ms == pytest.approx(2.0, rel=0.1)


def test_warm_rows_alone_say_so_of_a_cold_answer(train):
    model = latpred.load(train(gemms(cache="warm"))["out"])
    assert any("warm L2" in note for note in model.predict(**ASKED).notes)
    assert not any("warm L2" in note for note in model.predict(**ASKED, cache="warm").notes)


def test_a_spec_file_in_the_table_is_the_card_that_is_trained(cli, train, table, tmp_path):
    card, figures = tmp_path / "card.json", resolve_gpu("A40").to_dict() | {"mem_bw_gbs": 100}
    card.write_text(json.dumps(figures))
    code, _, err = cli("train", "--no-public", "--data", table(FEW.assign(gpu=str(card))))
    assert code == 1 and "differs from the listed A40" in err
    card.write_text(json.dumps(figures | {"id": "mine", "mem_bw_gbs": 696, "device_names": []}))
    model = latpred.load(train(FEW.assign(gpu=str(card)))["out"])
    assert model.predict(**ASKED | {"gpu": card}).support == "seen"


def test_unused_columns_are_pointed_out_and_microseconds_are_not_trained_on(cli, table):
    rows = FEW.assign(gpu_time_ms=FEW["gpu_time_ms"] * 1e3, remark="x")
    code, _, err = cli("train", "--no-public", "--data", table(rows))
    assert code == 1 and "not stored: remark" in err and "looks like microseconds" in err
    assert f"{len(FEW)} rows were left out: their time is in another unit." in err


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_an_unwritable_out_is_refused_before_any_work(cli, table, command):
    code, _, err = cli(command, "--out", table(FEW) / "sub")
    assert code == 1 and err.count("\n") == 1 and "is a file" in err


def test_one_op_can_be_trained_alone(cli, table, tmp_path):
    relu = {"op": "relu", "gpu": "A40", "dtype": "fp16", "numel": 2**24, "gpu_time_ms": 0.2}
    data = table(pd.concat([FEW, pd.DataFrame([relu])]))
    train = ("train", "--no-public", "--data", data, "--out", tmp_path / "one")
    assert cli(*train, "--op", "relu")[0] == 0
    assert list(model_folder.load(tmp_path / "one").kernel_models) == ["relu.any"]
    code, _, err = cli(*train, "--op", "softmax")
    assert code == 1 and "no softmax rows" in err
