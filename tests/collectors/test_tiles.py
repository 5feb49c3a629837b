"""The sweep `tiles`: from its shapes, through the store, to a table that `learn` reads."""

import pytest

import latpred
from latpred.collectors import sweeps
from latpred.collectors.recorder import RowWriter
from latpred.core.catalog import resolve_gpu
from latpred.ops.triton_matmul import USUAL_CONFIGS
from own_kernel import matmul_ms

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

from latpred.collectors.benchmarks import base  # noqa: E402
from latpred.collectors.timing import devices, harness, timers  # noqa: E402

QUERIES = list(sweeps.expand(sweeps.load("tiles"), resolve_gpu("H100")).queries)


def test_it_has_hundreds_of_shapes_each_in_every_usual_configuration():
    assert len(QUERIES) == 300 and len({query.shape["M"] for query in QUERIES}) > 100
    smallest = min(QUERIES, key=lambda query: sum(query.values[:3]))
    variants = harness.build(smallest, torch.device("cpu")).variants
    assert len({tuple(variant.config.values()) for variant in variants}) == 30


def test_every_trial_is_stored_exported_and_learned_from(monkeypatch, cli, tmp_path):
    def made_up(query, config):
        if config["BLOCK_M"] == 256:
            raise triton.OutOfResources(2, 1, "shared memory")
        return float(5 * matmul_ms(**query.shape, **config))  # slow enough to be possible

    def build(query, *_):
        variants = base.triton_variants(made_up, USUAL_CONFIGS, query)
        return base.Benchmark(variants, [], lambda _: None)

    class TimeIsOutput(timers.HostTimer):
        def sample(self, call, count):
            self._taken.append(harness.Samples([call.run()] * count))

    monkeypatch.setattr(harness, "build", build)
    target, writer = devices.Cpu(0), RowWriter()
    target.timers, target.flush_bytes = (TimeIsOutput,), 64
    path = tmp_path / "tiles.csv"
    assert "--sweep tiles" in cli("data", "export", "--configs", "--out", path)[2]
    with torch.enable_grad():
        for query in QUERIES[:12]:
            writer.add(query, harness.Harness(target).measure(query))
    writer.flush()

    assert "Wrote 360 rows" in cli("data", "export", "--configs", "--out", path)[1]
    error = latpred.learn(path, name="our_mm", like="gemm")
    assert (error.rows, error.configurations) == (12 * 29, 29)
    shape = {name: QUERIES[5].shape[name] for name in "MNK"}
    ranked = latpred.rank("our_mm", gpu="H100", **shape)
    assert ranked["fits"].tolist() == [True] * 29 + [False]
    for row in ranked.head(29).to_dict("records"):
        assert row["gpu_time_ms"] == pytest.approx(5 * matmul_ms(**shape, **row))
