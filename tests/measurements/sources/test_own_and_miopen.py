"""Our own table as ops, and MIOpen's keys."""

import pandas as pd
import pytest

from latpred.core import paths
from latpred.measurements.audit import physics
from latpred.measurements.sources import miopen, own


@pytest.fixture(scope="module")
def ours():
    table = pd.read_parquet(paths.packaged("_data") / "kernels.parquet")
    return table, own.read(table).frame


def test_every_one_of_our_rows_is_read_and_passes_the_audit(ours):
    table, rows = ours
    assert len(rows) == len(table) == 6625
    assert list(rows["gpu_time_ms"]) == list(table["gpu_time_ms"])
    assert physics.impossible(rows).isna().all()


@pytest.mark.parametrize(
    ("call", "dtype", "pattern", "bytes_in", "bytes_out"),
    [
        ("cast", "fp32", "cast", 4, 2),
        ("cast", "bf16", "cast", 2, 4),
        ("fill", "fp32", "contiguous", 0, 4),
        ("scale", "bf16", "contiguous", 2, 2),
    ],
)
def test_a_call_without_an_op_is_priced_by_its_bytes(
    ours, call, dtype, pattern, bytes_in, bytes_out
):
    table, rows = ours
    rows = rows[((table["op"] == call) & (table["dtype"] == dtype)).to_numpy(bool)]
    assert set(zip(rows["op"], rows["pattern"], strict=True)) == {("elementwise", pattern)}
    assert set(rows["bytes_in"] / rows["numel"]) == {bytes_in}
    assert set(rows["bytes_out"] / rows["numel"]) == {bytes_out}


def test_miopen_takes_the_fastest_solver_and_swaps_a_gradients_shapes():
    rows, skipped = miopen.read(
        [
            "6-20-30-3x3-12-10-15-4-1x1-2x2-1x1-0-NCHW-FP16-F_g2=Slow:0.9,0,a;Fast:0.25,64,b",
            "12-10-15-3x3-6-20-30-4-1x1-2x2-1x1-0-NHWC-NHWC-NHWC-BF16-W=Only:0.5,0,a",
            "6-20-30-1x3-12-20-30-4-0x1-1x1-1x1-0-NCHW-FP32-F=Only:0.5,0,a",
            "6-20-30-1x1-12-20-30-4-0x0-1x1-1x1-0-NCHW-FP32-B=Only:0,0,a",
        ],
        "MI210",
    )
    sizes = rows[["bs", "c_in", "c_out", "height", "width", "kernel_size", "stride", "padding"]]
    assert sizes.to_numpy().tolist() == [[4, 6, 12, 20, 30, 3, 2, 1]] * 2
    rest = rows[["groups", "grad", "channels_last", "dtype", "gpu_time_ms"]].to_numpy().tolist()
    assert rest == [[2, "none", 0, "fp16", 0.25], [1, "weight", 1, "bf16", 0.5]]
    assert skipped == {"a convolution that conv2d cannot describe": 1, "no time was recorded": 1}
