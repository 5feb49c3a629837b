"""Custom operators and Triton kernels are priced by what is known of them, or else named first."""

import pandas as pd
import pytest

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import register_flop_formula  # noqa: E402

import latpred  # noqa: E402
from small_modules import Apply, calls, meta, step  # noqa: E402

Tensor, BF16 = torch.Tensor, torch.bfloat16
A, B = meta(4096, 2048, dtype=BF16), meta(2048, 8192, dtype=BF16)


def product(name):
    @torch.library.custom_op(f"stand_ins::{name}", mutates_args=())
    def op(a: Tensor, b: Tensor, repeats: int = 1) -> Tensor:
        return a @ b

    op.register_fake(lambda a, b, repeats=1: a.new_empty(a.shape[0], b.shape[1]))
    return op


opaque, counted, timed = map(product, ("opaque", "counted", "timed"))
register_flop_formula(torch.ops.stand_ins.counted)(lambda a, b, **_: 2 * a[0] * a[1] * b[1])


def as_gemm(a, b):
    return {"op": "gemm", "M": a.shape[0], "N": b.shape[1], "K": a.shape[1]}


def gemm_ms(a=A, b=B, gpu="H100", **options):
    return latpred.predict(gpu=gpu, **as_gemm(a, b), **options).gpu_time_ms


@pytest.mark.parametrize("key", ["stand_ins::opaque", opaque, torch.ops.stand_ins.opaque.default])
def test_a_stand_in_prices_its_operator_on_every_card(key):
    traced = latpred.trace_step(Apply(opaque), (A, B), stand_ins={key: as_gemm})
    for gpu in ("H100", "L4"):
        result = traced.predict(gpu)
        assert result.gpu_time_ms == pytest.approx(gemm_ms(gpu=gpu))
        assert result.bandwidth_share == 0 and "opaque" not in " ".join(result.notes)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_stand_in_may_return_several_queries_and_read_defaults(compiled):
    def stand_in(a, b, repeats):
        copy = {"op": "relu", "numel": a.numel(), "cache": "warm"}
        return [as_gemm(a, b) | {"dtype": "fp8"}] * repeats + [copy]

    def twice(a, b):
        return opaque(a, b), opaque(a, b, 3)

    result = step(twice, A, B, stand_ins={"stand_ins::opaque": stand_in}, compiled=compiled)
    relu = latpred.predict("relu", gpu="H100", numel=A.numel(), cache="warm")
    assert result.gpu_time_ms == pytest.approx(4 * gemm_ms(dtype="fp8") + 2 * relu.gpu_time_ms)
    assert step(opaque, A, B, stand_ins={opaque: lambda *_: []}, compiled=compiled).ops.empty


def test_a_stand_in_replaces_a_rule_and_one_that_is_never_called_is_noted():
    stand_ins = {"aten::mm": lambda a, b: [as_gemm(a, b)] * 2, "stand_ins::opaqe": as_gemm}
    result = step(lambda a, b: (a @ b, opaque(a, b)), A, B, stand_ins=stand_ins)
    assert calls(result, "op")["gemm"] == 2
    assert any("opaqe" in note and "stand_ins::opaque" in note for note in result.notes)


@pytest.mark.parametrize(
    ("stand_ins", "message"),
    [
        ([as_gemm], "must be a dict"),
        ({3: as_gemm}, "key of stand_ins"),
        ({opaque: {"op": "gemm"}}, "must be a function"),
        ({opaque: lambda a: {}}, r"stand_ins::opaque\(a, b, repeats\) raised TypeError"),
        ({opaque: lambda a, b: 0.5}, "must return a query"),
        ({opaque: lambda a, b: {"op": "gem"}}, "opaque returned a bad query. Unknown op"),
        ({opaque: lambda a, b: {"op": "gemm", "M": 1}}, "gemm needs N"),
        ({opaque: lambda a, b: as_gemm(a, b) | {"gpu": "T4"}}, "cannot set gpu"),
        ({opaque: lambda a, b: as_gemm(a, b) | {"dtype": "nvfp4"}}, "opaque: .* has no nvfp4"),
    ],
)
def test_a_bad_stand_in_is_a_clear_error(stand_ins, message):
    with pytest.raises(latpred.LatpredError, match=message):
        step(opaque, A, B, stand_ins=stand_ins)


def test_torchs_flop_registry_prices_an_operator():
    result = step(counted, A, B)
    assert result.gpu_time_ms == pytest.approx(gemm_ms(), rel=0.25)
    assert result.bandwidth_share == 0 and result.low_ms < gemm_ms() < result.high_ms


def test_a_learned_op_of_its_name_prices_an_operator():
    sides = [(m, n, k) for m in (1024, 2048, 4096) for n in (2048, 8192) for k in (1024, 2048)]
    table = pd.DataFrame(sides, columns=list("MNK")).assign(gpu="H100", dtype="bf16")
    table["gpu_time_ms"] = 0.01 + 2 * table.M * table.N * table.K / 200e9
    latpred.learn(table, name="timed", like="gemm")
    expected_ms = 0.01 + 2 * 4096 * 8192 * 2048 / 200e9
    assert step(timed, A, B).gpu_time_ms == pytest.approx(expected_ms)
    by_name = {opaque: lambda a, b: as_gemm(a, b) | {"op": "timed"}}
    assert step(opaque, A, B, stand_ins=by_name).gpu_time_ms == pytest.approx(expected_ms)


