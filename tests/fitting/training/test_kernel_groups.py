"""Which rows each kernel model learns from."""

import pandas as pd
import pytest

import latpred
from latpred.fitting.training import kernel_groups
from latpred.fitting.training.kernel_models import fit_model
from latpred.fitting.training.settings import Settings
from latpred.measurements import schema
from latpred.ops import OPS
from made_up import gemms, law_ms

HEADS = {"op": "attention", "bs": 1, "seq": 64, "n_heads": 8, "head_dim": 64, "gpu_time_ms": 1.0}


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        ({"gpu": "H100", "backend": "vllm"}, "attention.16bit"),
        ({"gpu": "H100", "backend": "torch"}, "attention.16bit+cudnn"),
        ({"gpu": "A100", "backend": "torch"}, "attention.16bit+flash"),
        ({"gpu": "A100", "backend": "torch", "mask": True}, "attention.16bit+efficient"),
        ({"gpu": "T4", "backend": "torch"}, "attention.16bit+efficient"),
        ({"gpu": "H100", "dtype": "fp32"}, "attention.16bit+efficient"),
        ({"gpu": "H100", "backend": "triton", "backward": True}, "attention.16bit+triton"),
        ({"gpu": "H100", "backward": True}, "attention.16bit+cudnn.backward"),
        ({"gpu": "H100", "backend": "flash", "backward": True}, "attention.16bit+flash.backward"),
    ],
)
def test_attention_rows_go_to_the_kernel_that_torch_would_pick(labels, name):
    rows = schema.check_measurements(pd.DataFrame([HEADS | labels]))
    assert [
        kernel_group.name
        for kernel_group, _ in kernel_groups.by_kernel_group(OPS["attention"], rows)
    ] == [name]


def test_a_current_library_wins_over_an_old_one_on_the_same_gpu():
    sizes = range(64, 4097, 256)
    current = gemms(sizes=sizes, origin="collect")
    old = gemms(("A40", "T4"), sizes=sizes, origin="vidur", backend="torch2023")
    old["gpu_time_ms"] *= 2
    rows = schema.check_measurements(pd.concat([current, old], ignore_index=True))
    predictor = latpred.Predictor(fit_model({"gemm": rows}, Settings(intervals=False)))
    for gpu, factor in (("A40", 1), ("T4", 2)):
        p = predictor.predict("gemm", M=2112, N=5376, K=4608, gpu=gpu, dtype="fp16")
        assert p.gpu_time_ms == pytest.approx(factor * law_ms(gpu, 2112, 5376, 4608), rel=0.08)


def test_an_op_with_few_rows_learns_from_its_neighbours_on_the_same_gpu_alone():
    gemm = schema.check_measurements(gemms(("A40", "T4"), backend="torch"))
    bmm = schema.check_measurements(gemms(backend="torch")[:3].assign(op="bmm", bs=2))
    [(kernel_group, own)] = kernel_groups.by_kernel_group(OPS["bmm"], bmm)
    kernel_group, rows = kernel_groups.with_lent_rows(kernel_group, own, {"gemm": gemm, "bmm": bmm})
    assert list(kernel_group.cost_models) == ["bmm", "gemm"] and set(rows["gpu"]) == {"A40"}
    assert rows["op"].value_counts().to_dict() == {"gemm": 50, "bmm": 3}


def attention_rows(gpu, sizes, factor=1.0, **labels):
    """At 100 TFLOP/s on every pair, whatever the window."""
    rows = pd.DataFrame({"seq": sizes}).assign(op="attention", bs=2, n_heads=16, head_dim=128)
    time_ms = factor * (0.01 + 4 * 2 * 16 * 128 * rows["seq"] ** 2 / 1e11)
    return schema.check_measurements(rows.assign(gpu=gpu, gpu_time_ms=time_ms, **labels))


def refitted(rows):
    """Each row's predicted over its measured time, from a model of those rows."""
    predictor = latpred.Predictor(fit_model({"attention": rows}, Settings(intervals=False)))
    asked = rows[["op", "gpu", "bs", "seq", "n_heads", "head_dim", "window", "backend"]]
    return predictor.predict_many(asked)["gpu_time_ms"] / rows["gpu_time_ms"]


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_torchs_windowed_rows_are_learned_as_they_are_asked_about(gpu):
    rows = attention_rows(gpu, range(1024, 8193, 512), window=256, backend="torch")
    assert list(refitted(rows)) == pytest.approx([1] * len(rows), abs=0.1)


def test_a_few_rows_of_a_card_count_beside_many_of_its_sibling():
    few = attention_rows("H100", range(1024, 8193, 512), factor=2, backend="vllm")
    many = attention_rows("H200", range(1024, 8193, 32), backend="vllm")
    ratios = refitted(schema.concat([few, many]))
    assert list(ratios[: len(few)]) == pytest.approx([1] * len(few), abs=0.1)


def test_an_old_torchs_rows_are_in_no_kernel_model_twice():
    rows = attention_rows("H100", [1024, 2048], backend="torch2023")
    groups = kernel_groups.training_groups(OPS["attention"], rows)
    assert {group.name: len(part) for group, part in groups} == {
        "attention.16bit+torch2023": 2,
        "attention.16bit+cudnn": 2,
    }


def test_aiters_backward_pass_answers_for_itself_and_the_default_but_not_for_torch():
    sizes = range(1024, 8193, 512)
    flash = attention_rows("H100", sizes, backward=True, backend="flash")
    aiter = attention_rows("MI355X", sizes, factor=0.1, backward=True, backend="aiter")
    without, both = (
        latpred.Predictor(fit_model({"attention": rows}, Settings(intervals=False)))
        for rows in (flash, schema.concat([flash, aiter]))
    )

    def ask(predictor, backend):
        shape = {"bs": 2, "seq": 4096, "n_heads": 16, "head_dim": 128, "backward": True}
        return predictor.predict("attention", gpu="MI355X", backend=backend, **shape)

    for backend in (None, "aiter"):
        p = ask(both, backend)
        assert p.gpu_time_ms == pytest.approx(0.276, rel=0.1) and p.support == "seen"
        assert not any("flash" in note for note in p.notes)
    for backend in ("torch", "flash"):
        p = ask(both, backend)
        assert p.gpu_time_ms == pytest.approx(ask(without, backend).gpu_time_ms, rel=0.02)
        assert p.support == "unseen"
