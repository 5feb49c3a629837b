import ast
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latpred.core.dtypes import find_dtype
from latpred.ops.aten import registry
from latpred.ops.aten.registry import Tensor, Unusable, lower, match
from latpred.ops.query import make_query, query_work

torch = pytest.importorskip("torch")

MEASURED = Path(__file__).parents[3] / "benchmarks" / "measured" / "step_ops.parquet"


def argument(dims, kind, strides, value):
    if kind == "TensorList":
        return [Tensor(tuple(a), kind, tuple(b)) for a, b in zip(dims, strides, strict=True)]
    if dims or kind not in ("", "Scalar", "ScalarList", "GenericList"):
        return Tensor(tuple(dims), find_dtype(kind) or kind, tuple(strides))
    return (
        ast.literal_eval(value)
        if value[:1] in set("[-TF0123456789") and "inf" not in value
        else None
    )


@pytest.fixture(scope="module")
def measured():
    """The calls that an H100 ran, each with the first op that it lowers to."""
    rows, first = pd.read_parquet(MEASURED).query("phase != 'optimizer'"), []
    for row in rows.itertuples():
        recorded = zip(
            *map(json.loads, (row.dims, row.types, row.strides, row.values)), strict=True
        )
        try:
            first.append(lower(row.op, [argument(*each) for each in recorded], [row.kernel])[0])
        except Unusable:
            first.append(None)
    return rows.assign(found=pd.Series(first, rows.index, dtype=object))


def test_nearly_all_of_a_real_steps_time_has_a_rule(measured):
    unruled = measured[measured["found"].isna()].groupby("id")["total_ms"].sum()
    assert (unruled / measured.groupby("id")["total_ms"].sum()).max() < 0.04


def test_layouts_from_strides_are_those_that_cublas_ran(measured):
    named = measured[measured["op"].isin(["aten::mm", "aten::addmm"])]
    ran = named["kernel"].str.extract("_(TN|NN|NT)[NT]$")[0].dropna()
    ours = named["found"][ran.index].map(lambda found: found.shape["layout"])
    assert len(ran) > 80
    assert ours.tolist() == ran.map({"TN": "nt", "NN": "nn", "NT": "tn"}).tolist()


def test_a_call_is_strided_where_torch_ran_its_strided_kernel(measured):
    loops = measured[
        measured["kernel"].str.contains(r"native::(?:vectorized_)?elementwise_kernel<")
    ]
    loops = loops[loops["op"].str.contains("add|mul|copy|neg|div|silu|masked_fill")]
    ours = loops["found"].map(lambda found: found.shape.get("pattern") in ("strided", "transposed"))
    wrong = ours == loops["kernel"].str.contains("vectorized")
    assert len(loops) > 300
    assert loops.loc[wrong, "total_ms"].sum() < 0.001 * loops["total_ms"].sum()


def test_every_signature_fits_a_schema_of_torchs():
    wanted = {"dim": "dim", "stride": "stride", "padding": "padding", "dilation": "dilation"}
    wanted |= {"causal": "is_causal", "dropout": "dropout_p", "groups": "groups"}
    wanted |= {
        "wanted": "output_mask",
        "training": ("train", "update"),
        "normalized_shape": "normalized_shape",
    }
    for operator, rule in registry._RULES.items():
        namespace, name = operator.split("::")
        if namespace != "aten":
            continue
        packet = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"{name}_")
        schemas = [getattr(packet, each)._schema.arguments for each in packet.overloads()]
        assert any(
            all(
                at < len(schema) and schema[at].name.startswith(wanted[ours])
                for at, ours in enumerate(rule.arguments)
                if ours in wanted
            )
            for schema in schemas
        ), operator


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(), st.booleans())
def test_layouts_agree_with_torchs(sizes, random, sliced):
    order = random.sample(range(len(sizes)), len(sizes))
    real = torch.empty(sizes).permute(order)[..., :: 1 + sliced]
    ours = Tensor(tuple(real.shape), "fp32", real.stride())
    assert ours.is_contiguous == real.is_contiguous()
    assert ours.is_dense == torch._prims_common.is_non_overlapping_and_dense_or_false(real)
    like = torch.empty_like(real)
    assert ours.packed().axes == Tensor(tuple(like.shape), "fp32", like.stride()).axes


def work(found):
    return query_work(make_query(found.op, "H100", found.dtype, **found.shape)).flops


