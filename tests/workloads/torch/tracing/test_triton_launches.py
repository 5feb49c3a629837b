"""A Triton kernel's launch is traced without a GPU, however it is made."""

import functools

import pandas as pd
import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

import latpred  # noqa: E402
from small_modules import calls, meta, step  # noqa: E402

X = meta(2**24)


@triton.jit
def double_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target = out_ptr + at
    tl.store(target, 2 * tl.load(x_ptr + at, at < n), at < n)


tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (512, 1024)], key=["n"])(
    double_kernel
)


def launch(kernel, x, **options):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), **options)
    return out


@torch.library.triton_op("triton_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return launch(torch.library.wrap_triton(tuned), x.relu())


LAUNCHES = {
    "raw": lambda x: launch(double_kernel, x.relu(), BLOCK=512, num_warps=4),
    "autotuned": lambda x: launch(tuned, x.relu()),
    "wrapped": lambda x: launch(torch.library.wrap_triton(tuned), x.relu()),
    "triton_op": double,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("how", LAUNCHES)
def test_a_kernel_is_named_first_or_priced_by_its_stand_in(how, compiled):
    result = step(LAUNCHES[how], X, compiled=compiled)
    assert result.notes[0].startswith("double_kernel") and len(result.ops) == 2
    assert result.ops["bytes"].tolist() == [2 * 4 * 2**24] * 2

    def stand_in(x, out, n, BLOCK):
        return {"op": "gelu", "numel": n // BLOCK}

    priced = step(LAUNCHES[how], X, stand_ins={"double_kernel": stand_in}, compiled=compiled)
    assert calls(priced, "numel", "dtype", op="gelu") == {(2**24 // 512, "fp32"): 1}
    assert priced.bandwidth_share == 0 and not tuned.cache


def test_a_triton_op_with_a_stand_in_is_priced_as_a_whole():
    result = step(double, X, stand_ins={double: lambda x: {"op": "gelu", "numel": x.numel()}})
    assert calls(result, "op") == {"gelu": 1}
    assert "triton_test::double" in step(double, X).notes[0]


def test_a_kernel_in_a_backward_pass_counts_there():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: launch(tuned, x.contiguous()))

    stand_ins = {tuned: lambda x, *_: {"op": "gelu", "numel": x.numel()}}
    result = step(Double.apply, meta(4096, grad=True), train=True, stand_ins=stand_ins)
    assert calls(result, "phase", op="gelu") == {"forward": 1, "backward": 1}


def test_a_launch_with_missing_arguments_is_an_error_and_triton_is_left_as_it_was():
    run = triton.JITFunction.run
    with pytest.raises(latpred.LatpredError, match="BLOCK"):
        step(lambda x: double_kernel[(1,)](x, x, 1), X)
    assert triton.JITFunction.run is run


def test_a_learned_kernel_is_priced_in_the_configuration_that_its_autotuner_would_pick():
    rows = [(2**power, block) for power in range(18, 27) for block in (512, 1024)]
    table = pd.DataFrame(rows, columns=["n", "BLOCK"]).assign(gpu="H100", dtype="fp32")
    table["gpu_time_ms"] = 0.004 + table.n / table.BLOCK * 4e-6
    latpred.learn(table, name="double_kernel", sizes=["n"], config=["BLOCK"])
    for options, kernel, block in (({}, tuned, 1024), ({"BLOCK": 512}, double_kernel, 512)):
        result = step(functools.partial(launch, kernel, **options), X)
        assert result.gpu_time_ms == pytest.approx(0.004 + 2**24 / block * 4e-6)


@torch.library.custom_op("triton_test::without_fake", mutates_args=())
def without_fake(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return launch(tuned, x)


def test_a_custom_operator_is_opened_only_for_a_kernel_that_has_a_stand_in():
    assert step(without_fake, X).notes[0].startswith("triton_test::without_fake")
    stand_ins = {"double_kernel": lambda x, out, n: {"op": "gelu", "numel": n}}
    assert calls(step(without_fake, X, stand_ins=stand_ins), "op") == {"gelu": 1}


def test_a_launcher_may_ask_about_its_card():
    def by_card(x):
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count
        return x[: sms * (2 if torch.cuda.get_device_capability() >= (8, 9) else 1)].relu()

    traced = latpred.trace_step(by_card, X)
    sizes = [traced.predict(gpu).ops["numel"].item() for gpu in ("H100", "A100-80GB", "L4")]
    assert sizes == [2 * 132, 108, 2 * 58]


def test_tensors_in_a_tuple_count_and_a_launch_on_addresses_is_named():
    paired = step(lambda x: double_kernel[(1,)]((x, x.relu()), x.new_empty(1), 1, BLOCK=1), X)
    assert paired.ops["bytes"].tolist()[-1] == 2 * 4 * 2**24 + 4
    blind = step(lambda x: double_kernel[(1,)](x.data_ptr(), x.data_ptr(), 1, BLOCK=1), X)
    assert blind.notes[0].startswith("double_kernel") and "no tensors" in " ".join(blind.notes)
