"""Seeded random grids, and that every op's random shapes run and pass their checks."""

import json
from collections import Counter

import pytest

from collect_fakes import write_sweep
from latpred.collectors import sweeps
from latpred.collectors.benchmarks import REGISTRY, why_not
from latpred.core.catalog import resolve_gpu
from latpred.ops.query import query_work

H100 = resolve_gpu("H100")


def expand(tmp_path, text, spec=H100):
    return sweeps.expand(
        sweeps.load(str(write_sweep(tmp_path, f"version = 2\n[[grid]]\n{text}"))), spec
    )


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    return list(expand(tmp_path_factory.mktemp("sweep"), "random = 3000").queries)


def test_a_random_sweep_has_every_op_and_only_what_can_be_collected(drawn):
    counts = Counter(query.op for query in drawn)
    assert (counts.total(), set(counts)) == (3000, set(REGISTRY))
    assert counts["gemm"] > counts["conv2d"] > counts["layer_norm"] > counts["optimizer"]
    assert not any(why_not(query, H100) for query in drawn)
    assert max(query_work(query).bytes for query in drawn) < 8e9
    assert max(query_work(query).flops for query in drawn) <= 4e12


def test_it_has_every_kind_of_a_training_steps_kernels(drawn):
    def seen(op, name):
        return {query.to_row()[name] for query in drawn if query.op == op}

    assert seen("gemm", "dtype") == {"bf16", "fp16", "fp32", "tf32", "fp8"}
    assert seen("gemm", "layout") == seen("bmm", "layout") == {"nt", "nn", "tn"}
    assert seen("attention", "backend") == {"flash", "cudnn", "efficient", "torch"}
    assert seen("conv2d", "grad") == {"none", "input", "weight"}
    for op, collector in REGISTRY.items():
        flags = {"backward", "mask", "dropout", "channels_last", "training", "quantize_input"}
        assert all(seen(op, name) == {False, True} for name in flags & set(collector.honours or ()))
    assert 0.02 < sum(N % 8 > 0 for N in seen("gemm", "N")) / len(seen("gemm", "N")) < 0.3


def test_the_draws_are_like_our_own_measured_shapes(drawn, shared):
    import pandas as pd

    measured = pd.read_parquet(shared / "measured" / "kernels.parquet")
    ours = pd.DataFrame([query.to_row() for query in drawn])
    for op, name in [("gemm", "N"), ("gemm", "M"), ("attention", "kv_len"), ("conv2d", "c_in")]:
        theirs, mine = (table[table["op"] == op][name].astype(float) for table in (measured, ours))
        for share in (0.25, 0.5, 0.75):
            assert (mine <= theirs.quantile(share)).mean() == pytest.approx(share, abs=0.1)


def test_a_seed_fixes_the_shapes_and_more_of_them_extend_fewer(tmp_path, drawn):
    gemms = [query for query in drawn if query.op == "gemm"]
    assert list(expand(tmp_path, "op = 'gemm'\nrandom = 50").queries) == gemms[:50]
    assert not set(expand(tmp_path, "op = 'gemm'\nrandom = 50\nseed = 1").queries) & set(gemms)


def test_the_seed_option_draws_other_shapes(cli, tmp_path):
    def planned(text, *options):
        sweep = write_sweep(tmp_path, f"[[grid]]\nop = 'bmm'\nrandom = 5\n{text}")
        out = cli(
            "collect", "--gpu", "--like", "H100", "--dry-run", "--json", "--sweep", sweep, *options
        )[1]
        return json.loads(out)["plans"][0]["shapes"]

    assert planned("seed = 2", "--seed", 5) == planned("seed = 7") != planned("seed = 2")


def test_the_grids_values_replace_the_drawn_ones(tmp_path):
    text = "op = 'attention'\nrandom = 40\nbackend = 'torch'\nkv_heads = [4, 8]\nmodel = 'mine'"
    queries = expand(tmp_path, text).queries
    found = {(q.backend, q.shape["kv_heads"], model) for q, model in queries.items()}
    assert (len(queries), found) == (40, {("torch", 4, "mine"), ("torch", 8, "mine")})


def test_what_a_gpu_cannot_run_is_drawn_again_or_counted(tmp_path):
    queries, skipped = expand(
        tmp_path, "op = ['gemm', 'grouped_gemm']\nrandom = 33", resolve_gpu("T4")
    )
    assert {query.dtype for query in queries} == {"fp16", "fp32"}
    assert (len(queries), skipped) == (31, {"T4 has no bf16 units": 2})


def test_the_bundled_sweep_suits_the_cpu_too():
    queries, skipped = sweeps.expand(sweeps.load("random"), None)
    assert (len(queries), skipped, {query.op for query in queries}) == (300, {}, set(REGISTRY))


def test_random_shapes_of_every_op_pass_their_checks(tmp_path):
    torch = pytest.importorskip("torch")
    from latpred.collectors.timing import harness

    text = "random = 120\nmax_gb = 0.002\nmax_tflop = 0.00002"
    queries = expand(tmp_path, text, None).queries
    assert len({query.op for query in queries}) >= len(REGISTRY) - 1
    for query in queries:
        with torch.no_grad():
            benchmark = harness.build(query, torch.device("cpu"))
            with benchmark.context():
                assert harness.checked_variants(benchmark), query
