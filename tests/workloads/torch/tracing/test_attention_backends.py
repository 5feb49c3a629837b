"""Attention gets the backend that torch picks on each card, or its unfused path."""

import pickle
import random

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.bias import causal_lower_right  # noqa: E402
from torch.utils import checkpoint  # noqa: E402

import latpred  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402

sdpa = torch.nn.functional.scaled_dot_product_attention
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN, MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH
CARDS = ("H100", "A100-80GB", "RTX4090", "T4", "MI300X")


def backends(result):
    rows = result.ops[result.ops["op"] == "attention"]
    names = [name.removeprefix("aten::_scaled_dot_product_") for name in rows["operator"]]
    return " ".join(dict.fromkeys(name.partition("_")[0] for name in names)) or "math"


def call(dtype=FP16, heads=8, keys=64, width=64, v_width=None, mask=None, grad=False, **options):
    q, k = meta(2, 8, 64, width, dtype=dtype, grad=grad), meta(2, heads, keys, width, dtype=dtype)
    v = meta(2, heads, keys, v_width or width, dtype=dtype)
    masks = [meta(*mask, dtype=dtype)] if mask else []
    return Apply(lambda *x: sdpa(*x, enable_gqa=heads < 8, **options)), (q, k, v, *masks)


def forced(*args, **options):
    def attend(q):
        with sdpa_kernel(*args, **options):
            return sdpa(q, q, q)

    return Apply(attend)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "cudnn flash flash efficient flash"),
        ({"dtype": FP32}, "efficient efficient efficient efficient efficient"),
        ({"heads": 2}, "cudnn flash flash math flash"),
        ({"mask": (64, 64)}, "cudnn efficient efficient efficient efficient"),
        ({"mask": (8, 64, 64)}, "efficient efficient efficient efficient efficient"),
        ({"mask": (64, 64), "heads": 2}, "cudnn math math math math"),
        ({"width": 20}, "flash flash flash math flash"),
        ({"width": 512}, "efficient efficient efficient efficient flash"),
        ({"width": 192, "v_width": 128}, "cudnn efficient efficient efficient math"),
        ({"keys": 1}, "flash flash flash efficient flash"),
        ({"keys": 128, "is_causal": True}, "cudnn efficient efficient efficient efficient"),
        ({"width": 208, "grad": True}, "cudnn flash efficient efficient flash"),
    ],
    ids=str,
)
def test_each_card_gets_the_backend_of_torchs_rules(options, expected):
    traced = latpred.trace_step(*call(**options), train=options.get("grad", False))
    assert " ".join(backends(traced.predict(gpu)) for gpu in CARDS) == expected


def test_blackwells_cudnn_takes_no_wide_heads_but_deepseeks():
    for widths, expected in (((256, 256), "flash"), ((192, 128), "cudnn"), ((128, 128), "cudnn")):
        traced = latpred.trace_step(*call(width=widths[0], v_width=widths[1]), gpus=["H100"])
        assert [backends(traced.predict(gpu)) for gpu in ("H100", "B200")] == ["cudnn", expected]


def test_masked_grouped_queries_hold_their_scores_but_on_hopper():
    q, k = meta(1, 32, 16384, 128, dtype=BF16), meta(1, 8, 16384, 128, dtype=BF16)
    mask = meta(1, 1, 16384, 16384, dtype=BF16)
    traced = latpred.trace_step(Apply(lambda *x: sdpa(*x, enable_gqa=True)), (q, k, k, mask))
    unfused, fused = traced.predict("RTX4090"), traced.predict("H100")
    assert unfused.peak_memory_gb > 32 * 16384**2 * 4 / 1e9 and not unfused.fits
    assert fused.peak_memory_gb < 2 and any("run unfused" in note for note in unfused.notes)


def test_a_forced_backend_is_priced_as_that_backend():
    q, shape = meta(2, 16, 12288, 64, dtype=BF16), {"bs": 2, "seq": 12288, "n_heads": 16}
    for backend, name in ((EFFICIENT, "efficient"), (FLASH, "flash"), (CUDNN, "cudnn")):
        alone = latpred.predict(
            "attention", gpu="H100", backend=name, head_dim=64, causal=False, **shape
        )
        assert step(forced(backend), q).gpu_time_ms == pytest.approx(alone.gpu_time_ms)
    assert step(forced(MATH), q).peak_memory_gb > 2 * 16 * 12288**2 * 4 / 1e9


