"""Whatever a user stored with a release opens whole. Only the public API and commands are used."""

import json
from pathlib import Path

import pytest

import latpred
from latpred.core import paths
from release_answers import (
    RELEASES,
    REPORTS,
    answer,
    assert_answers,
    assert_calibrated_alike,
    query_of,
    read_lines,
    with_spec,
)

MODEL = "home/models/model-1"
FIRST, SECOND = RELEASES
# Its one row took 12.5 "ms". 1ba9456 used it with a warning, and now it is quarantined.
IN_MICROSECONDS = "microseconds.csv"

pytestmark = pytest.mark.usefixtures("released")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def only(release):
    return pytest.mark.parametrize("release", [release], ids=[release.name])


@pytest.fixture
def recorded(release):
    return json.loads((release / "reports.json").read_text())


@pytest.fixture
def rows(release):
    """What the release exported, as it is exported today: with no host, and no wrong unit."""
    kept = [row for row in read_lines(release / "rows.jsonl") if row["origin"] != IN_MICROSECONDS]
    for row in kept:
        if row["origin"] == "collect":
            detail = json.loads(row["detail"])
            del detail["device"]["host"], detail["device"]["uuid"]
            row["detail"] = json.dumps(detail)
    return kept


@pytest.fixture
def report(cli):
    def run(*words):
        code, out, err = cli(*words)
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def export(cli, released):
    def run():
        code, _, err = cli("data", "export", "--out", "now.jsonl")
        assert code == 0, err
        return read_lines(released / "now.jsonl")

    return run


