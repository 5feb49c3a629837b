"""`latpred.predict_many`: a table in, the same table out with the answers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latpred
from latpred import LatpredError, MissError, predict_many
from latpred.measurements.store import store

GEMM = {"op": "gemm", "gpu": "H100", "M": 128, "N": 4096, "K": 4096}
ATTENTION = {"op": "attention", "gpu": "H100", "bs": 2, "seq": 256, "n_heads": 32, "head_dim": 128}
CARD = latpred.GpuSpec(id="next", sms=200, mem_bw_gbs=8000, l2_mb=64, fp32_tflops=100)
QUERIES = [
    GEMM,
    ATTENTION | {"seq": 1, "kv_len": 4096, "kv_heads": 8, "kv_dtype": "fp8"},
    GEMM | {"gpu": "t4", "bias": True},
    {"op": "rms_norm", "gpu": "RTX 4090", "rows": 64, "hidden": 4096, "residual": True},
    GEMM | {"N": 50257, "dtype": "half", "backend": "vllm", "cache": "warm"},
    ATTENTION,
    {"op": "add", "gpu": "A100", "numel": 2**38},
    ATTENTION | {"causal": False, "kv_len": 77},
    GEMM | {"gpu": CARD},
    {"op": "all_reduce", "gpu": "H100", "numel": 4096, "gpus": 8},
    GEMM | {"M": 1, "gpu": "NVIDIA H100 80GB HBM3"},
]
TIMES = ["gpu_time_ms", "low_ms", "high_ms"]
ADDED = [*TIMES, "source", "support", "in_range"]


def assert_same_as_one_by_one(answers, queries):
    for row, query in zip(answers.to_dict("records"), queries, strict=True):
        one = latpred.predict(**query).to_dict()
        assert {name: row[name] for name in ADDED} == pytest.approx({n: one[n] for n in ADDED})
        assert list(row.get("notes", one["notes"])) == one["notes"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(QUERIES), min_size=1, max_size=20))
def test_any_mix_in_any_order_equals_single_predictions(queries):
    assert_same_as_one_by_one(predict_many(pd.DataFrame(queries), notes=True), queries)


@pytest.mark.parametrize(
    "index",
    [[7] * 11, list("kjihgfedcba"), pd.MultiIndex.from_arrays([[1] * 11, range(11)])],
    ids=["duplicates", "text", "two levels"],
)
def test_the_index_the_columns_and_the_input_stay_as_they_were(index):
    frame = pd.DataFrame(QUERIES, index).assign(layer="mine")
    before = frame.copy()
    answers = predict_many(frame)
    assert list(answers) == [*before, *ADDED]
    pd.testing.assert_frame_equal(answers[list(before)], before)
    pd.testing.assert_frame_equal(frame, before)
    assert_same_as_one_by_one(answers, QUERIES)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype("category"),
        lambda frame: frame.astype(object).where(frame.notna(), None),
        lambda frame: frame.astype(object).where(frame.notna(), " ").astype(str),
    ],
    ids=["nullable", "arrow", "categories", "None", "text"],
)
def test_any_kind_of_column_and_of_empty_cell(convert):
    queries = [query for query in QUERIES if query["gpu"] is not CARD]
    assert_same_as_one_by_one(predict_many(convert(pd.DataFrame(queries))), queries)


def test_narrow_integers_do_not_overflow():
    frame = pd.DataFrame([GEMM]).astype({"M": np.uint8, "N": np.int16, "K": np.float32})
    assert_same_as_one_by_one(predict_many(frame), [GEMM])


def test_a_long_table_keeps_its_order():
    sizes = np.random.default_rng(0).integers(1, 8192, 70_000)
    answers = predict_many(pd.DataFrame(GEMM | {"M": sizes}))
    sample = answers.iloc[[0, 65_535, 65_536, -1]]
    assert_same_as_one_by_one(sample, [GEMM | {"M": m} for m in sample["M"]])


@pytest.mark.parametrize("notes", [False, True])
def test_a_table_with_no_rows(notes):
    for empty in (pd.DataFrame([GEMM])[:0], pd.DataFrame(columns=["op", "gpu"])):
        answers = predict_many(empty, on_miss="raise", notes=notes)
        assert answers.empty and list(answers) == [*empty, *ADDED, *["notes"] * notes]


def test_a_time_that_came_in_is_kept_and_a_prediction_never_becomes_one():
    frame = pd.DataFrame([GEMM | {"gpu_time_ms": 9.0}, ATTENTION], index=[0, 0])
    once = predict_many(frame)
    for answers in (once, predict_many(once)):
        assert answers["measured_ms"].fillna(0).tolist() == [9, 0]
        assert_same_as_one_by_one(answers, [GEMM, ATTENTION])
    twice = predict_many(predict_many(pd.DataFrame([GEMM])))
    assert twice.reindex(columns=["measured_ms"])["measured_ms"].isna().all()


def test_stored_measurements_answer_their_own_rows():
    store.append(pd.DataFrame([GEMM, QUERIES[1], GEMM | {"gpu": "cpu"}]).assign(gpu_time_ms=7.0))
    queries = [*QUERIES, GEMM | {"gpu": "cpu"}, GEMM | {"cache": "warm"}, GEMM]
    answers = predict_many(pd.DataFrame(queries, index=[3] * len(queries)), notes=True)
    assert np.flatnonzero(answers["source"] == "measured").tolist() == [0, 1, 11, 13]
    assert_same_as_one_by_one(answers, queries)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (GEMM | {"M": 0}, "M=0"),
        (GEMM | {"M": 2.5}, "M=2.5"),
        (GEMM | {"M": 1e18}, "M=1000000000000000000"),
        (GEMM | {"M": np.nan}, "needs M"),
        (GEMM | {"M": "many"}, "M='many'"),
        (GEMM | {"op": "wavelet"}, "Unknown op 'wavelet'"),
        (GEMM | {"gpu": "H1000"}, "Unknown GPU 'H1000'"),
        (GEMM | {"dtype": "int3"}, "Unknown dtype 'int3'"),
        (GEMM | {"gpu": "A100", "dtype": "fp8"}, "no fp8 units"),
        (GEMM | {"backend": "vlm"}, "Unknown backend 'vlm'"),
        (GEMM | {"gpu": "cpu"}, "no model of a cpu"),
        (ATTENTION | {"kv_heads": 5}, "must divide"),
    ],
)
def test_a_bad_row_is_named_by_its_label(bad, words):
    with pytest.raises(LatpredError, match=f"row second: .*{words}"):
        predict_many(pd.DataFrame([GEMM, bad, ATTENTION], ["first", "second", "third"]))


def test_bad_rows_of_different_kinds_are_named_together():
    with pytest.raises(LatpredError, match=r"2 bad rows. row 0: K=-1.*\nrow 2: Unknown GPU"):
        predict_many(pd.DataFrame([GEMM | {"K": -1}, GEMM, GEMM | {"gpu": "Z9"}]))


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ([GEMM], "DataFrame, not list"),
        (pd.DataFrame([GEMM]).drop(columns="gpu"), "no 'gpu' column"),
        (pd.DataFrame([ATTENTION | {"kv_head": 8}]), "Did you mean kv_heads"),
        (pd.DataFrame([GEMM | {"M": [1, 2]}]), "single values"),
    ],
)
def test_a_bad_table_is_refused(table, words):
    with pytest.raises(LatpredError, match=words):
        predict_many(table)


def test_misses_are_named():
    frame = pd.DataFrame([GEMM, GEMM | {"M": 2**24}, GEMM | {"gpu": "MI210"}], list("abc"))
    assert predict_many(frame[:1], on_miss="raise")["in_range"].all()
    with pytest.raises(MissError, match=r"2 missed.* row b, c"):
        predict_many(frame, on_miss="raise")
    with pytest.raises(MissError, match="row a"):
        predict_many(frame[:1], on_miss="raise", tolerance=0)


@pytest.mark.parametrize("column", ["num_kv_heads", "sliding_window", "is_causal", "kv_length"])
def test_another_librarys_name_for_a_field_is_refused(column):
    with pytest.raises(LatpredError, match=f"{column}.*Did you mean"):
        predict_many(pd.DataFrame([ATTENTION | {column: 1}]))


def test_own_columns_survive_and_earlier_notes_do_not():
    first = predict_many(pd.DataFrame([GEMM | {"source": "paper", "notes": "mine"}]), notes=True)
    assert first.loc[0, ["input_source", "input_notes"]].tolist() == ["paper", "mine"]
    again = predict_many(first.assign(M=10**7))
    assert "outside the training range" in again["notes"][0][0]


def test_a_table_keeps_its_attrs_and_the_name_of_its_columns():
    frame = pd.DataFrame([GEMM]).rename_axis(columns="field")
    frame.attrs = {"run": 7}
    answers = predict_many(frame)
    assert (answers.attrs, answers.columns.name) == ({"run": 7}, "field")


def test_an_unused_column_is_noted_though_rank_adds_one_of_its_name():
    [notes] = predict_many(pd.DataFrame([GEMM | {"fits": 1, "waves": 2}]), notes=True)["notes"]
    assert all(any(f"{name} was not used" in note for note in notes) for name in ("fits", "waves"))


def test_a_stated_cache_outranks_weight_copies():
    small = GEMM | {"M": 16}
    rows = [small | {"cache": "cold", "weight_copies": 1}, small | {"cache": "Rotating"}, small]
    assert predict_many(pd.DataFrame(rows))["gpu_time_ms"].nunique() == 1