def test_a_list_keeps_the_cards_order_unless_it_sets_the_priority():
    q = meta(2, 8, 64, 64, dtype=BF16)
    assert backends(step(forced([EFFICIENT, FLASH]), q)) == "flash"
    assert backends(step(forced([FLASH, CUDNN]), q)) == "cudnn"
    assert backends(step(forced([EFFICIENT, FLASH], set_priority=True), q)) == "efficient"
    assert backends(step(forced([FLASH, EFFICIENT, MATH, CUDNN], set_priority=True), q)) == "flash"


def test_equal_calls_keep_their_own_backends_going_backward():
    both = Apply(lambda a, b, q: a(q) + b(q), forced(FLASH), forced(EFFICIENT))
    result = step(both, meta(2, 8, 64, 64, dtype=BF16, grad=True), train=True)
    assert calls(result, "operator", op="attention", phase="backward") == {
        "aten::_scaled_dot_product_efficient_attention_backward": 1,
        "aten::_scaled_dot_product_flash_attention_backward": 1,
    }


def test_switches_around_the_call_count_and_those_inside_it_are_undone():
    with sdpa_kernel([EFFICIENT, MATH]):
        traced = latpred.trace_step(*call())
    assert [backends(traced.predict(gpu)) for gpu in ("H100", "MI100")] == ["efficient", "math"]

    def without_cudnn(q):
        torch.backends.cuda.enable_cudnn_sdp(False)
        return sdpa(q, q, q)

    order = torch._C._get_sdp_priority_order()
    assert backends(step(without_cudnn, meta(2, 8, 64, 64, dtype=BF16))) == "flash"
    assert torch.backends.cuda.cudnn_sdp_enabled() and torch._C._get_sdp_priority_order() == order


def test_a_forced_backend_that_cannot_take_the_call_is_an_error_on_that_card():
    traced = latpred.trace_step(forced(FLASH), meta(2, 8, 64, 64, dtype=FP16))
    assert backends(traced.predict("A100-80GB")) == "flash"
    with pytest.raises(latpred.LatpredError, match=r"flash needs compute capability 8\.0"):
        traced.predict("T4")
    with pytest.raises(latpred.LatpredError, match="flash takes only fp16 and bf16"):
        latpred.trace_step(forced(FLASH), meta(2, 8, 64, 64))


def test_a_program_may_catch_that_error_as_it_would_torchs():
    def attend(first, second, q):
        try:
            return first(q)
        except RuntimeError:
            return second(q)

    module = Apply(attend, forced(FLASH), forced(EFFICIENT))
    assert backends(step(module, meta(2, 8, 64, 64, dtype=FP16), gpu="V100")) == "efficient"


def test_the_efficient_kernel_needs_a_masks_rows_padded():
    module, inputs = call(keys=49, mask=(2, 8, 64, 49))
    padded = [
        "aten::constant_pad_nd" in calls(step(module, *inputs, gpu=gpu), "operator")
        for gpu in ("H100", "L4")
    ]
    assert padded == [False, True]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 1), ({"heads": 2, "dtype": BF16}, 1), ({"heads": 2}, 2)]
)
def test_a_program_is_traced_again_only_where_its_path_differs(options, expected):
    runs, (inner, inputs) = [], call(**options)
    traced = latpred.trace_step(Apply(lambda f, *x: runs.append(1) or f(*x), inner), inputs)
    for gpu in ("H100", "A100-80GB", "RTX4090", "MI300X"):
        traced.predict(gpu)
    assert len(runs) == expected


