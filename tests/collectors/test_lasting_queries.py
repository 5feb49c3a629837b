"""What 0.1 hashed and swept stays in place now that ops have more fields.

Every hash here was computed by release 0.1.
"""

import hashlib
import shutil

import pytest

from collect_fakes import write_sweep
from latpred.collectors import misses, sweeps
from latpred.collectors.benchmarks import with_backend
from latpred.collectors.sweeps import fingerprint, planning
from latpred.collectors.workers import runner
from latpred.core.catalog import resolve_gpu
from latpred.ops.query import make_query
from release_answers import RELEASE

H100 = resolve_gpu("H100")
FP8 = {"op": "gemm", "dtype": "fp8", "M": 48, "N": 2048, "K": 4096}
DECODE = {"bs": 2, "seq": 1, "kv_len": 777, "n_heads": 16, "kv_heads": 4, "head_dim": 128}
MOE = {"tokens": 4, "hidden": 64, "inter": 128, "experts": 8, "top_k": 2}


@pytest.mark.parametrize(
    ("row", "shard", "name"),
    [
        (
            {"op": "gemm", "M": 7, "N": 1001, "K": 4096, "bias": True},
            660464,
            "f57e15a4816616b7c4f5c449",
        ),
        (FP8, 849192, "c86bdc541bb9637bdd4cec45"),
        ({"op": "bmm", "bs": 2, "M": 3, "N": 4, "K": 5}, 651508, "8b5a9f4f94c7ef5e20375323"),
        (dict(op="attention", **DECODE), 468422, "622e456fc305dd599f2d97dc"),
        (
            {"op": "rms_norm", "rows": 3, "hidden": 64, "residual": True},
            82693,
            "94c14836914b02c2a8805184",
        ),
        ({"op": "softmax", "rows": 3, "hidden": 64}, 377275, "d206b8fefa751dee9db58344"),
        ({"op": "gelu", "numel": 9}, 404088, "20dce84c6232aec262e2d5b7"),
        (dict(op="moe", **MOE), 145288, "24c719241b9cec006b57daf4"),
    ],
)
def test_a_query_keeps_its_shard_and_its_name_in_the_queue(row, shard, name):
    query = make_query(gpu="L4", backend="torch", **row)
    assert planning.Shard(shard, 1_000_003).holds(query)
    misses.enqueue([query])
    assert {path.stem: queued for path, queued in misses.queued().items()} == {name: query}


@pytest.mark.parametrize(
    ("name", "count", "digest"),
    [
        ("smoke", 24, "218304a3f5a21905"),
        ("default", 1139, "24c8b97a50a6e6ee"),
    ],
)
def test_a_bundled_sweep_begins_with_its_old_shapes_in_their_old_shards(name, count, digest):
    old = list(sweeps.expand(sweeps.load(name), H100).queries)[:count]
    keys = [fingerprint.shard_key(query) for query in old]
    assert hashlib.sha256(repr(keys).encode()).hexdigest()[:16] == digest
    assert {query.shape["quantize_input"] for query in old if query.dtype == "fp8"} == {False}


def test_a_new_field_makes_another_entry_and_spreads_over_shards():
    queries = [make_query("gemm", "L4", M=8, N=8, K=8, layout=each) for each in ("nt", "nn", "tn")]
    queries += [make_query(gpu="L4", **FP8, quantize_input=each) for each in (True, False)]
    misses.enqueue(queries)
    assert sorted(misses.queued().values()) == sorted(queries)
    assert len(set(map(fingerprint.shard_key, queries[:3]))) == 3


@pytest.mark.parametrize("how", ["on a miss", "by collect"])
def test_an_entry_that_0_1_queued_leaves_when_it_is_measured(monkeypatch, how):
    shutil.copytree(RELEASE / "home" / "misses", misses.folder())
    waiting = list(misses.queued().values())
    misses.enqueue(waiting)
    assert len(misses.queued()) == 3

    measured = {with_backend(query): {"status": "ok"} for query in waiting[:2]}
    if how == "on a miss":
        monkeypatch.setattr(misses, "_addresses", lambda gpus: {"L4": ("cuda", 0)})
        monkeypatch.setattr(
            misses, "_collect", lambda *_: runner.RunResult(measured, [], 0, False, [], [])
        )
        assert misses.measure(waiting[:2]) == {}
    else:
        monkeypatch.setattr(misses.recorder, "stored", lambda: dict.fromkeys(measured, True))
        misses.remove_measured()
    assert list(misses.queued().values()) == waiting[2:]


@pytest.mark.parametrize(
    ("top", "key", "expected"),
    [
        ("", "", False),
        ("version = 1", "", False),
        ("", "quantize_input = true", True),
        ("version = 2", "", True),
        ("version = 2", "quantize_input = false", False),
    ],
)
def test_a_sweep_files_version_says_whether_fp8_inputs_are_converted(tmp_path, top, key, expected):
    grid = f"[[grid]]\nop = 'gemm'\ndtype = 'fp8'\nM = 16\nN = 16\nK = 16\n{key}"
    sweep = write_sweep(tmp_path, f"{top}\ninclude = 'smoke'\n{grid}")
    queries = list(sweeps.expand(sweeps.load(str(sweep)), H100).queries)
    assert queries[-1].shape["quantize_input"] is expected
    assert queries[:-1] == list(sweeps.expand(sweeps.load("smoke"), H100).queries)
