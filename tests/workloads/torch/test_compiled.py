import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import latpred  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402

nn, F = torch.nn, torch.nn.functional
ROWS, WIDTH = 4096, 1024
TENSOR = 4 * ROWS * WIDTH  # bytes


def generated(result, phase="forward"):
    """Each generated kernel's reads and writes, in whole tensors."""
    ops = result.ops.query("phase == @phase and operator.str.startswith('fused')")
    sizes = [
        (round(x.bytes_in / TENSOR, 1), round(x.bytes_out / TENSOR, 1))
        for x in ops.itertuples()
        for _ in range(x.count)
    ]
    return [size for size in sizes if any(size)]


def test_a_chain_with_a_norm_is_one_kernel():
    def chain(x, y):
        summed = x + y.tanh()
        return summed * torch.rsqrt(summed.pow(2).mean(-1, keepdim=True) + 1e-6)

    result = step(chain, meta(ROWS, WIDTH), meta(ROWS, WIDTH), compiled=True)
    assert generated(result) == [(2, 1)] and result.launches == 1


def test_a_product_ends_a_kernel_and_a_repeated_cast_is_dropped():
    model = Apply(lambda q, k, x: q(x).relu() * k(x), linear(WIDTH, WIDTH), linear(WIDTH, WIDTH))
    result = step(model, meta(ROWS, WIDTH), autocast="bf16", compiled=True)
    assert sorted(generated(result)) == [(0.2, 0.1), (0.2, 0.1), (1, 0.5), (1, 0.5)]
    assert calls(result, "op")["gemm"] == 2


def test_a_reduction_across_rows_needs_a_second_pass():
    result = step(lambda x: x - x.mean(0), meta(ROWS, WIDTH), compiled=True)
    assert generated(result) == [(1, 0), (1, 1)]


def test_the_backward_pass_recomputes_what_is_cheap():
    def chain(x):
        return x.sin().exp().tanh().cos()

    eager, compiled = (
        step(chain, meta(ROWS, WIDTH, grad=True), train=True, compiled=c) for c in (False, True)
    )
    assert generated(compiled) == [(1, 0)] and generated(compiled, "backward") == [(1, 1)]
    assert eager.peak_memory_gb - compiled.peak_memory_gb > 3 * TENSOR / 1e9


def test_dropouts_mask_is_stored_and_not_drawn_again():
    model = Apply(lambda f, x: f(F.dropout(f(x))), linear(WIDTH, WIDTH, bias=False))
    result = step(model, meta(ROWS, WIDTH), train=True, optimizer=None, compiled=True)
    assert generated(result) == [(1, 1.2), (1, 0)]  # and the loss
    assert (1.2, 1) in generated(result, "backward")


def test_an_unaligned_gemm_is_padded_and_convolutions_go_channels_last():
    head = linear(768, 50257, bias=False, dtype=torch.bfloat16)
    result = step(head, meta(4096, 768, dtype=torch.bfloat16), compiled=True)
    assert calls(result, "N") == {50264: 1}
    with torch.device("meta"):
        network = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    result = step(network, meta(8, 16, 32, 32), compiled=True)
    assert calls(result, "op", "channels_last") == {("conv2d", True): 1} and len(result.ops) == 2


MOVES = {
    "tanh": lambda a, b: a.tanh(),
    "add": torch.add,
    "in place": lambda a, b: a.clone().mul_(b),
    "softmax": lambda a, b: a.softmax(-1),
    "columns": lambda a, b: a - b.sum(0),
    "product": lambda a, b: a @ b.T,
    "dropout": lambda a, b: F.dropout(a),
}


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 9)), min_size=1, max_size=6))
def test_compiling_any_graph_keeps_its_products_and_never_adds_traffic(moves):
    def forward(x):
        values = [x]
        for name, other in moves:
            values.append(MOVES[name](values[-1], values[other % len(values)]))
        return values[-1]

    traced = latpred.trace_step(Apply(forward), meta(512, 512, grad=True), train=True)
    eager, compiled = (traced.predict("H100", compiled=c) for c in (False, True))
    products = [calls(each, "op").get("gemm", 0) for each in (eager, compiled)]
    assert products[1] <= products[0] and bool(products[1]) == bool(products[0])
    assert 0 < compiled.ops["bytes"].sum() <= eager.ops["bytes"].sum()
