"""Timings that physics rules out, on either side of limits worked out from datasheets."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latpred.core.catalog import listed_gpus
from latpred.measurements import schema
from latpred.measurements.audit import physics
from latpred.measurements.audit.physics import (
    FASTER_THAN_COMPUTE,
    FASTER_THAN_LAUNCH,
    FASTER_THAN_MEMORY,
)

SQUARE = {"op": "gemm", "M": 8192, "N": 8192, "K": 8192}  # 1.0995 TFLOP
WIDE = {"op": "gemm", "M": 1, "N": 128256, "K": 8192}  # 2.10 GB
SMALL = {"op": "gemm", "M": 1, "N": 4096, "K": 4096}  # 33.6 MB
DECODE = {"op": "attention", "bs": 64, "seq": 1, "kv_len": 8192, "n_heads": 32, "kv_heads": 8}
DECODE |= {"head_dim": 128}  # 2.15 GB of keys and values
MOE = {"op": "moe", "tokens": 32, "hidden": 4096, "inter": 14336, "experts": 8, "top_k": 2}


def verdicts(rows, index=None):
    why = physics.impossible(schema.check_measurements(pd.DataFrame(rows, index)))
    return why.astype(object).where(why.notna(), None)


@pytest.mark.parametrize(
    ("gpu", "row", "time_ms", "expected"),
    [
        # At an A100's 312 TFLOP/s this takes 3.52 ms, and at its 19.5 in fp32, 56.4 ms.
        ("A100", SQUARE, 3.52, None),
        ("A100", SQUARE, 3.52 / 1.16, None),
        ("A100", SQUARE, 3.52 / 1.5, FASTER_THAN_COMPUTE),
        ("A100", SQUARE | {"dtype": "fp16"}, 3.52 / 1.5, FASTER_THAN_COMPUTE),
        ("A100", SQUARE | {"dtype": "fp32"}, 7.0, FASTER_THAN_COMPUTE),
        # A GeForce doubles its 165 TFLOP/s with fp16 accumulation, which bf16 lacks.
        ("RTX4090", SQUARE | {"dtype": "fp16"}, 6.66 / 2, None),
        ("RTX4090", SQUARE | {"dtype": "bf16"}, 6.66 / 2, FASTER_THAN_COMPUTE),
        # At 1555 GB/s these take 1.35 and 1.38 ms, and no cache holds them.
        ("A100", WIDE, 1.35, None),
        ("A100", WIDE, 1.0, FASTER_THAN_MEMORY),
        ("A100", WIDE | {"cache": "warm"}, 1.0, FASTER_THAN_MEMORY),
        ("A100", DECODE, 1.0, FASTER_THAN_MEMORY),
        ("A100", DECODE | {"kv_dtype": "fp8"}, 1.0, None),
        ("A100", DECODE | {"window": 1024}, 0.2, None),
        # 38.8 us from an L40S's DRAM, but it fits in the 96 MB of L2, unlike in an A40's 6.
        ("L40S", SMALL, 0.0388 / 3.5, None),
        ("A40", SMALL, 0.0388 / 3.5, FASTER_THAN_MEMORY),
        ("L40S", SMALL, 0.0006, FASTER_THAN_MEMORY),
        # All eight experts take 0.84 ms to read, but routing may pick just two: 0.21 ms.
        ("H100", MOE, 0.25, None),
        ("H100", MOE, 0.1, FASTER_THAN_MEMORY),
        ("H100", {"op": "add", "numel": 8}, 0.001, None),
        ("H100", {"op": "add", "numel": 8}, 0.0001, FASTER_THAN_LAUNCH),
        ("H100", SQUARE, 1000.0, None),
        ("cpu", SQUARE, 1e-6, None),
    ],
)
def test_limits(gpu, row, time_ms, expected):
    assert verdicts([row | {"gpu": gpu, "gpu_time_ms": time_ms}]).tolist() == [expected]


def test_a_mixed_table_keeps_its_index():
    rows = [SQUARE | {"gpu": "cpu"}, WIDE | {"gpu": "A100"}, SMALL | {"gpu": "T4"}]
    why = verdicts([row | {"gpu_time_ms": 0.5} for row in rows], ["c", "a", "b"])
    assert list(why.items()) == [("c", None), ("a", FASTER_THAN_MEMORY), ("b", None)]


def test_an_empty_table_has_no_faults():
    assert physics.impossible(schema.concat([])).empty


@settings(max_examples=25)
@given(st.sampled_from(list(listed_gpus().values())), *[st.integers(1, 2**16)] * 3)
def test_the_roofline_passes_and_a_thousandth_of_it_does_not(spec, m, n, k):
    compute_ms = 2 * m * n * k / spec.fp32_tflops / 1e9
    memory_ms = 4 * (m * k + n * k + m * n) / spec.mem_bw_gbs / 1e6
    roofline_ms = max(compute_ms, memory_ms, 0.001)
    row = {"op": "gemm", "gpu": spec.id, "dtype": "fp32", "M": m, "N": n, "K": k}
    why = verdicts([row | {"gpu_time_ms": ms} for ms in (roofline_ms, roofline_ms / 1000)])
    assert why.isna().tolist() == [True, False]


def test_fp32_attention_may_use_tensor_cores_but_a_gemm_may_not():
    # Both are 1.0995 TFLOP in 30 ms: 37 TFLOP/s, on fp32 units that reach 19.5.
    heads = {"op": "attention", "bs": 8, "seq": 4096, "n_heads": 16, "head_dim": 128, "causal": 0}
    timing = {"gpu": "A100", "dtype": "fp32", "gpu_time_ms": 30}
    assert verdicts([heads | timing, SQUARE | timing]).tolist() == [None, FASTER_THAN_COMPUTE]