@pytest.mark.parametrize(
    ("x", "weight", "stride", "padding", "dilation", "transposed", "groups"),
    [
        ((2, 16, 17, 20), (32, 16, 3, 3), [2, 2], [1, 1], [1, 1], False, 1),
        ((2, 16, 20, 20), (32, 4, 3, 3), [1, 1], [2, 2], [2, 2], False, 4),
        ((2, 16, 20, 20), (32, 16, 1, 7), [1, 1], [0, 3], [1, 1], False, 1),
        ((2, 80, 300), (64, 80, 3), [2], [1], [1], False, 1),
        ((2, 16, 6, 10, 10), (32, 16, 3, 3, 3), [1, 1, 1], [1, 1, 1], [1, 1, 1], False, 1),
        ((2, 16, 9, 9), (16, 8, 4, 4), [2, 2], [1, 1], [1, 1], True, 1),
        ((2, 16, 5, 9, 7), (16, 2, 3, 5, 7), [2, 1, 3], [1, 2, 0], [1, 2, 1], True, 4),
        ((2, 16, 99), (16, 8, 3), [2], [1], [2], True, 1),
    ],
)
def test_any_convolution_keeps_torchs_count_of_flops(
    x, weight, stride, padding, dilation, transposed, groups
):
    from torch.utils.flop_counter import FlopCounterMode

    rest = [None, stride, padding, dilation, transposed, [0] * len(stride), groups]
    with FlopCounterMode(display=False) as counter:
        torch.convolution(torch.empty(x, device="meta"), torch.empty(weight, device="meta"), *rest)
    (found,) = lower("aten::convolution", [Tensor(x, "fp32"), Tensor(weight, "fp32"), *rest])
    assert work(found) == counter.get_total_flops()
    assert (found.dtype, found.stands_for) == ("tf32", "")
    assert found.shape["grad"] == ("input" if transposed and found.op == "conv2d" else "none")


def test_a_convolutions_backward_pass_is_several_ops_and_so_no_measurement():
    x, weight = Tensor((8, 16, 9, 9), "bf16"), Tensor((16, 16, 3, 3), "bf16")
    args = [x, x, weight, [16], [1, 1], [1, 1], [1, 1], False, [0, 0], 1]
    every = lower("aten::convolution_backward", [*args, [True, True, True]])
    assert [(x.op, x.shape.get("grad")) for x in every] == [
        ("conv2d", "input"),
        ("conv2d", "weight"),
        ("reduction", None),
    ]
    assert match("aten::convolution_backward", [*args, [False, True, False]]) == every[1]
    with pytest.raises(Unusable, match="several ops"):
        match("aten::convolution_backward", [*args, [True, True, False]])


def test_without_strides_a_kernels_name_gives_the_layout():
    args = [Tensor((64, 32), "fp32"), Tensor((32, 16), "fp32")]
    assert match("aten::mm", args).shape["layout"] == "nt"
    found = match("aten::mm", args, ["ampere_sgemm_128x64_nt"], tf32=True)
    assert (found.shape["layout"], found.dtype) == ("tn", "tf32")


ODD = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 4)
    | st.builds(
        Tensor,
        st.lists(st.integers(0, 5), max_size=5).map(tuple),
        st.sampled_from(["bf16", "fp32", "bool", "long int", "unrecorded"]),
    ),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=3,
)


@given(st.lists(ODD, max_size=12))
def test_whatever_a_trace_records_is_lowered_or_refused(args):
    for operator in registry._RULES:
        try:
            found = lower(operator, args)
        except Unusable as error:
            assert re.search("[a-z]", str(error))
        else:
            assert found and all(each.launches >= 1 for each in found), operator


def test_a_sum_of_everything_is_shared_among_blocks():
    (found,) = lower("aten::sum", [Tensor((4096, 4096), "fp32")])
    assert (found.shape["rows"], found.shape["hidden"], found.launches) == (2048, 8192, 2)


def test_a_bilinear_resize_of_small_nchw_images_leaves_the_gpu_idle():
    def covered(operator, side, channels_last=False):
        strides = (side * side * 64, 1, side * 64, 64) if channels_last else None
        x, resized = Tensor((8, 64, side, side), "fp32", strides), (8, 64, 2 * side, 2 * side)
        (found,) = lower(f"aten::upsample_{operator}2d", [x], outputs=[Tensor(resized, "fp32")])
        return found.shape["numel"] / (8 * 64 * 4 * side * side)

    assert covered("bilinear", 7) > 100
    assert covered("bilinear", 512) == covered("bilinear", 7, True) == covered("nearest", 7) == 1
