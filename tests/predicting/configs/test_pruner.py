"""Pruning Triton's autotuner."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import latpred
import own_kernel
from latpred.errors import QueryError
from latpred.predicting.configs import pruning

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

LARGE = {"M": 4096, "N": 4096, "K": 4096}


def as_triton(values):
    blocks = {name: value for name, value in values.items() if not name.startswith("num_")}
    return triton.Config(blocks, values["num_warps"], values["num_stages"])


USUAL = latpred.rank("gemm", gpu="H100", **LARGE).sort_index()[own_kernel.CONFIG]
CONFIGS = [as_triton(values) for values in USUAL.to_dict("records")]


def picks(arguments, op="gemm", configs=CONFIGS, gpu="H100", **options):
    prune = latpred.pruner(op, gpu=gpu, **options)["early_config_prune"]
    return [configs.index(config) for config in prune(configs, arguments, grid=None, warmup=False)]


def first_five(**arguments):
    return latpred.rank("gemm", CONFIGS, gpu="H100", **arguments).index[:5].tolist()


def test_the_real_autotuner_times_five_and_all_if_latpred_fails(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # which Triton reads as it is imported
    script = Path(__file__).parents[2] / "support" / "autotuned_matmul.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert found["pruned"] == found["ranked"][:5] and not found["has_pandas"]
    assert found["failed"] == list(range(12))
    assert len(found["warnings"]) == 1 and "no such card" in found["warnings"][0]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (16, 4096, 4096), (512, 768, 3072)])
def test_on_this_gpu_five_picks_are_nearly_as_fast_as_the_best_of_all(shape):
    import autotuned_matmul

    every = autotuned_matmul.tune(None, *shape, "cuda")
    pruned = autotuned_matmul.tune(latpred.pruner("gemm", names={"M": "rows"}), *shape, "cuda")
    assert len(pruned) == 5 and autotuned_matmul.TOO_LARGE not in pruned
    assert min(every[config][0] for config in pruned) < 1.15 * min(every.values())[0]


def test_the_dtype_and_the_layout_come_from_the_tensors():
    shape = {"M": 2048, "N": 4095, "K": 1024}
    left, right = torch.empty(2048, 1024, device="meta"), torch.empty(1024, 4095, device="meta")
    halves = {"a": left.half(), "b": right.half(), "bias": left.half()}
    assert picks(halves | shape) == first_five(dtype="fp16", layout="nn", **shape)
    assert picks({"a": left, "b": right} | shape) == first_five(dtype="tf32", layout="nn", **shape)
    weights = halves | {"b": right.half().T.contiguous()}
    assert picks(weights | shape) == first_five(dtype="fp16", layout="nt", **shape)
    assert picks(weights | shape) != picks(halves | shape)


def test_names_may_be_other_arguments_other_parameters_or_functions():
    renamed = [
        triton.Config({"ROWS": c.kwargs["BLOCK_M"], "BLOCK_N": c.kwargs["BLOCK_N"]})
        for c in CONFIGS[1:10]
    ]
    names = {"M": lambda args: args["batch"] * args["tokens"], "K": "depth", "BLOCK_M": "ROWS"}
    arguments = {"batch": 4, "tokens": 8, "n": np.int64(4096), "depth": 1024, "BLOCK_K": 64}
    plain = [{"BLOCK_M": c.kwargs["ROWS"], "BLOCK_N": c.kwargs["BLOCK_N"]} for c in renamed]
    ranked = latpred.rank("gemm", plain, gpu="H100", M=32, N=4096, K=1024, BLOCK_K=64)
    expected = [renamed.index(renamed[at]) for at in ranked.index[:3]]
    assert picks(arguments, configs=renamed, names=names, top_k=3) == expected


def test_a_square_operand_has_the_layout_of_its_strides():
    shape = {"M": 64, "N": 4096, "K": 4096}
    left, right = (torch.empty(rows, 4096, device="meta").half() for rows in (64, 4096))
    assert pruning._layout([left, right], shape) == "nn"
    assert pruning._layout([left, right.T], shape) == "nt"
    assert pruning._layout([left.T.contiguous().T, right], shape) == "tn"


def test_twins_of_one_tile_do_not_take_every_pick():
    configs = [
        triton.Config(c.kwargs | {"GROUP_M": group, "EVEN": even}, c.num_warps, c.num_stages)
        for c in CONFIGS
        for group in (1, 4, 8)
        for even in (False, True)
    ]
    with pytest.warns(RuntimeWarning, match="cannot price EVEN"):
        chosen = picks(LARGE, configs=configs)
    assert [at // 6 for at in chosen] == first_five(**LARGE)


def test_a_dtype_that_latpred_lacks_is_not_taken_for_16_bits():
    with pytest.warns(RuntimeWarning, match="no dtype torch.float64"):
        assert len(picks({"a": torch.empty(1, dtype=torch.float64)} | LARGE)) == len(CONFIGS)


def test_what_cannot_launch_is_never_timed_and_one_pick_leaves_room():
    tiles = [(256, 256, 128, 8, 4), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4), (32, 32, 32, 4, 2)]
    configs = [as_triton(dict(zip(own_kernel.CONFIG, tile, strict=True))) for tile in tiles]
    assert picks(LARGE, configs=configs) == [1, 2, 3]
    assert picks(LARGE, configs=configs, top_k=2) == [1, 3]
    assert picks(LARGE, configs=configs, top_k=1) == [1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"op": "not_learned_here"}, "Unknown op"),
        ({"gpu": None}, "no CUDA device"),
        ({"names": {"M": "rows"}}, "the kernel has no rows"),
        ({"names": {"M": lambda args: 1 / 0}}, "division by zero"),
        ({"configs": [triton.Config({"BLOCK": 2**n}) for n in range(8)]}, "needs BLOCK_M"),
        ({"configs": [triton.Config(dict.fromkeys(["BM", "BN", "BK"], 1024))]}, "none is expected"),
    ],
)
def test_on_any_failure_every_configuration_is_kept(options, words, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    everything = list(range(len(options.get("configs", CONFIGS))))
    with pytest.warns(RuntimeWarning, match=words):
        assert picks(LARGE, **options) == everything
    with warnings.catch_warnings(action="error"):
        assert picks(LARGE, **options) == everything


def test_the_default_gpu_is_the_current_device(monkeypatch):
    from collect_fakes import H100, L4, fake_cuda

    fake_cuda([H100, L4], patch=monkeypatch.setattr)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert picks(LARGE, gpu=None) == picks(LARGE, gpu="L4") != picks(LARGE, gpu="H100")


def test_a_learned_op_prunes_by_its_own_timings():
    latpred.learn(own_kernel.matmul_sweep(), name="my_mm", like="gemm")
    configs = [as_triton(values) for values in own_kernel.CONFIGS]
    for shape in (LARGE, {"M": 32, "N": 512, "K": 2048}):
        times_ms = [own_kernel.matmul_ms(**shape, **values) for values in own_kernel.CONFIGS]
        assert picks(shape, "my_mm", configs, top_k=1) == [times_ms.index(min(times_ms))]


@pytest.mark.parametrize("top_k", [0, 0.5, "5", True])
def test_top_k_is_a_count(top_k):
    with pytest.raises(QueryError, match="whole number"):
        latpred.pruner("gemm", top_k=top_k)