def cut_to(old, new):
    """`new` without the keys that a later release added."""
    if isinstance(old, dict):
        return {key: cut_to(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [cut_to(*pair) for pair in zip(old, new, strict=True)]
    return new


def queries(rows, like):
    """In one order, whatever order they were planned in, and with the fields that `like` has."""
    fields = {name for row in like for name in query_of(row)}
    cut = ({k: v for k, v in query_of(row).items() if k in fields} for row in rows)
    return sorted(json.dumps(query, sort_keys=True) for query in cut)


def planned(dry_run):
    (plan,) = dry_run["plans"]
    return plan["shapes"]


def import_of(recorded, file):
    imports = recorded["summary"]["imports"]
    (found,) = (each for each in imports if each["files"][0]["path"].endswith(file))
    return found


def means_another_kernel(release, line):
    """0.1's collector and traces timed fp8 GEMMs on inputs that were fp8 already.

    Those rows became `quantize_input=False`, and the plain query includes the conversion.
    """
    query, measured = line["query"], line["answer"]["source"] == "measured"
    own_timing = query.get("backend") == "torch" and query["gpu"] in ("cpu", "H100-SXM")
    return release == FIRST and measured and own_timing and query.get("dtype") == "fp8"


def is_calibrated(line):
    return line["answer"]["support"] == "calibrated"


def is_the_bundled_models(line):
    """A stored model passes on an op that it has no data for, to whichever model is bundled."""
    if line["answer"]["source"] != "model" or line["query"]["gpu"] == "cpu":
        return False
    notes = latpred.load(MODEL).predict(**with_spec(line["query"])).notes
    return any("this is the bundled model's answer" in note for note in notes)


def lasting_answers(release):
    """All but those that the tests below show to have changed on purpose."""
    return [
        line
        for line in read_lines(release / "answers.jsonl")
        if not means_another_kernel(release, line)
        and not is_calibrated(line)
        and not is_the_bundled_models(line)
        and not (line["query"]["gpu"] == "B200" and line["answer"]["source"] == "measured")
    ]


def test_the_model_and_measurements_give_the_same_answers(release):
    lines = lasting_answers(release)
    assert {line["answer"]["support"] for line in lines} == {"seen", "unseen"}
    assert {line["answer"]["source"] for line in lines} == {"model", "measured"}
    assert_answers(latpred.load(MODEL), lines, rel=1e-6)


@only(SECOND)
def test_what_it_passes_on_gets_todays_bundled_answer(release):
    lines = [e for e in read_lines(release / "answers.jsonl") if not is_calibrated(e)]
    passed_on = [line["query"] for line in lines if is_the_bundled_models(line)]
    assert passed_on and not {query["op"] for query in passed_on} & {"gemm", "attention"}
    for query in passed_on:
        assert answer(latpred.load(MODEL), query) == answer(latpred.load(), query)


def test_the_calibrations_give_like_answers(release):
    lines = filter(is_calibrated, read_lines(release / "answers.jsonl"))
    assert_calibrated_alike(latpred.load(MODEL), lines)


@only(FIRST)
def test_its_own_fp8_timings_answer_on_purpose_only_without_the_conversion(release):
    lines = [e for e in read_lines(release / "answers.jsonl") if means_another_kernel(release, e)]
    assert {line["query"]["gpu"] for line in lines} == {"cpu", "H100-SXM"}
    predictor = latpred.load(MODEL)
    for line in lines:
        if line["query"]["gpu"] == "cpu":
            with pytest.raises(latpred.MissError, match="quantize_input=True"):
                answer(predictor, line["query"])
        else:
            assert answer(predictor, line["query"])["source"] == "model"
    bare = [line | {"query": line["query"] | {"quantize_input": False}} for line in lines]
    assert_answers(predictor, bare, rel=1e-6)


@only(SECOND)
def test_a_wrong_unit_and_an_own_backend_stop_answering_on_purpose(report):
    tiny, large = ({"op": "gemm", "gpu": "B200", "K": 4096} | s for s in ({"M": 1}, {"M": 4096}))
    predictor = latpred.load(MODEL)
    assert predictor.predict(**tiny, N=6144).source == "model"
    assert predictor.predict(**large, N=4096).source == "model"
    assert predictor.predict(**large, N=4096, backend="my_mm").gpu_time_ms == 0.9
    (held,) = (e for e in report(*REPORTS["summary"])["quarantine"] if e["gpu"] == "B200")
    assert held["origin"] == IN_MICROSECONDS and "microseconds" in held["reason"]


def test_the_store_has_every_cell_of_every_row(export, rows):
    assert cut_to(rows, export()) == rows


def test_imports_runs_and_quarantined_rows_are_all_there(report, recorded, release):
    then, now = recorded["summary"], report(*REPORTS["summary"])
    if release == SECOND:
        now["quarantine"] = [e for e in now["quarantine"] if e["origin"] != IN_MICROSECONDS]
        then["rows"], then["quarantined"] = then["rows"] - 1, then["quarantined"] + 1
        next(cell for cell in then["coverage"] if cell["gpu"] == "B200")["rows"] -= 1
    assert cut_to(then, now) == then


def test_the_stored_spec_keeps_its_name_and_figures(report, recorded):
    assert cut_to(recorded["spec"], report(*REPORTS["spec"])) == recorded["spec"]


def test_the_queue_has_its_misses(report, recorded, released):
    then, now = planned(recorded["misses"]), planned(report(*REPORTS["misses"]))
    assert len(now) == len(list(released.glob("home/misses/*.json"))) > 1
    assert queries(now, then) == queries(then, then)


def test_the_sweep_resumes_without_repeating_its_finished_half(report, export, recorded, rows):
    left = planned(recorded["sweep"])
    finished = [row for row in rows if row["gpu"] == "cpu"]
    assert left and finished and len(left + finished) == 12
    outcome = report("collect", "--device", "cpu", "--sweep", "sweep.toml", "--json")
    assert (outcome["measured"], outcome["failed"], outcome["left"]) == (len(left), 0, 0)
    now, then = [row for row in export() if row["gpu"] == "cpu"], finished + left
    assert queries(now, then) == queries(then, then)


@pytest.mark.parametrize("file", ["listed.csv", "trace.json"])
def test_a_file_that_was_imported_is_not_stored_twice(report, export, rows, file):
    again = report("import", file, "--json")
    assert (again["imported"], again["quarantined"]) == (0, 0)
    assert len(export()) == len(rows)


def test_undoing_an_import_removes_its_rows_and_no_others(report, export, recorded, rows):
    trace = import_of(recorded, "trace.json")
    traced = [query_of(row) for row in export() if row["origin"] == "trace.json"]
    assert [answer(latpred.load(MODEL), query)["source"] for query in traced] == ["measured"] * 2

    assert report("import", "--undo", trace["id"], "--json")["undone"]

    assert [answer(latpred.load(MODEL), query)["source"] for query in traced] == ["model"] * 2
    kept = [row for row in rows if row["origin"] != "trace.json"]
    assert cut_to(kept, export()) == kept
    others = [each for each in recorded["summary"]["imports"] if each is not trace]
    assert cut_to(others, report(*REPORTS["summary"])["imports"]) == others


@only(SECOND)
def test_importing_a_file_again_secures_the_rows_that_it_shared(report, recorded):
    monday = import_of(recorded, "monday.csv")["id"]
    warned = report("import", "--undo", monday, "--dry-run", "--json")
    assert warned["kept"] == 0 and "/data/week.csv" in warned["import_again"]
    assert report("import", "week.csv", "--json")["imported"] == 0
    assert report("import", "--undo", monday, "--json")["kept"] == 1
    assert latpred.predict("gemm", gpu="H200", M=4096, N=4096, K=4096).gpu_time_ms == 0.2


@only(SECOND)
def test_an_undo_keeps_what_a_later_file_shared_if_that_is_still_there(report, recorded, cli):
    week, monday = (import_of(recorded, name)["id"] for name in ("week.csv", "monday.csv"))
    record = paths.home() / "imports" / f"{week}.json"
    here = json.dumps(str(Path("week.csv").resolve()))
    record.write_text(record.read_text().replace('"/data/week.csv"', here))
    rows = report(*REPORTS["summary"])["rows"]
    latest = next(i for i in recorded["summary"]["imports"][::-1] if i["id"] != monday)["id"]
    assert report("import", "--undo", monday, "--dry-run", "--json")["kept"] == 1
    assert report("import", "--undo", monday, "--json")["kept"] == 1
    assert latpred.predict("gemm", gpu="H200", M=4096, N=4096, K=4096).gpu_time_ms == 0.2
    assert report(*REPORTS["summary"])["rows"] == rows
    # The file was stored again for that, which is no import of its own.
    assert report("import", "--undo", "--dry-run", "--json")["id"] == latest
    assert cli("import", "--undo", week)[0] == 0
    assert latpred.predict("gemm", gpu="H200", M=4096, N=4096, K=4096).source == "model"


def test_calibrating_one_op_again_keeps_the_answers_of_the_others(report, release):
    asked = (line["query"] for line in read_lines(release / "answers.jsonl") if is_calibrated(line))
    gemms = [query for query in asked if query["op"] == "gemm"]
    before = [{"query": query, "answer": answer(latpred.load(MODEL), query)} for query in gemms]
    fitted = report("calibrate", "--gpu", "L40S", "--op", "attention", "--model", MODEL, "--json")
    assert {each["op"] for each in fitted["corrections"] if each["kept"]} == {"attention"}
    others = [line for line in lasting_answers(release) if line["query"]["op"] != "attention"]
    assert_answers(latpred.load(MODEL), others + before, rel=1e-6)


def test_undoing_an_import_takes_the_calibration_that_came_from_it(report, recorded):
    listed = import_of(recorded, "listed.csv")
    removed = report("import", "--undo", listed["id"], "--json")["calibrations"]
    assert {(each["gpu"], each["op"]) for each in removed} == {
        ("L40S", "gemm"),
        ("L40S", "attention"),
    }
    shape = {"op": "gemm", "M": 500, "N": 4096, "K": 4096}
    supports = [latpred.load(MODEL).predict(**shape, gpu=g).support for g in ("L40S", "lab-card")]
    assert supports == ["unseen", "calibrated"]
