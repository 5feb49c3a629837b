"""One suite for every op, then each family's work against hand arithmetic, torch and a mask."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import latpred
from latpred.core.backends import SDPA
from latpred.core.catalog import listed_gpus
from latpred.core.dtypes import DTYPES
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.errors import QueryError
from latpred.measurements import features, schema
from latpred.ops import FIELDS, OPS, resolve_op, windows
from latpred.ops.query import as_numbers, check_shape, make_query, query_work

# For each op: its required fields, the defaults of the rest, and the field that batches it.
FORWARD = {"backward": False}
WINDOW = {"dims": 2, "depth": 1, "kernel_height": 3, "kernel_depth": 3}
WINDOW |= {
    f"{name}{side}": value
    for name, value in (("stride", 1), ("padding", 0), ("dilation", 1))
    for side in ("", "_height", "_depth")
}
IMAGES = {"bs": 8, "channels": 64, "height": 56, "width": 56}
EXAMPLES = {
    "conv": (
        {"bs": 8, "c_in": 64, "c_out": 128, "height": 56, "width": 56, "kernel_size": 3},
        WINDOW | {"transposed": False, "groups": 1, "channels_last": False, "grad": "none"},
        "bs",
    ),
    "pool": (IMAGES | {"kernel_size": 3}, WINDOW | {"pooling": "max", **FORWARD}, "bs"),
    "instance_norm": (IMAGES, FORWARD, "bs"),
    "group_norm": (IMAGES | {"groups": 8}, FORWARD, "bs"),
    "embedding_bag": ({"bs": 512, "seq": 20, "rows": 10**6, "hidden": 64}, {}, "bs"),
    "recurrent": ({"bs": 32, "seq": 50, "hidden": 512}, {"cell": "lstm", **FORWARD}, "bs"),
    "gemm": (
        {"M": 64, "N": 4096, "K": 1024},
        {"bias": False, "layout": "nt", "quantize_input": True},
        "M",
    ),
    "bmm": ({"bs": 8, "M": 64, "N": 256, "K": 128}, {"layout": "nn"}, "bs"),
    "grouped_gemm": ({"groups": 8, "M": 512, "N": 1024, "K": 1024}, {}, "M"),
    "attention": (
        {"bs": 2, "seq": 512, "n_heads": 16, "head_dim": 128},
        {"kv_len": 512, "kv_heads": 16, "causal": True, "window": 0, "kv_dtype": "bf16"}
        | {"backward": False, "mask": False, "dropout": False},
        "bs",
    ),
    "mla": (
        {"bs": 2, "seq": 512, "n_heads": 16},
        {"kv_len": 512, "kv_lora_rank": 512, "rope_dim": 64, "nope_dim": 128, "v_dim": 128}
        | {"kv_dtype": "bf16", "top_k": 0},
        "bs",
    ),
    "linear_attention": (
        {"bs": 2, "seq": 512, "n_heads": 16, "head_dim": 128},
        {"kv_heads": 16, "v_dim": 128, "stage": "scan"},
        "bs",
    ),
    "conv2d": (
        {"bs": 8, "c_in": 64, "c_out": 128, "height": 56, "width": 56, "kernel_size": 3},
        {"stride": 1, "padding": 0, "groups": 1, "channels_last": False, "grad": "none"},
        "bs",
    ),
    "batch_norm": (
        {"bs": 8, "channels": 64, "height": 56, "width": 56},
        {"channels_last": False, "training": False, "backward": False},
        "bs",
    ),
    **dict.fromkeys(
        ["layer_norm", "softmax", "log_softmax"], ({"rows": 512, "hidden": 4096}, FORWARD, "rows")
    ),
    "rms_norm": ({"rows": 512, "hidden": 4096}, {"residual": False, **FORWARD}, "rows"),
    "reduction": ({"rows": 512, "hidden": 4096}, {"over": "hidden"}, "rows"),
    **dict.fromkeys(["add", "mul", "silu_mul"], ({"numel": 2**20}, {}, "numel")),
    **dict.fromkeys(["gelu", "relu", "silu"], ({"numel": 2**20}, FORWARD, "numel")),
    "elementwise": (
        {"numel": 2**20, "bytes_in": 2**21, "bytes_out": 2**21},
        {"pattern": "contiguous"},
        "numel",
    ),
    "optimizer": ({"numel": 2**24, "tensors": 10}, {"algorithm": "adamw", "fused": True}, "numel"),
    "moe": (
        {"tokens": 64, "hidden": 2048, "inter": 768, "experts": 64, "top_k": 4},
        {"tp": 1, "ep": 1, "skew": 1.2, "gated": True},
        "tokens",
    ),
    **dict.fromkeys(
        ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"],
        ({"numel": 2**20, "gpus": 4}, {"link_gbs": 0.0}, "numel"),
    ),
}
DEVICES = [
    (spec, name) for spec in listed_gpus().values() for name in DTYPES if spec.supports(name)
]

every_op = pytest.mark.parametrize("op", OPS.values(), ids=list(OPS))


def work(op, dtype="bf16", **shape):
    return tuple(query_work(make_query(op, "B200", dtype, **shape)))


def cost(op, numbers, spec, dtype, copies=COLD_COPIES, model=None):
    model = model or op
    constants = SimpleNamespace(**{name: c.start for name, c in model.constants.items()})
    return model.cost(np, op.named(numbers), hardware(spec, dtype, copies), constants)


def cost_models(op):
    backends = (None, "torch", *SDPA)
    models = (op.cost_model(b, v) for b in backends for v in range(len(op.variants)))
    return list({(type(m), m.tag, repr(m.constants)): m for m in models}.values())


def field_values(field):
    if field.kind == "choice":
        return st.sampled_from(field.choices)
    if field.kind == "dtype":
        return st.sampled_from(list(DTYPES))
    if field.kind == "flag":
        return st.booleans()
    if field.kind == "real":
        return st.sampled_from([0.0, 0.5, 1.2, field.maximum])
    lowest, highest = int(field.kind == "size"), int(field.maximum)
    return st.integers(lowest, min(64, highest)) | st.integers(lowest, highest) | st.just(highest)


@st.composite
def shapes(draw, op):
    """Valid values from the least to the most that each field allows, as formulas take them."""
    shape = {field.name: draw(field_values(field)) for field in op.fields}
    wholes = [("kv_heads", "n_heads"), ("ep", "experts"), ("groups", "c_in"), ("groups", "c_out")]
    for divisor, whole in [*wholes, ("groups", "channels")]:
        if {divisor, whole} <= shape.keys():
            shape[divisor] = int(np.gcd(shape[divisor], shape[whole]))
    for at, (side, *window) in enumerate(windows.AXIS_FIELDS if "dims" in shape else []):
        kernel, _, padding, dilation = window
        shape[kernel] = min(shape[kernel], (shape[side] - 1) // shape[dilation] + 1)
        shape[padding] = min(shape[padding], (shape[kernel] - 1) // 2)
        if at >= shape["dims"]:
            shape |= {side: 1} | dict.fromkeys(window)
    limits = [("seq", "kv_len"), ("top_k", "experts"), ("tp", "inter"), ("tensors", "numel")]
    for small, large in [*limits, ("kernel_size", "height"), ("kernel_size", "width")]:
        if {small, large} <= shape.keys() and "dims" not in shape:
            shape[small] = min(shape[small], shape[large])
    assume(shape.get("gpus") != 1 and not (shape.get("residual") and shape["backward"]))
    return as_numbers(op, check_shape(op, shape, "bf16"))


def test_every_op_has_an_example():
    assert EXAMPLES.keys() == OPS.keys()


@every_op
def test_what_an_op_declares_is_consistent(op):
    assert set(op.family_fields) <= set(op.field_names)
    assert set(op.neighbours) <= OPS.keys() - {op.name}
    for model in cost_models(op):
        assert all(0 < c.low <= c.start <= c.high and c.meaning for c in model.constants.values())
    for field in op.fields:
        # Tables keep one column for a name, so only the least value may differ among its ops.
        kinds = {FIELDS[field.name].kind, field.kind}
        assert len(kinds) == 1 or kinds == {"size", "count"}
        assert FIELDS[field.name].choices == field.choices
    assert resolve_op(f" {op.name.upper().replace('_', '-')} ") is op


@every_op
def test_defaults_are_the_same_for_one_query_and_in_a_table(op):
    required, defaults, _ = EXAMPLES[op.name]
    query = make_query(op.name, "H100", **required)
    assert query.shape == required | defaults
    assert make_query(op.name, "H100", **required, **dict.fromkeys(defaults)) == query
    assert make_query(**query.to_row()) == query
    table = schema.check_queries(pd.DataFrame([{"op": op.name, "gpu": "H100", **required}]))
    assert list(schema.row_queries(table)) == [query]


@every_op
def test_each_required_field_is_asked_for_and_each_size_is_bounded(op):
    required = EXAMPLES[op.name][0]
    for name in required:
        with pytest.raises(QueryError, match=f"needs {name}"):
            check_shape(op, {key: v for key, v in required.items() if key != name}, "bf16")
    for field in op.fields:
        for bad in (-1, field.maximum + 1, float("nan"), "many"):
            with pytest.raises(QueryError, match="dtype" if field.kind == "dtype" else field.name):
                check_shape(op, required | {field.name: bad}, "bf16")


@every_op
@settings(max_examples=15)
@given(data=st.data(), device=st.sampled_from(DEVICES), copies=st.sampled_from([0, 1, COLD_COPIES]))
def test_formulas_are_finite_and_the_same_on_scalars_and_columns(op, data, device, copies):
    rows = data.draw(st.lists(shapes(op), min_size=1, max_size=3))
    element_bytes = DTYPES[device[1]].element_bytes
    model = data.draw(st.sampled_from(cost_models(op)))

    def figures(numbers):
        shape, result = op.named(numbers), cost(op, numbers, *device, copies, model)
        full, least = op.work(np, shape, element_bytes), op.least_work(np, shape, element_bytes)
        assert np.all(np.array(least) <= np.array(full) * (1 + 1e-9))
        assert np.all(np.isin(op.variant(shape), range(len(op.variants))))
        positive = [*full, *least, result.time_us, result.tile_m, result.tile_n, result.waves]
        assert all(np.all(np.greater(value, 0)) for value in positive)
        return np.array(np.broadcast_arrays(*positive, *result.features.values()), float)

    columns = figures(np.array(rows).T)
    assert np.isfinite(columns).all()
    np.testing.assert_allclose(columns.T, [figures(row) for row in rows], rtol=1e-9)


@every_op
def test_work_and_analytic_time_scale_with_a_large_batch(op):
    required, _, batch = EXAMPLES[op.name]
    size = 2**30 if batch == "numel" else 2**20
    grown = [batch, *(name for name in required if name.startswith("bytes_"))]
    small, large = (
        make_query(op.name, "H100", **required | dict.fromkeys(grown, n * size)) for n in (1, 8)
    )
    assert query_work(large).flops == pytest.approx(8 * query_work(small).flops)
    spec = listed_gpus()["H100-SXM"]
    times = [
        cost(op, as_numbers(op, query.values), spec, "bf16").time_us for query in (small, large)
    ]
    assert times[1] / times[0] == pytest.approx(8, rel=0.15)


@pytest.mark.parametrize(
    ("op", "change", "words"),
    [
        ("attention", {"kv_heads": 5}, "kv_heads=5 must divide n_heads=16"),
        ("attention", {"kv_heads": 32}, "kv_heads=32 must divide n_heads=16"),
        ("attention", {"kv_len": 511}, "kv_len=511 is less than seq=512"),
        ("moe", {"top_k": 65}, "top_k=65 must be at most experts=64"),
        ("moe", {"ep": 3}, "ep=3 must divide experts=64"),
        ("moe", {"tp": 1024}, "tp=1024 must be at most inter=768"),
        ("conv2d", {"groups": 3}, "groups=3 must divide c_in=64"),
        ("conv2d", {"kernel_size": 57}, "kernel_size=57 is larger than the padded 56 x 56"),
        ("conv", {"depth": 4}, "depth=4 needs dims=3 or more"),
        ("conv", {"stride_depth": 2}, "stride_depth=2 needs dims=3 or more"),
        ("conv", {"dilation_height": 28}, "The window is longer than height=56"),
        ("conv", {"transposed": True, "padding": 29}, "The padding crops all of width=56"),
        ("pool", {"dims": 1}, "height=56 needs dims=2 or more"),
        ("group_norm", {"groups": 5}, "groups=5 must divide channels=64"),
        ("gemm", {"layout": "tt"}, "layout='tt' must be one of: nt, nn, tn"),
        ("rms_norm", {"residual": True, "backward": True}, "residual has no backward pass"),
        ("all_reduce", {"gpus": 1}, "gpus=1 must be at least 2"),
    ],
)
def test_rules_between_fields_hold_for_one_query_and_in_a_table(op, change, words):
    row = {"op": op, "gpu": "H100", **EXAMPLES[op][0], **change}
    with pytest.raises(QueryError, match=words):
        make_query(**row)
    with pytest.raises(QueryError, match=f"row 0: {words}"):
        schema.check_queries(pd.DataFrame([row]))


GEMM = {"M": 3, "N": 32, "K": 16}
ROWS = {"rows": 3, "hidden": 10}
MLA = {"bs": 1, "seq": 1, "kv_len": 10, "n_heads": 2}
MOE = {"hidden": 8, "inter": 4, "experts": 8, "top_k": 2}


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "flops", "moved"),
    [
        ("gemm", "bf16", {"M": 1, "N": 28672, "K": 8192}, 469_762_048, 469_835_776),
        ("gemm", "fp32", GEMM, 3072, 4 * (512 + 48 + 96)),
        ("gemm", "fp16", GEMM | {"bias": True}, 3072, 2 * (512 + 48 + 96 + 32)),
        # Quantised weights, with 16-bit activations; nvfp4 has a one-byte scale for 16 values.
        ("gemm", "fp8", GEMM, 3072, 512 + 2 * (48 + 96)),
        ("gemm", "nvfp4", GEMM, 3072, 256 + 32 + 2 * (48 + 96)),
        ("bmm", "bf16", GEMM | {"bs": 5}, 5 * 3072, 5 * 2 * (512 + 48 + 96)),
        ("layer_norm", "bf16", ROWS, None, 2 * (30 + 30 + 10 + 10)),
        ("rms_norm", "bf16", ROWS, None, 2 * (30 + 30 + 10)),
        ("rms_norm", "bf16", ROWS | {"residual": True}, None, 2 * (60 + 60 + 10)),
        ("softmax", "fp32", ROWS, None, 4 * (30 + 30)),
        ("add", "bf16", {"numel": 7}, 7, 2 * 21),
        ("mul", "fp32", {"numel": 7}, 7, 4 * 21),
        ("gelu", "bf16", {"numel": 7}, None, 2 * 14),
        ("relu", "bf16", {"numel": 7}, 7, 2 * 14),
        ("silu_mul", "bf16", {"numel": 7}, None, 2 * 21),
        # An expert is three 8 x 4 matrices. One token reaches two, and a hundred reach all eight.
        ("moe", "bf16", MOE | {"tokens": 1}, 2 * 2 * 96, 2 * (2 * 96 + 16)),
        ("moe", "bf16", MOE | {"tokens": 100}, 2 * 200 * 96, 2 * (8 * 96 + 1600)),
        ("moe", "bf16", MOE | {"tokens": 100, "tp": 2, "ep": 2}, 2 * 100 * 48, 2 * (192 + 1600)),
        ("moe", "bf16", MOE | {"tokens": 1, "gated": False}, 2 * 2 * 64, 2 * (2 * 64 + 16)),
        ("gemm", "fp8", GEMM | {"quantize_input": False}, 3072, 512 + 48 + 2 * 96),
        # Four bits, with an 8-bit scale for 32 values.
        ("gemm", "mxfp4", GEMM, 3072, 256 + 16 + 2 * (48 + 96)),
        # Three rows reach three of the eight weights.
        ("grouped_gemm", "bf16", GEMM | {"groups": 8}, 3072, 2 * (3 * 512 + 48 + 96)),
        ("softmax", "fp32", ROWS | {"backward": True}, None, 4 * (30 + 30 + 30)),
        ("relu", "bf16", {"numel": 7, "backward": True}, 14, 2 * 21),
        ("reduction", "fp32", ROWS | {"over": "rows"}, 30, 4 * (30 + 10)),
        # Fused AdamW reads the parameter, its gradient and two moments, and writes three of them.
        ("optimizer", "fp32", {"numel": 30, "tensors": 2}, None, 4 * 30 * 7),
        # One query of 2 heads reads 10 latents of 576 values, and multiplies by 576 and by 512.
        ("mla", "bf16", MLA, 2 * 2 * 10 * 1088, 2 * (10 * 576 + 2 * 1088)),
        ("mla", "bf16", MLA | {"top_k": 4}, 2 * 2 * 4 * 1088, 2 * (4 * 576 + 2 * 1088)),
        ("all_reduce", "bf16", {"numel": 100, "gpus": 4}, 75, 2 * 200),
    ],
)
def test_work_by_hand(op, dtype, shape, flops, moved):
    counted = work(op, dtype, **shape)
    assert counted[1] == moved
    assert counted[0] == flops if flops else counted[0] >= shape.get("numel", 30)


def test_flops_agree_with_torch():
    torch = pytest.importorskip("torch")
    from torch.nn import functional
    from torch.utils.flop_counter import FlopCounterMode

    def counted(function, *sizes):
        with FlopCounterMode(display=False) as counter:
            function(*(torch.empty(size, device="meta") for size in sizes))
        return counter.get_total_flops()

    def gated_expert(x, gate, up, down):
        inner = functional.silu(functional.linear(x, gate)) * functional.linear(x, up)
        return functional.linear(inner, down)

    sizes = {"M": 7, "N": 33, "K": 20}
    assert work("gemm", **sizes)[0] == counted(functional.linear, (7, 20), (33, 20))
    assert work("gemm", **sizes, bias=True)[0] == counted(functional.linear, (7, 20), (33, 20), 33)
    assert work("bmm", bs=5, **sizes)[0] == counted(torch.bmm, (5, 7, 20), (5, 20, 33))
    # torch counts masked pairs too, so only unmasked attention can agree.
    unmasked = work("attention", bs=2, seq=9, kv_len=31, n_heads=4, head_dim=16, causal=False)
    keys = (2, 4, 31, 16)
    assert unmasked[0] == counted(
        functional.scaled_dot_product_attention, (2, 4, 9, 16), keys, keys
    )
    conv = {"bs": 2, "c_in": 6, "c_out": 9, "height": 11, "width": 14, "kernel_size": 3}
    options = {"stride": 2, "padding": 1, "groups": 3}
    strided = functools.partial(functional.conv2d, **options)
    assert work("conv2d", **conv, **options)[0] == counted(strided, (2, 6, 11, 14), (9, 2, 3, 3))
    routed = work("moe", tokens=6, hidden=16, inter=24, experts=8, top_k=2)
    assert routed[0] == counted(gated_expert, (12, 16), (24, 16), (24, 16), (16, 24))


def test_attention_counts_what_a_mask_leaves():
    heads = {"bs": 3, "n_heads": 6, "kv_heads": 2, "head_dim": 5, "kv_dtype": "fp8"}
    for seq, cached, window in itertools.product(range(1, 7), range(6), range(13)):
        # Aligned bottom-right: the last query sees the last key.
        behind = np.arange(cached, cached + seq)[:, None] - np.arange(cached + seq)
        mask = (behind >= 0) & (behind < (window or np.inf))
        flops = 2 * 2 * 3 * 6 * 5 * mask.sum()
        moved = 2 * (3 * 6 * seq * 5) * 2 + 2 * (3 * 2 * mask.any(axis=0).sum() * 5)
        shape = {"seq": seq, "kv_len": cached + seq, "window": window}
        assert work("attention", **heads, **shape) == (flops, moved), shape


def test_cross_attention_may_have_fewer_keys_than_queries():
    shape = {"bs": 1, "seq": 10, "kv_len": 3, "n_heads": 1, "head_dim": 4, "causal": False}
    assert work("attention", **shape) == (4 * 10 * 3 * 4, 2 * (2 * 40 + 2 * 12))


def test_featurize_shows_each_rows_work_tile_and_analytic_time():
    rows = [{"op": name, "gpu": "H100", **shape} for name, (shape, *_) in EXAMPLES.items()]
    frame = pd.DataFrame(rows, index=list(EXAMPLES))
    shown = latpred.featurize(frame)
    pd.testing.assert_frame_equal(shown[list(frame)], frame)
    for name, row in shown.iterrows():
        assert (row["flops"], row["bytes"]) == pytest.approx(work(name, **EXAMPLES[name][0]))
        assert row["intensity"] == pytest.approx(row["flops"] / row["bytes"])
    figures = shown[["tile_m", "tile_n", "waves", "analytic_ms"]].to_numpy(float)
    assert np.isfinite(figures).all() and (figures > 0).all()


def test_featurize_puts_the_ridge_where_the_datasheet_does():
    # An A100's 312 TFLOP/s over 1555 GB/s is 200.6 FLOPs a byte. These have 199.8 and 201.6.
    frame = pd.DataFrame({"op": "gemm", "gpu": "A100", "M": [210, 212], "N": 8192, "K": 8192})
    assert list(latpred.featurize(frame)["bound"]) == ["memory", "compute"]
    with pytest.raises(QueryError, match="cpu"):
        latpred.featurize(frame.assign(gpu="cpu"))


def test_the_baseline_by_hand():
    frame = pd.DataFrame({"op": "gemm", "gpu": "A100", "M": [1, 8192], "N": 8192, "K": 8192})
    expected_s = np.array([2 * (8192**2 + 2 * 8192) / 1555e9, 2 * 8192**3 / 312e12]) / 0.8 + 3e-6
    rows = schema.check_measurements(frame.assign(gpu_time_ms=1.0))
    np.testing.assert_allclose(features.baseline_ms(rows), expected_s * 1e3)
