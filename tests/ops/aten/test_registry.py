import json
import subprocess
import sys

import pytest

from latpred import predict_module
from latpred.measurements.profiler.trace import Inputs
from latpred.measurements.readers.torch_traces import recorded_calls
from latpred.ops.aten.registry import Tensor, Unusable, find_rule, match, rule

torch = pytest.importorskip("torch")
F = torch.nn.functional
sdpa = F.scaled_dot_product_attention

QKV = [(2, 4, 16, 8)] * 3
LONGER_KEYS = [(2, 4, 16, 8), (2, 4, 24, 8), (2, 4, 24, 8)]
HEADS = {"bs": 2, "n_heads": 4, "kv_heads": 4, "head_dim": 8, "window": 0}
PREFILL = {"op": "attention", **HEADS, "seq": 16, "kv_len": 16}
GEMM = {"op": "gemm", "M": 6, "N": 16, "K": 8, "layout": "nn"}

# The function, its inputs' sizes, and its op; or words of why it is not exactly one; or those
# words, with the pattern and the bytes read of the general op that prices it.
CALLS = {
    "mm": (torch.mm, [(6, 8), (8, 16)], GEMM | {"bias": False}),
    "addmm": (torch.addmm, [(16,), (6, 8), (8, 16)], GEMM | {"bias": True}),
    "expanded bias": (
        lambda bias, a, b: torch.addmm(bias.expand(6, 16), a, b),
        [(16,), (6, 8), (8, 16)],
        GEMM | {"bias": True},
    ),
    "linear": (F.linear, [(2, 3, 8), (16, 8), (16,)], GEMM | {"bias": True, "layout": "nt"}),
    "weight's gradient": (
        lambda a, b: a.T @ b,
        [(8, 6), (8, 16)],
        GEMM | {"bias": False, "layout": "tn"},
    ),
    "bmm": (torch.bmm, [(3, 6, 8), (3, 8, 16)], GEMM | {"op": "bmm", "bs": 3}),
    "attention": (sdpa, QKV, PREFILL | {"causal": False}),
    "causal": (lambda *x: sdpa(*x, is_causal=True), QKV, PREFILL | {"causal": True}),
    "decode": (
        lambda *x: sdpa(*x, enable_gqa=True),
        [(2, 4, 1, 8), (2, 2, 24, 8), (2, 2, 24, 8)],
        PREFILL | {"seq": 1, "kv_len": 24, "kv_heads": 2, "causal": True},
    ),
    "layer_norm": (
        lambda x: F.layer_norm(x, [4, 5]),
        [(2, 3, 4, 5)],
        {"op": "layer_norm", "rows": 6, "hidden": 20},
    ),
    "rms_norm": (
        lambda x: F.rms_norm(x, [8]),
        [(6, 8)],
        {"op": "rms_norm", "rows": 6, "hidden": 8},
    ),
    "softmax": (lambda x: x.softmax(1), [(6, 8)], {"op": "softmax", "rows": 6, "hidden": 8}),
    "gelu": (F.gelu, [(6, 8)], {"op": "gelu", "numel": 48}),
    "relu_": (torch.relu_, [(6, 8)], {"op": "relu", "numel": 48}),
    "add": (torch.add, [(1, 6, 8), (6, 8)], {"op": "add", "numel": 48}),
    "both transposed": (lambda a, b: a.T * b.T, [(6, 8)] * 2, {"op": "mul", "numel": 48}),
    "whole addend": (torch.addmm, [(6, 16), (6, 8), (8, 16)], "whole matrix"),
    "baddbmm": (torch.baddbmm, [(3, 6, 16), (3, 6, 8), (3, 8, 16)], "adds a tensor"),
    "top-left": (lambda *x: sdpa(*x, is_causal=True), LONGER_KEYS, "top-left"),
    "dropout": (
        lambda *x: sdpa(*x, dropout_p=0.1),
        QKV,
        PREFILL | {"causal": False, "dropout": True},
    ),
    "mask": (sdpa, [*QKV, (16, 16)], PREFILL | {"causal": False, "mask": True}),
    "wider values": (sdpa, [*QKV[:2], (2, 4, 16, 16)], "differ in width"),
    "3-D attention": (sdpa, [(4, 16, 8)] * 3, "not 4-D"),
    "first axis": (lambda x: x.softmax(0), [(6, 8)], "last axis"),
    "log_softmax": (
        lambda x: torch._log_softmax(x, 1, False),
        [(6, 8)],
        {"op": "log_softmax", "rows": 6, "hidden": 8},
    ),
    "silu": (F.silu, [(6, 8)], {"op": "silu", "numel": 48}),
    "one transposed": (
        lambda a, b: a + b.T,
        [(6, 8), (8, 6)],
        ("not contiguous", "transposed", 384),
    ),
    "mixed": (
        lambda a, b: a.view(torch.bfloat16) + b,
        [(6, 4), (6, 8)],
        ("mixed dtypes", "cast", 288),
    ),
    "scalar": (lambda x: x * 2, [(6, 8)], ("a scalar", "contiguous", 192)),
    "broadcast": (torch.add, [(6, 1), (1, 6)], ("a broadcast", "strided", 48)),
    "expanded": (lambda a, b: a + b.expand(6, 8), [(6, 8), (8,)], ("a broadcast", "strided", 224)),
}