def test_a_later_change_of_the_module_does_not_reach_its_trace():
    inner, inputs = call(heads=2)
    module = Apply(lambda f, layer, *x: layer(f(*x)), inner, linear(64, 64, dtype=FP16))
    traced, before = latpred.trace_step(module, inputs), step(module, *inputs, gpu="T4")
    module.parts[1] = linear(64, 4096, dtype=FP16)
    for each in (traced, pickle.loads(pickle.dumps(traced))):
        assert each.predict("T4").gpu_time_ms == before.gpu_time_ms


def test_a_card_without_any_fused_kernel_is_traced_later_if_the_program_is_the_same():
    inner, inputs = call()
    module = Apply(lambda f, layer, *x: layer(f(*x)), inner, linear(64, 64, dtype=FP16))
    traced = latpred.trace_step(module, inputs)
    module.parts[1] = linear(64, 4096, dtype=FP16)
    for each in (traced, pickle.loads(pickle.dumps(traced))):
        with pytest.raises(latpred.LatpredError, match="a trace of its own"):
            each.predict("MI100")


def test_one_trace_for_many_cards_agrees_with_a_trace_for_each():
    draw = random.Random(0)
    for _ in range(6):
        module, inputs = call(
            dtype=draw.choice([FP16, FP32]),
            heads=draw.choice([2, 8]),
            keys=64,
            width=draw.choice([20, 64, 256]),
            mask=draw.choice([None, (64, 64)]),
            dropout_p=draw.choice([0.0, 0.1]),
            grad=True,
        )
        traced = latpred.trace_step(module, inputs, train=True)
        for gpu in draw.sample([*CARDS, "P100-PCIE-16GB", "MI100"], 2):
            shared, own = traced.predict(gpu), step(module, *inputs, gpu=gpu, train=True)
            assert (shared.wall_ms, shared.peak_memory_gb) == (own.wall_ms, own.peak_memory_gb)


def test_a_causal_mask_from_the_lower_right_goes_to_flash_where_there_is_one():
    q, k = meta(2, 8, 128, 64, dtype=FP16), meta(2, 8, 512, 64, dtype=FP16)
    attend = Apply(lambda q, k: sdpa(q, k, k, causal_lower_right(128, 512)))
    traced = latpred.trace_step(attend, (q, k))
    assert calls(traced.predict("H100"), "causal", "kv_len", op="attention") == {(True, 512): 1}
    assert [backends(traced.predict(gpu)) for gpu in ("H100", "T4")] == ["flash", "efficient"]


def test_packed_sequences_are_flash_attention_on_each():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    q, offsets = (
        meta(8192, 16, 64, dtype=BF16, grad=True),
        torch.arange(9, dtype=torch.int32) * 1024,
    )

    def attend(q, offsets):
        return varlen.varlen_attn(q, q, q, offsets, offsets, 1024, 1024, window_size=(-1, 0))

    assert calls(step(attend, q, offsets, train=True), "phase", "bs", "seq", "causal") == {
        ("forward", 8, 1024, True): 1,
        ("backward", 8, 1024, True): 1,
    }


def test_selective_checkpointing_sees_the_operator_of_the_cards_backend():
    def saving_flash():
        saved = [torch.ops.aten._scaled_dot_product_flash_attention.default]
        return checkpoint.create_selective_checkpoint_contexts(saved)

    def block(q):
        return checkpoint.checkpoint(
            lambda q: sdpa(q, q, q).sin(), q, use_reentrant=False, context_fn=saving_flash
        )

    traced = latpred.trace_step(block, meta(2, 8, 64, 64, dtype=BF16, grad=True), train=True)
    launched = [calls(traced.predict(gpu), "op")["attention"] for gpu in ("A100-80GB", "H100")]
    assert launched == [2, 3]  # cuDNN's is not in the list, and so runs again


def test_a_trace_for_named_cards_leaves_the_others_until_they_are_asked_for():
    runs, (inner, inputs) = [], call(heads=2)
    module = Apply(lambda f, *x: runs.append(1) or f(*x), inner)
    traced = latpred.trace_step(module, inputs, gpus=["H100", "L4"])
    assert len(runs) == 1 and backends(traced.predict("T4")) == "math"
    with pytest.raises(latpred.LatpredError, match="list of one or more cards"):
        latpred.trace_step(module, inputs, gpus="H100")
