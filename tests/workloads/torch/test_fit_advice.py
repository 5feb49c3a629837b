"""Advice for a step that does not fit. Each test follows it, and predicts the step again."""

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import latpred  # noqa: E402

nn = torch.nn


class Stack(nn.Module):
    def __init__(self, width, depth, checkpointing=False):
        super().__init__()
        with torch.device("meta"):
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
                for _ in range(depth)
            )
        self.checkpointing = checkpointing

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return x


def step(width, depth, tokens, *, bs=1, dtype="fp32", checkpointing=False, gpu="L4", **how):
    kind = {"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    x = torch.empty(bs, tokens, width, dtype=kind, device="meta")
    model = Stack(width, depth, checkpointing).to(kind)
    return latpred.predict_step(model, x, gpu=gpu, **{"train": True} | how)


def ways(result):
    return [each for each in result.advice if each.code == "fit"]


@pytest.mark.parametrize(
    ("sizes", "how", "expected"),
    [
        ((8192, 3, 16), {}, [{"dtype"}, {"optimizer"}]),
        ((1024, 8, 2**18), {"dtype": "bf16"}, [{"checkpointing"}]),
        ((1024, 1, 2**16), {"dtype": "bf16", "bs": 24}, [{"bs", "micro_batches"}]),
        ((1024, 1, 2**16), {"dtype": "bf16", "bs": 24, "train": False}, [{"bs"}]),
        ((8192, 8, 16), {}, [{"dtype", "optimizer"}]),
        ((8192, 3, 16), {"gpu": "V100-16GB"}, [{"optimizer"}]),
    ],
)
def test_following_it_gives_the_peak_that_it_names(sizes, how, expected):
    result = step(*sizes, **how)
    assert result.fits is False and result.advice[0].code == "fit"
    assert sorted(sorted(way.changes) for way in ways(result)) == sorted(map(sorted, expected))
    for way in ways(result):
        followed = step(*sizes, **how | way.changes)
        assert followed.fits and not ways(followed)
        assert followed.peak_memory_gb == pytest.approx(way.peak_memory_gb, rel=0.01)
        if "micro_batches" in way.changes:
            assert way.changes["bs"] * way.changes["micro_batches"] == how["bs"]
            assert way.saves_ms == pytest.approx(result.gpu_time_ms - followed.gpu_time_ms)


def test_it_says_when_the_weights_alone_are_too_many():
    advice = step(16384, 4, 16).advice[0]
    assert advice.code == "cannot_fit" and "bf16" in advice.text and "FSDP" in advice.text
    assert advice.peak_memory_gb == pytest.approx(4e-9 * 4 * 8 * 16384**2, rel=0.01)


def test_it_says_when_one_sample_is_too_long():
    advice = step(1024, 2, 2**22, dtype="bf16").advice[0]
    assert advice.code == "cannot_fit" and "shorter inputs" in advice.text


def test_the_module_is_left_as_it_was():
    model, x = Stack(1024, 8).bfloat16(), torch.empty(1, 2**18, 1024, device="meta").bfloat16()
    first, second = (latpred.predict_step(model, x, gpu="L4", train=True) for _ in range(2))
    assert ways(first) and {type(block) for block in model.blocks} == {nn.Sequential}
    assert second.peak_memory_gb == first.peak_memory_gb


def test_a_batch_that_the_loss_holds_is_not_split():
    target = torch.empty(64, 2**14, 1024, device="meta", dtype=torch.bfloat16)
    how = {"bs": 64, "dtype": "bf16", "loss": lambda y: (y.flatten() - target.flatten()).sum()}
    result = step(1024, 1, 2**14, **how)
    assert result.fits is False and not any("bs" in way.changes for way in result.advice)


def test_bf16_is_advised_in_fp32_and_is_worth_about_what_it_saves():
    full, half = (step(2048, 2, 4096, dtype=dtype, gpu="H100") for dtype in ("fp32", "bf16"))
    (advice,) = (each for each in full.advice if each.code == "bf16")
    assert advice.saves_ms == pytest.approx(full.gpu_time_ms - half.gpu_time_ms, rel=0.02)
    assert "bf16" not in [each.code for each in half.advice]
    assert "fp16" in [each.code for each in step(2048, 2, 4096, gpu="T4").advice]


def test_the_memory_adds_up_and_mfu_counts_no_recomputation():
    plain, again = (
        step(2048, 4, 8192, dtype="bf16", gpu="H100", checkpointing=on) for on in (False, True)
    )
    parameters = 4 * (8 * 2048**2 + 5 * 2048)
    for result in (plain, again):
        assert result.parameters == parameters
        assert sum(result.memory.values()) == pytest.approx(result.peak_memory_gb)
        # 6 FLOPs for each parameter and token, against the datasheet's 989 TFLOP/s.
        rate = 6 * parameters * 8192 / (result.wall_ms / 1e3)
        assert result.mfu == pytest.approx(rate / 989e12, rel=0.05)
    assert again.memory["activations"] < plain.memory["activations"] and again.mfu < plain.mfu


@pytest.mark.parametrize(
    ("depth", "train", "offered"),
    [
        (4, True, {"more memory", "frozen"}),  # 17 GB of bf16 weights, on a card of 24
        (8, True, {"more memory", "4-bit"}),
        (8, False, {"more memory", "quantise"}),
        (100, True, set()),
        (100, False, set()),
    ],
)
def test_where_nothing_fits_it_offers_only_what_could(depth, train, offered):
    text = step(16384, depth, 16, dtype="bf16", train=train).advice[0].text
    assert {x for x in ("more memory", "frozen", "4-bit", "quantise") if x in text} == offered
    assert "several GPUs" in text


def test_savings_are_for_the_same_samples_where_micro_batches_run_out():
    result = step(128, 1, 2**20, dtype="bf16", bs=2048)
    (way,) = ways(result)
    followed = step(128, 1, 2**20, dtype="bf16", **way.changes)
    steps = 2048 / (way.changes["bs"] * way.changes["micro_batches"])
    assert steps > 1
    assert way.saves_ms == pytest.approx(result.gpu_time_ms - steps * followed.gpu_time_ms)