class Apply(torch.nn.Module):
    def forward(self, function, *inputs):
        return function(*inputs)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """What the trace adapter makes of the outermost operator with a rule, in each call."""
    with torch.profiler.profile(record_shapes=True) as profile:
        for name, (function, sizes, _) in CALLS.items():
            inputs = list(map(torch.ones, sizes))
            with torch.profiler.record_function(name):
                function(*inputs)
    path = tmp_path_factory.mktemp("profile") / "trace.json"
    profile.export_chrome_trace(str(path))
    events = [e for e in json.loads(path.read_text())["traceEvents"] if e.get("ph") == "X"]
    rows, name = {}, None
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if event["name"] in CALLS:
            name = event["name"]
        elif find_rule(event["name"]) and name not in rows:
            rows[name] = recorded_calls.to_rows(event["name"], Inputs.of(event["args"]), [])
    return rows


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_the_same_op_live_and_recorded(recorded, name):
    function, sizes, expected = CALLS[name]
    ops = predict_module(Apply(), function, *map(torch.ones, sizes), gpu="H100").ops
    (live,) = ops.to_dict("records")
    if isinstance(expected, tuple):
        why, pattern, bytes_in = expected
        assert (live["op"], live["pattern"], live["bytes_in"]) == ("elementwise", pattern, bytes_in)
        assert why in recorded[name]
    elif isinstance(expected, str):
        assert live["pricing"] == "nearest op"
        assert expected in live["remark"] and expected in recorded[name]
    else:
        assert recorded[name] == [expected | {"dtype": "fp32", "backend": None}]
        assert {field: live[field] for field in expected} == expected
        assert (live["pricing"], live["dtype"]) == ("modelled", "fp32")


@pytest.mark.parametrize(
    "operator",
    [
        "scaled_dot_product_attention",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
        "_flash_attention_forward",
    ],
)
def test_attention_signatures_follow_torchs_schemas(operator):
    schema = [
        argument.name for argument in getattr(torch.ops.aten, operator).default._schema.arguments
    ]
    theirs = dict(zip(find_rule(f"aten::{operator}").arguments, schema, strict=False))
    assert (theirs["v"], theirs["dropout"], theirs["causal"]) == ("value", "dropout_p", "is_causal")
    assert theirs.get("mask", "attn_mask") in ("attn_mask", "attn_bias")
    assert theirs.get("window_left", "window_size_left") == "window_size_left"


def test_a_second_rule_for_an_operator_is_refused():
    with pytest.raises(ValueError, match="aten::mm already has a rule"):
        rule("aten::mm(a, b)")(lambda call: None)


def test_block_scales_make_a_gemm_only_the_nearest_op():
    a, b = Tensor((256, 512), "fp8"), Tensor((512, 128), "fp8")
    assert not match("aten::_scaled_mm", [a, b, Tensor((256, 1), "fp32")]).stands_for
    assert "block" in match("aten::_scaled_mm", [a, b, Tensor((256, 4), "fp32")]).stands_for
    with pytest.raises(Unusable, match="aten::cumsum is not an op"):
        match("aten::cumsum", [a])


def test_the_rules_import_no_torch():
    code = "import sys, latpred.ops.aten; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
