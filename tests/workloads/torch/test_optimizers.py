"""The optimizers' memory and calls, against the real ones on the CPU."""

import itertools
import random
from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import latpred  # noqa: E402

nn = torch.nn


def random_mlp(seed, bias=True):
    widths = [random.Random(seed * 9 + at).randrange(8, 200) for at in range(4)]
    layers = [nn.Linear(a, b, bias=bias) for a, b in itertools.pairwise(widths)]
    model, x = nn.Sequential(*layers), torch.randn(4, widths[0])
    model(x).sum().backward()
    return model, x


def predicted(model, x, optimizer):
    return latpred.predict_step(model, x, gpu="H100", train=True, optimizer=optimizer)


def state_gb(optimizer):
    """Without the step's count and the quantisation tables, which all parameters share."""
    states = [each.items() for each in optimizer.state.values()]
    kept = [x for state in states for key, x in state if key != "step" and "qmap" not in key]
    return sum(x.nbytes for x in kept) / 1e9


def needs(name):
    if not hasattr(torch.optim, name):
        pytest.skip(f"this torch has no {name}")
    return getattr(torch.optim, name)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_the_state_is_that_of_torchs(name, seed):
    model, x = random_mlp(seed, bias=name != "Muon")
    real = needs(name)(model.parameters())
    real.step()
    assert predicted(model, x, name.lower()).optimizer_gb == pytest.approx(state_gb(real))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_the_state_is_that_of_bitsandbytes(seed):
    optim = pytest.importorskip("bitsandbytes.optim")
    model, x = random_mlp(seed)
    real = optim.AdamW8bit(model.parameters())
    for at, parameter in enumerate(model.parameters()):
        real.init_state(real.param_groups[0], parameter, 0, at)
    step = predicted(model, x, "adamw_8bit")
    assert step.optimizer_gb == pytest.approx(state_gb(real))
    assert step.table()["count"]["optimizer"] == 6


def test_adafactor_makes_the_calls_that_torchs_does():
    seen = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func._schema.name] += 1
            return func(*args, **(kwargs or {}))

    model, x = random_mlp(0)
    real = needs("Adafactor")(model.parameters())
    real.step()
    with Counting():
        real.step()
    for name in ("add_", "_local_scalar_dense"):
        seen[f"aten::{name}"] -= 6  # the count of steps is on the host
    ours = predicted(model, x, "adafactor").table("phase", "operator")["count"]["optimizer"]
    assert dict(ours) == {name: n for name, n in seen.items() if name.startswith("aten::")}


def test_muon_multiplies_as_much_as_torchs():
    model, x = random_mlp(1, bias=False)
    with FlopCounterMode(display=False) as counter:
        needs("Muon")(model.parameters()).step()
    ops = predicted(model, x, "muon").ops.query("phase == 'optimizer' and op == 'gemm'")
    flops = (2 * ops["M"] * ops["N"] * ops["K"] * ops["count"]).sum()
    assert (flops, set(ops["dtype"])) == (counter.get_total_flops(), {"bf16"})


def test_muon_leaves_embeddings_the_head_and_vectors_to_adamw():
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 64), nn.Linear(64, 1000))
    step = predicted(model, torch.ones(2, 8, dtype=torch.long), "muon")
    assert step.optimizer_gb == pytest.approx(4e-9 * (64 * 64 + 2 * (2 * 64_000 + 64 + 1000)))
