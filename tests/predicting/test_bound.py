"""What a kernel is bound by, in each kind of answer."""

import pandas as pd
import pytest

import latpred
from latpred.core.catalog import resolve_gpu
from latpred.measurements.store import store
from latpred.schedule.kernel import Kernel
from latpred.schedule.pricing import Pricer
from own_kernel import scan_sweep

TINY = {"op": "gemm", "M": 64, "N": 64, "K": 64}
BOUNDS = [
    (TINY, "launch"),
    ({"op": "add", "numel": 1024}, "launch"),
    ({"op": "rms_norm", "rows": 1, "hidden": 4096}, "launch"),
    ({"op": "attention", "bs": 1, "seq": 1, "kv_len": 16, "n_heads": 8, "head_dim": 128}, "launch"),
    ({"op": "gemm", "M": 1, "N": 8192, "K": 8192}, "memory"),
    ({"op": "gemm", "M": 4096, "N": 4096, "K": 4096}, "compute"),
    ({"op": "add", "numel": 2**22}, "memory"),
    ({"op": "all_reduce", "numel": 2**24, "gpus": 8}, "memory"),  # long, and far from DRAM's rate
]


@pytest.mark.parametrize("gpu", ["H100", "T4", "MI300X"])
def test_single_calls_and_tables_agree_on_the_bound(gpu):
    queries, expected = zip(*BOUNDS, strict=True)
    for _ in range(2):  # the second call takes the fast path
        assert tuple(latpred.predict(**query, gpu=gpu).bound for query in queries) == expected
    assert tuple(latpred.featurize(pd.DataFrame(queries).assign(gpu=gpu))["bound"]) == expected


@pytest.mark.parametrize(("time_ms", "bound"), [(0.003, "launch"), (0.2, "memory")])
def test_a_measured_kernel_is_bound_by_its_launch_only_if_it_is_short(time_ms, bound):
    store.append(pd.DataFrame([TINY | {"gpu": "H100", "gpu_time_ms": time_ms}]))
    p = latpred.predict(**TINY, gpu="H100")
    assert (p.source, p.bound) == ("measured", bound)
    assert ("launch:" in p.explain()) == (bound == "launch")


def test_an_explanation_names_the_launch():
    assert "launch:" in latpred.predict(**TINY, gpu="H100").explain()


def test_a_learned_op_can_be_bound_by_its_launch():
    table = scan_sweep()
    table["gpu_time_ms"] = 0.002 + 4 * table["rows"] * table["width"] / 3e9
    work = {"flops": "rows * width", "bytes": "4 * rows * width"}
    latpred.learn(table, name="scan", sizes=["rows", "width"], config=["mode"], **work)
    for rows, width, bound in ((100, 200, "launch"), (16000, 8000, "memory")):
        assert (
            latpred.predict("scan", gpu="H100", rows=rows, width=width, mode="Fast").bound == bound
        )


def test_ops_tables_and_bandwidth_estimates_have_it_too():
    ops = latpred.predict_model("llama8b", "H100", bs=1).ops.set_index("name")
    assert list(ops.loc[["mlp_norm", "down_proj"], "bound"]) == ["launch", "memory"]
    pricer, scan = (
        Pricer(resolve_gpu("H100"), None, None),
        Kernel("", "scan", "fp32", (), "bandwidth"),
    )
    assert [pricer.answer(scan._replace(bytes=n)).bound for n in (1e3, 1e9)] == ["launch", "memory"]
