"""A trace leaves the user's weights, files and random numbers as they were."""

import functools
import importlib
import random
import sys
import textwrap

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import latpred  # noqa: E402
from latpred.workloads.torch.tracing import swapping  # noqa: E402
from small_modules import calls  # noqa: E402

nn = torch.nn


def predict(function, **options):
    return latpred.predict_step(function, torch.ones(4, 8), gpu="H100", **options)


def held_by(model):
    """The very objects, and copies of their values."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [each.grad for each in tensors if each.grad is not None]
    flags = [(id(x), x.dtype, x.device, x.requires_grad, x._version) for x in tensors]
    modes = [(part.training, len(part._forward_hooks)) for part in model.modules()]
    return flags, modes, [each.tolist() for each in tensors]


def network():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model(torch.rand(4, 8)).sum().backward()
    return model


@pytest.mark.parametrize("ending", ["returns", "interrupted", "nested"])
def test_a_program_that_changes_all_of_a_model_leaves_it_as_it_was(ending):
    model = network()

    def program(x):
        model.cuda().half().eval().requires_grad_(True)
        model[0].register_forward_hook(lambda *_: None)
        model[0].weight.data.mul_(2)
        model(x.half()).sum().backward()
        if ending == "interrupted":
            raise KeyboardInterrupt
        if ending == "nested":
            predict(model.float())

    before, patched = held_by(model), (nn.Module.__call__, torch.save, torch.Generator)
    for _ in range(2):
        if ending == "interrupted":
            with pytest.raises(KeyboardInterrupt):
                predict(program)
        else:
            predict(program)
        assert held_by(model) == before and model[2].weight is model[0].weight
    assert patched == (nn.Module.__call__, torch.save, torch.Generator)
    assert not model(torch.ones(4, 8)).is_meta and torch.is_grad_enabled()


def test_ctrl_c_while_the_weights_are_put_back_loses_none(monkeypatch):
    model, fill, interrupts = network(), swapping._fill, []

    def interrupted(holder, contents):
        if interrupts and isinstance(holder, dict):
            holder.clear()
            raise interrupts.pop()
        fill(holder, contents)

    def program(x):
        monkeypatch.setattr(swapping, "_fill", interrupted)
        interrupts.extend([KeyboardInterrupt] * 2)
        return model(x)

    before = held_by(model)
    with pytest.raises(KeyboardInterrupt):
        predict(program)
    assert held_by(model) == before


def test_a_model_that_is_found_only_as_it_is_moved_keeps_its_weights():
    get_model = functools.cache(network)
    before = held_by(get_model())
    result = predict(lambda x: get_model().eval().cuda()(x))
    assert held_by(get_model()) == before and calls(result, "op")["gemm"] == 2


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's package, which has a version as most do."""
    files = {
        "__init__": "__version__ = '1.0'",
        "state": "import torch\ntable = torch.ones(8, 8)\nmodel = None",
        "steps": """
            import functools, torch, users_project.state

            class Average:
                total = torch.ones(8)

                @classmethod
                def add(cls, x):
                    cls.total = cls.total + x.sum(0)

            @functools.cache
            def mask():
                return torch.ones(8, 8).tril()

            def step(x):
                state = users_project.state
                state.table = state.table * mask()
                state.model = state.model or torch.nn.Sequential(torch.nn.Linear(8, 8))
                Average.add(state.model(x @ state.table))
        """,
    }
    (tmp_path / "users_project").mkdir()
    for name, text in files.items():
        (tmp_path / "users_project" / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("users_project.steps")
    for name in ("users_project", "users_project.state", "users_project.steps"):
        del sys.modules[name]


def test_tensors_in_other_files_classes_and_caches_stay_real(project):
    state = project.users_project.state
    table, total = state.table, project.Average.total
    assert calls(predict(project.step), "op")["gemm"] == 2
    assert state.table is table and project.Average.total is total and state.model is None
    assert project.mask().sum() == 36


def test_a_checkpoint_is_not_overwritten(tmp_path):
    model, path = network(), tmp_path / "model.pt"
    torch.save(model.state_dict(), path)
    saved = path.read_bytes()
    result = predict(lambda x: (model(x), torch.save(model.state_dict(), path)))
    assert path.read_bytes() == saved and any("torch.save" in note for note in result.notes)


def test_the_users_random_numbers_are_not_used_up():
    def draw(x=None):
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed()
    expected = draw()
    seed()
    predict(lambda x: x * sum(draw()))
    assert draw() == expected


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_generator_on_the_gpu(device):
    def noisy(x):
        generator = torch.Generator(device=device or x.device).manual_seed(0)
        assert isinstance(generator, torch.Generator)
        return x + torch.randn(x.shape, generator=generator, device=x.device)

    assert calls(predict(noisy), "operator") == {"aten::randn": 1, "aten::add": 1}


@pytest.mark.parametrize("enabled", [False, True])
def test_a_scaler_that_the_step_makes_is_as_it_was_asked_for(enabled):
    model = nn.Linear(8, 8)

    def train(x):
        scaler, optimizer = torch.amp.GradScaler(enabled=enabled), torch.optim.SGD([model.weight])
        with torch.autocast("cuda", torch.float16):
            scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)

    unscales = "aten::_amp_foreach_non_finite_check_and_unscale_"
    assert (unscales in calls(predict(train), "operator")) == enabled


def test_the_defaults_that_a_program_sets_hold_for_it_alone():
    def program(x):
        torch.set_default_device("cuda")
        torch.set_default_dtype(torch.bfloat16)
        return torch.ones(64, 64) @ torch.ones(64, 64)

    result = predict(program)
    assert calls(result, "dtype", op="gemm") == {"bf16": 1}
    assert (torch.ones(1).device.type, torch.ones(1).dtype) == ("cpu", torch.float32)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("location", [None, "cuda"])
def test_a_checkpoint_is_loaded_for_the_trace_alone(tmp_path, location):
    model, path = network(), tmp_path / "model.pt"
    torch.save(network().state_dict(), path)

    def program(x):
        model.load_state_dict(torch.load(path, map_location=location))
        return model(x)

    before = held_by(model)
    assert calls(predict(program), "op")["gemm"] == 2 and held_by(model) == before