@pytest.mark.parametrize("gpu", ["H100", "L4"])
@pytest.mark.parametrize("side", [1024, 4096, 16384])
def test_unpriced_products_are_named_first_and_their_time_is_inside_the_interval(gpu, side):
    pairs = [
        (meta(side + 128 * i, side, dtype=BF16), meta(side, side, dtype=BF16)) for i in range(8)
    ]
    result = step(lambda pairs: [opaque(a, b).relu() for a, b in pairs], pairs, gpu=gpu)
    true = step(lambda pairs: [(a @ b).relu() for a, b in pairs], pairs, gpu=gpu)
    assert result.notes[0].startswith("stand_ins::opaque")
    assert result.low_ms < true.gpu_time_ms < result.high_ms < 12 * true.gpu_time_ms


def test_a_small_custom_operator_comes_before_even_a_lack_of_memory():
    result = step(lambda x, a: (x.relu(), opaque(a, a)), meta(2**35), meta(8, 8))
    assert not result.fits and result.notes[0].startswith("stand_ins::opaque")


def test_so_does_one_of_torchs_own_without_a_rule():
    result = step(torch.linalg.matrix_exp, meta(1024, 1024))
    assert "aten::linalg_matrix_exp" in result.notes[0]
    assert result.high_ms > 10 * result.gpu_time_ms


@torch.library.custom_op("stand_ins::in_torch", mutates_args=(), device_types="cuda")
def in_torch(x: Tensor) -> Tensor:
    return torch.cat([x, x])


@torch.library.custom_op("stand_ins::in_numpy", mutates_args=(), device_types="cpu")
def in_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy().repeat(2))


@torch.library.custom_op("stand_ins::native", mutates_args=(), device_types="cuda")
def native(x: Tensor) -> Tensor:
    return x.new_empty(x.data_ptr())


def test_an_operator_without_a_fake_implementation_gets_its_shapes_from_its_body():
    for op in (in_torch, in_numpy):
        result = step(lambda x, op=op: op(x).relu(), meta(1000))
        assert calls(result, "numel", op="relu") == {2000: 1} and len(result.ops) == 2
    with pytest.raises(latpred.LatpredError, match=r"stand_ins::native .*register_fake"):
        step(native, meta(1000))


def test_a_table_without_a_dtype_holds_whatever_the_tensors_are():
    table = pd.DataFrame({"numel": [2**power for power in range(16, 28)], "gpu": "H100"})
    table["gpu_time_ms"] = 0.005 + table.numel * 1e-8
    latpred.learn(table, name="stand_ins_in_torch", sizes=["numel"])
    assert step(in_torch, meta(2**24)).gpu_time_ms == pytest.approx(0.005 + 2**24 * 1e-8)


def test_predict_module_takes_stand_ins_too():
    result = latpred.predict_module(Apply(opaque), A, B, gpu="H100", stand_ins={opaque: as_gemm})
    assert result.gpu_time_ms == pytest.approx(gemm_ms())


@torch.library.custom_op("stand_ins::like_first", mutates_args=())
def like_first(tensors: list[Tensor]) -> Tensor:
    return tensors[0].clone()


like_first.register_fake(lambda tensors: torch.empty_like(tensors[0]))
LONG_ATTENTION = {"op": "attention", "bs": 1, "seq": 65536, "n_heads": 16, "head_dim": 128}


@pytest.mark.parametrize(
    ("inputs", "query"),
    [
        ([meta(1, 16, 65536, 128, dtype=BF16)] * 3, LONG_ATTENTION),
        ([meta(65536, 16, 128, dtype=BF16)] * 3, LONG_ATTENTION),
        (
            [meta(16384, 16384, dtype=BF16), meta(2048, 16384, dtype=torch.int32)],
            {"op": "gemm", "M": 16384, "N": 16384, "K": 16384, "dtype": "int4"},
        ),
        (
            [meta(64, 512, 56, 56, dtype=BF16), meta(512, 512, 7, 7, dtype=BF16)],
            {"op": "gemm", "M": 64 * 56**2, "N": 512, "K": 512 * 7**2},
        ),
    ],
)
def test_an_unknown_operators_interval_holds_the_kernel_that_its_shapes_suggest(inputs, query):
    result = step(lambda *x: like_first(list(x)), *inputs)
    assert result.low_ms < latpred.predict(gpu="H100", **query).gpu_time_ms < result.high_ms


def test_a_stand_in_for_an_operator_that_torch_splits_is_told_why_it_is_unused():
    result = step(torch.matmul, A, B, stand_ins={"aten::matmul": as_gemm})
    assert "other operators" in result.notes[0] and "never called" not in result.notes[0]
