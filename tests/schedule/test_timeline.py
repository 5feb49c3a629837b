"""`--timeline`: what the file holds, and that nothing takes it for a measurement."""

import dataclasses
import gzip
import itertools
import json
import os
import pickle

import pytest

import latpred
from import_samples import Trace, mm, save
from latpred import LatpredError
from served_steps import TINY


def tracks(path):
    """Each (process, stream)'s slices."""
    data = path.read_bytes()
    events = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    found = {}
    for event in (event for event in events if event["ph"] == "X"):
        track = names[event["pid"], None], names[event["pid"], event["tid"]]
        found.setdefault(track, []).append(event)
    for slices in found.values():
        assert all(end_us(a) <= b["ts"] + 1e-6 for a, b in itertools.pairwise(slices))
    return found


def end_us(event):
    return event["ts"] + event["dur"]


def every(found):
    return sorted((event for slices in found.values() for event in slices), key=lambda e: e["ts"])


def test_a_served_step_has_every_call_with_its_collectives_on_their_own_stream(tmp_path, cli):
    path = tmp_path / "step.json"
    code, out, _ = cli("model", "llama8b", "--gpu", "H100", "--tp", 2, "--timeline", path, "--json")
    result, found = json.loads(out), tracks(path)
    assert code == 0
    assert {stream for _, stream in found} == {"compute", "communication"}
    assert len(found["H100-SXM (predicted)", "communication"]) == 2 * 32 + 2
    assert len(every(found)) == sum(op["count"] for op in result["ops"])
    assert end_us(every(found)[-1]) / 1e3 == pytest.approx(result["gpu_time_ms"], abs=1e-5)
    assert every(found)[3]["args"]["shape"] == "M=1 N=3072 K=4096"


def test_layers_come_in_the_models_order(tmp_path):
    latpred.predict_model("gpt-oss-20b", "H100").write_timeline(tmp_path / "a.json.gz")
    names = [
        e["name"] for e in every(tracks(tmp_path / "a.json.gz")) if e["args"]["op"] == "attention"
    ]
    assert names == ["sliding_attention", "attention"] * 12


def test_a_small_shared_expert_runs_beside_the_routed_ones(tmp_path):
    latpred.predict_model("deepseek-v3", "H200", tp=8).write_timeline(tmp_path / "a.json")
    first = {event["name"]: event for event in reversed(every(tracks(tmp_path / "a.json")))}
    assert first["shared_gate_up_proj"]["ts"] == first["router"]["ts"]
    last_us = max(end_us(first[name]) for name in ("shared_down_proj", "experts"))
    assert first["shared_add"]["ts"] == pytest.approx(last_us)


def test_each_gpu_and_stage_is_a_process_and_a_stage_follows_the_one_before(tmp_path, cli):
    path = tmp_path / "a.json"
    cli("model", "llama8b", "--gpu", "H100", "--gpu", "L4", "--pp", 2, "--timeline", path)
    found = tracks(path)
    for gpu in ("H100-SXM", "L4"):
        [send] = found[f"{gpu}, stage 0 (predicted)", "communication"]
        start = found[f"{gpu}, stage 1 (predicted)", "compute"][0]
        assert start["ts"] == pytest.approx(end_us(send))


def test_a_torch_step_ends_at_its_wall_time(tmp_path, cli):
    pytest.importorskip("transformers")
    config, path = save(tmp_path, json.dumps(TINY), "config.json"), tmp_path / "a.json"
    flags = ("--gpu", "H100", "--seq", 64, "--micro-batches", 3, "--timeline", path, "--json")
    result = json.loads(cli("step", config, *flags)[1])
    events = every(tracks(path))
    assert end_us(events[-1]) / 1e3 == pytest.approx(result["wall_ms"], abs=1e-5)
    assert sum(e["dur"] for e in events) / 1e3 == pytest.approx(result["gpu_time_ms"], rel=1e-3)
    phases = [phase for phase, _ in itertools.groupby(e["args"]["phase"] for e in events)]
    assert phases == ["forward", "backward"] * 3 + ["optimizer"]


def test_a_replay_ends_at_its_wall_time_and_keeps_a_kernels_name_as_text(tmp_path, cli):
    name = 'a "kernel"\\ ]} \u00e9'
    trace, path = save(tmp_path, Trace().call(mm()).call(kernels=[(name, 50)])), tmp_path / "a.json"
    result = json.loads(cli("replay", trace, "--gpu", "L4", "--timeline", path, "--json")[1])
    last = every(tracks(path))[-1]
    assert end_us(last) / 1e3 == pytest.approx(result["wall_ms"], abs=1e-5)
    assert last["args"]["kernel"] == name


@pytest.mark.parametrize("saved", ["as written", "sorted", "events alone"])
def test_nothing_reads_a_timeline_as_measurements(tmp_path, cli, saved):
    path = tmp_path / "a.json"
    latpred.predict_model(TINY, "H100").write_timeline(path)
    if saved != "as written":
        whole = json.loads(path.read_text())
        again = whole["traceEvents"] if saved == "events alone" else whole
        path.write_text(json.dumps(again, sort_keys=True, indent=1))
    for command in (("import", path), ("replay", path, "--recorded-on", "H100")):
        code, out, err = cli(*command, "--gpu", "H100")
        assert code == 1 and "predictions, not measurements" in out + err


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_only_another_timeline_is_replaced(tmp_path, cli, name):
    text = str(Trace().call(mm())).encode()
    trace = save(tmp_path, gzip.compress(text) if name.endswith("gz") else text, name)
    before = trace.read_bytes()
    code, _, err = cli("replay", trace, "--gpu", "L4", "--timeline", trace)
    assert code == 1 and "not a latpred timeline" in err and trace.read_bytes() == before
    assert "is a folder" in cli("replay", trace, "--gpu", "L4", "--timeline", tmp_path)[2]
    for gpu in ("L4", "T4"):
        assert cli("replay", trace, "--gpu", gpu, "--timeline", tmp_path / f"new-{name}")[0] == 0
    assert [process for process, _ in tracks(tmp_path / f"new-{name}")] == ["T4 (predicted)"]


def test_a_pipe_is_not_replaced_and_a_link_is_followed(tmp_path):
    result = latpred.predict_model(TINY, "H100")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(LatpredError, match="not a latpred timeline"):
        result.write_timeline(tmp_path / "pipe")
    (tmp_path / "link.json").symlink_to(tmp_path / "a.json")
    result.write_timeline(tmp_path / "link.json")
    assert (tmp_path / "link.json").is_symlink() and tracks(tmp_path / "a.json")


def test_a_timeline_is_no_field_of_a_result_but_survives_a_change_to_one(tmp_path):
    result = dataclasses.replace(latpred.predict_model(TINY, "H100"), model="mine")
    assert json.dumps(dataclasses.asdict(result) | {"ops": None})
    result.write_timeline(tmp_path / "a.json")
    assert len(every(tracks(tmp_path / "a.json"))) == result.ops["count"].sum()


def test_too_many_launches_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("latpred.schedule.timeline.MAX_LAUNCHES", 10)
    with pytest.raises(LatpredError, match="up to 10"):
        latpred.predict_model(TINY, "H100").write_timeline(tmp_path / "a.json")
    assert not (tmp_path / "a.json").exists()


def test_a_result_can_still_be_pickled(tmp_path):
    result = pickle.loads(pickle.dumps(latpred.predict_model(TINY, "H100")))
    result.write_timeline(tmp_path / "a.json")
    assert len(every(tracks(tmp_path / "a.json"))) == result.ops["count"].sum()
