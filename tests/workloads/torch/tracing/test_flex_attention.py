"""Flex attention, and torch's other operators that take functions."""

import functools

import pytest

torch = pytest.importorskip("torch")

from torch._higher_order_ops.out_dtype import out_dtype  # noqa: E402
from torch._higher_order_ops.scan import scan  # noqa: E402
from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # noqa: E402

import latpred  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402

BF16, SEQ = torch.bfloat16, 2048
Q, K = meta(2, 16, SEQ, 64, dtype=BF16, grad=True), meta(2, 4, SEQ, 64, dtype=BF16, grad=True)
DOCUMENTS = torch.arange(SEQ) // 512
# Each with the blocks that it keeps, of 16 x 16.
MASKS = {
    "window": (lambda b, h, q, k: (q >= k) & (q - k < 128), 16 + 15),
    "documents": (lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k], 4 * 4 * 4),
    "all": (lambda b, h, q, k: q >= 0, 256),
}


def attention_flops(result, phase="forward"):
    rows = result.ops[(result.ops["op"] == "attention") & (result.ops["phase"] == phase)]
    return rows["flops"].sum()


def test_it_is_unfused_unless_it_is_compiled():
    q = meta(2, 16, 12288, 64, dtype=BF16)
    traced = latpred.trace_step(Apply(flex_attention), (q, q, q))
    eager, compiled = (traced.predict("H100", compiled=flag) for flag in (False, True))
    assert eager.peak_memory_gb > 2 * 16 * 12288**2 * 4 / 1e9 > 10 * compiled.peak_memory_gb
    assert calls(eager, "dtype", op="bmm") == {"fp32": 1, "bf16": 1}
    assert compiled.gpu_time_ms == pytest.approx(3.6, rel=0.2)
    advice = next(each for each in eager.advice if each.code == "compile")
    assert advice.saves_ms == pytest.approx(eager.gpu_time_ms - compiled.gpu_time_ms)


def test_compiling_it_inside_the_program_fuses_it_and_runs_no_compiler():
    def never(*_):
        raise AssertionError("the compiler ran")

    compiled = torch.compile(flex_attention, backend=never, fullgraph=True)
    inner = torch.compile(Apply(flex_attention), backend=never)
    for module in (Apply(compiled), Apply(lambda f, *x: f(*x), inner), inner):
        result = step(module, Q, Q, Q, train=True)
        assert calls(result, "phase", op="attention") == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("made", ["inside", "cpu", "meta"])
@pytest.mark.parametrize("name", MASKS)
def test_only_the_blocks_that_the_mask_keeps_are_computed(name, made):
    mask_mod, blocks = MASKS[name]
    make = functools.partial(create_block_mask, mask_mod, None, None, SEQ, SEQ)
    if made == "meta" and name == "documents":
        mask = make("cpu").to("meta")
    else:
        mask = None if made == "inside" else make(made)

    def attend(q, k):
        return flex_attention(q, k, k, block_mask=mask or make(), enable_gqa=True)

    result = step(attend, Q, K, train=True, compiled=True)
    flops = 4 * 2 * 16 * 64 * blocks * 128**2
    assert attention_flops(result) == pytest.approx(flops, rel=0.02)
    assert attention_flops(result, "backward") == pytest.approx(2.5 * flops, rel=0.02)


def test_a_long_causal_mask_is_causal_attention():
    def attend(q):
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 32768, 32768, "cuda")
        return flex_attention(q, q, q, block_mask=mask)

    result = step(attend, meta(1, 8, 32768, 64, dtype=BF16), compiled=True)
    assert calls(result, "causal", "seq", op="attention") == {(True, 32768): 1}


def test_a_mask_of_unknown_data_keeps_every_block_and_says_so():
    def attend(q, gates):
        mask = create_block_mask(lambda b, h, q, k: gates[k] > 0, None, None, SEQ, SEQ)
        return flex_attention(q, q, q, block_mask=mask)

    result = step(attend, Q, meta(SEQ), compiled=True)
    assert attention_flops(result) == 4 * 2 * 16 * 64 * SEQ**2
    assert any("every block" in note for note in result.notes)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_score_mods_parameter_is_trained(compiled):
    def attend(bias, q):
        def score_mod(score, b, h, q, k):
            return 20 * torch.tanh(score / 20) + bias.weight[h, (q - k).abs()]

        return flex_attention(q, q, q, score_mod)

    module = Apply(attend, linear(SEQ, 16, bias=False))
    result = step(module, meta(2, 16, SEQ, 64), train=True, compiled=compiled, autocast="bf16")
    assert result.optimizer_gb == pytest.approx(2 * 4 * 16 * SEQ / 1e9, rel=0.01)
    products = calls(result, "phase", op="attention" if compiled else "bmm")
    assert products == (
        {"forward": 1, "backward": 1} if compiled else {"forward": 2, "backward": 5}
    )


def test_cond_takes_the_branch_that_known_values_choose():
    def choose(x, n):
        return torch.cond(n.sum() > 2, torch.relu, torch.nn.functional.gelu, (x,))

    for n, op in ((3, "relu"), (1, "gelu")):
        assert op in calls(step(choose, meta(64), torch.ones(n, dtype=torch.long)), "op")


def test_loops_run_their_bodies_as_often_as_they_would():
    def repeat(w, x, i):
        return torch.while_loop(lambda i, x: i < 5, lambda i, x: (i + 1, x @ w), (i, x))[1]

    def converge(w, x):
        return torch.while_loop(lambda x: x.sum() > 1, lambda x: (x @ w,), (x,))

    def recur(w, xs):
        return scan(lambda h, x: (h @ w + x, h + 1), xs[0], xs)[1]

    w = meta(64, 64, grad=True)
    assert calls(step(repeat, w, meta(8, 64), torch.tensor(0)), "op")["gemm"] == 5
    assert calls(step(converge, w, meta(8, 64)), "op")["gemm"] == 1
    assert calls(step(recur, w, meta(7, 8, 64), train=True), "phase", op="gemm")["forward"] == 7


def test_an_integer_product_with_a_wider_result_stays_in_int8():
    def multiply(a):
        return out_dtype(torch.ops.aten.mm.default, torch.int32, a, a)

    assert calls(step(multiply, meta(256, 256, dtype=torch.int8)), "op", "dtype") == {
        ("gemm", "int8"): 1
    }
