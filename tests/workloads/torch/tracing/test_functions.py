"""Plain functions, with their own backward pass, clipping and optimizer."""

import copy
import functools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import latpred  # noqa: E402
from latpred import LatpredError  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402

nn, F, optim = torch.nn, torch.nn.functional, torch.optim
WIDTH = 512
WEIGHT_GB = 2 * 4 * (WIDTH + 1) * WIDTH / 1e9
TABLE = torch.ones(WIDTH, WIDTH, requires_grad=True)


def mlp(device="meta"):
    with torch.device(device):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


def predict(function, *inputs, **options):
    return latpred.predict_step(function, inputs or meta(64, WIDTH), gpu="H100", **options)


def update(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adamw", optim.AdamW),
        ("adamw_fused", functools.partial(optim.AdamW, fused=True)),
        ("adamw_loop", functools.partial(optim.AdamW, foreach=False)),
        ("sgd", functools.partial(optim.SGD, momentum=0.9)),
    ],
)
@pytest.mark.parametrize("train", [False, True])
def test_a_function_with_an_optimizer_is_the_step_of_its_module(name, make, train):
    model = mlp()
    optimizer = make(model.parameters())
    own = predict(lambda x: update(model, optimizer, x), train=train)
    added = predict(model, train=True, optimizer=name)
    assert calls(own, "phase", "name", op="gemm") == calls(added, "phase", "name", op="gemm")
    assert own.gpu_time_ms == pytest.approx(added.gpu_time_ms, rel=0.05)
    assert own.launches == pytest.approx(added.launches, abs=1)
    assert own.optimizer_gb == pytest.approx(added.optimizer_gb, rel=0.01)
    assert own.peak_memory_gb == pytest.approx(added.peak_memory_gb, rel=0.02)
    assert own.weights_gb == pytest.approx(WEIGHT_GB) and own.train and own.optimizer is None


class Trainer:
    def __init__(self):
        self.model, self.steps = mlp(), 0
        self.optimizer = optim.AdamW(self.model.parameters())

    def step(self, x):
        self.steps += 1
        update(self.model, self.optimizer, x)


def test_every_kind_of_callable_gives_the_same_step():
    trainer, x = Trainer(), meta(64, WIDTH)
    model, optimizer = trainer.model, trainer.optimizer
    results = [
        predict(trainer.step),
        predict(functools.partial(update, model, optimizer)),
        predict(update, model, optimizer, x),
        predict(lambda x, m=model, o=optimizer: update(m, o, x)),
        latpred.predict_step(lambda: update(model, optimizer, x), gpu="H100"),
    ]
    assert len({(each.gpu_time_ms, each.peak_memory_gb) for each in results}) == 1
    assert results[0].model == "Trainer.step" and trainer.steps == 0 and not optimizer.state


def state_of(*parts):
    return copy.deepcopy([part.state_dict() for part in parts])


@settings(max_examples=6)
@given(st.sampled_from([optim.Adam, optim.SGD, optim.RMSprop]), st.booleans(), st.booleans())
def test_all_that_a_function_touches_is_left_as_it_was(kind, has_run, fails):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    optimizer = kind(model.parameters(), lr=0.1)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(x, fails=False):
        optimizer.zero_grad(set_to_none=False)
        model(x).square().sum().backward()
        optimizer.step()
        schedule.step()
        model.eval()
        if fails:
            raise KeyError("late")

    if has_run:
        train(torch.rand(4, 8))
    model.train()
    weights, before = list(model.parameters()), state_of(model, optimizer, schedule)
    gradients = [each.grad for each in weights]
    if fails:
        with pytest.raises(LatpredError, match="KeyError: 'late'"):
            predict(train, torch.ones(4, 8), True)
    else:
        predict(train, torch.ones(4, 8))
    after = state_of(model, optimizer, schedule)
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert repr(after[1:]) == repr(before[1:]) and model.training
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert all(x.grad is grad for x, grad in zip(model.parameters(), gradients, strict=True))
    train(torch.rand(4, 8))  # and it still trains


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_clipping_and_a_scaler_are_the_optimizers_work():
    model = mlp("cpu")
    optimizer = optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()

    def train(x):
        with torch.autocast("cuda", torch.float16):
            loss = model(x.cuda()).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    result = predict(train, torch.ones(64, WIDTH))
    moved = result.ops.query("phase == 'optimizer'").groupby("operator")["bytes"].sum() / 1e9
    assert moved["aten::_foreach_norm"] == pytest.approx(WEIGHT_GB, rel=0.01)
    assert moved["aten::_amp_foreach_non_finite_check_and_unscale_"] == pytest.approx(2 * WEIGHT_GB)
    assert calls(result, "op")["optimizer"] == 1 and set(calls(result, "dtype", op="gemm")) == {
        "fp16"
    }
    assert scaler._enabled == torch.cuda.is_available()


def test_a_global_weight_that_is_updated_by_hand():
    def train(x):
        (x @ TABLE).sum().backward()
        with torch.no_grad():
            TABLE.sub_(TABLE.grad)
        TABLE.grad = None

    result = predict(train, train=True)
    assert calls(result, "operator", phase="optimizer") == {"aten::sub_": 1}
    assert result.weights_gb == 4 * WIDTH**2 / 1e9 and result.optimizer_gb == 0
    assert TABLE.grad is None and bool((TABLE == 1).all())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_weights_that_are_found_only_as_the_step_runs_are_left_alone(device):
    script = types.ModuleType("script")
    script.model, script.table = mlp(device), torch.ones(WIDTH, WIDTH, device=device)
    script.table.requires_grad_()
    script.optimizer = optim.AdamW([*script.model.parameters(), script.table])

    def train(x):
        loss = script.model(x @ script.table).sum()
        loss.backward()
        if loss.isfinite():
            script.optimizer.step()

    result = predict(train)
    assert result.optimizer_gb == pytest.approx(2 * (WEIGHT_GB + 4 * WIDTH**2 / 1e9))
    assert script.table.grad is script.model[0].weight.grad is None and not script.optimizer.state


def test_train_adds_only_what_a_function_lacks():
    model, unused = mlp(), mlp()
    whole = predict(model, train=True)
    for function in (lambda x: (unused, model(x))[1], lambda x: model(x).sum().backward()):
        result = predict(function, train=True)
        assert (result.gpu_time_ms, result.weights_gb) == (whole.gpu_time_ms, whole.weights_gb)
    assert set(calls(predict(lambda x: model(x).sum().backward()), "phase")) == {
        "forward",
        "backward",
    }
    with pytest.raises(LatpredError, match="micro_batches must be 1"):
        predict(Trainer().step, train=True, micro_batches=2)


def test_a_module_may_train_in_its_forward():
    def loop(layer, x):
        update(layer, optim.AdamW(layer.parameters()), x)

    result = step(Apply(loop, linear(64, 64)), meta(8, 64))
    assert calls(result, "phase", op="gemm") == {"forward": 1, "backward": 1}
    assert calls(result, "op")["optimizer"] == 1


def test_what_is_wrapped_in_compile_is_fused_and_the_rest_is_not():
    def chain(x):
        return x.sin().exp().tanh()

    fused = torch.compile(chain)
    result = predict(lambda x: fused(x.cos().neg()), meta(4096, grad=True), train=True)
    forward = calls(result, "operator", phase="forward")
    assert forward["fused(tanh)"] == forward["aten::cos"] == forward["aten::neg"] == 1
    assert not {"aten::sin", "aten::exp"} & forward.keys()
    assert "aten::tanh_backward" not in calls(result, "operator")
    unfused = torch.compile(chain, backend="eager")
    assert predict(lambda x: unfused(x)).launches == 3


def test_inference_mode_runs_the_same_kernels():
    model = mlp()
    within = predict(torch.inference_mode()(lambda x: model(x.t().reshape(64, WIDTH))))
    assert calls(within, "op") == {"elementwise": 1, "gemm": 2, "gelu": 1}


class Positions(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(WIDTH).sin().to(x.device)
        return x * self.table


def test_a_table_that_the_first_call_caches_is_not_made_again():
    model = Positions()
    assert calls(predict(model), "operator") == {"aten::mul": 1} and model.table is None


def test_lazy_layers_are_traced_once_they_have_weights_and_stay_lazy():
    model = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d())
    result = predict(model, train=True)
    assert result.weights_gb * 1e9 == pytest.approx(4 * (WIDTH + 5) * 32 + 8)
    assert "aten::uniform_" not in calls(result, "operator")
    assert type(model[0]) is nn.LazyLinear and model[0].has_uninitialized_params()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.utils.dlpack.to_dlpack(x), "latpred cannot trace"),
        (
            lambda x: {}[x.dim()],
            r"latpred could not trace .* KeyError: 2, at test_functions.py:\d+",
        ),
        (lambda x: x @ x, "Check that it takes these inputs"),
        (nn.ReLU, "not the class ReLU"),
    ],
)
def test_an_error_blames_the_inputs_only_where_torch_would(function, words):
    with pytest.raises(LatpredError, match=words) as caught:
        predict(function)
    assert ("these inputs" in str(caught.value)) == ("these inputs" in words)


def test_a_generator_is_read_to_its_end_and_a_coroutine_refused():
    model = mlp()

    def stream(x):
        for _ in range(3):
            yield model(x)

    async def serve(x):
        return model(x)

    assert calls(predict(stream), "op")["gemm"] == 6
    with pytest.raises(LatpredError, match="asynchronous"):
        predict(serve)


def in_a_pool(work, x):
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(work, [x]))


def in_a_thread(work, x):
    thread = threading.Thread(target=work, args=[x])
    thread.start()
    thread.join()


@pytest.mark.parametrize("elsewhere", [in_a_pool, in_a_thread])
def test_another_thread_may_keep_a_log_but_not_use_the_gpu(elsewhere):
    log = []

    def program(work):
        return lambda x: (elsewhere(work, x), x * 2)

    assert predict(program(lambda x: log.append(x.shape))).launches == 1 and log
    with pytest.raises(LatpredError, match="another thread"):
        predict(program(torch.relu))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("gpu", "expected"),
    [("H100", ["fp32", "tf32", "tf32", "fp32"]), ("V100", ["fp32", "fp32", "fp32", "fp32"])],
)
def test_each_call_follows_torchs_switches_for_tf32(gpu, expected, compiled):
    def switch(matmul, cudnn):
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, cudnn

    def program(x, images):
        results = []
        for size, matmul in [(64, False), (128, True)]:
            switch(matmul, cudnn=not matmul)
            results += [x[:size] @ x, torch.conv2d(images, images.new_empty(size, 32, 3, 3))]
        return results

    inputs = torch.empty(256, 256, device="meta"), torch.empty(8, 32, 16, 16, device="meta")
    try:
        ops = latpred.predict_step(program, inputs, gpu=gpu, compiled=compiled).ops
    finally:
        switch(matmul=False, cudnn=True)
    products = ops[ops["op"].isin(["gemm", "conv2d"])]
    products = products.assign(size=products["M"].fillna(products["c_out"]))
    in_order = products.sort_values(["size", "op"], ascending=[True, False])
    assert in_order["dtype"].tolist() == expected


def test_a_program_that_times_itself_and_asks_for_types_by_name():
    def program(x):
        assert torch.cuda.device_count() == 1
        torch.cuda.set_device(0)
        torch.accelerator.synchronize()
        torch.cuda.reset_peak_memory_stats()
        assert x.type() == "torch.cuda.FloatTensor"
        return x + x.half().type(x.type()), torch.cuda.max_memory_allocated()

    assert calls(predict(program), "operator") == {"aten::_to_copy": 2, "aten::add": 1}


def test_a_count_may_be_logged_but_not_be_a_size():
    def accuracy(x):
        right = (x > 0).sum().item()
        return f"{right:d} right, {100 * right / len(x):.1f}%"

    result = predict(accuracy)
    assert calls(result, "operator")["aten::_local_scalar_dense"] == 1
    assert any("taken to be 1" in note for note in result.notes)
    for size in (int, range, lambda n: range(2 * n + 1), lambda n: int(n / 2), torch.ones):
        with pytest.raises(LatpredError, match=r"the values|assume"):
            predict(lambda x, size=size: size((x > 0).sum().item()))


def test_counts_may_be_read_as_a_float_or_a_list_but_not_split_a_tensor():
    def log(x):
        counts = (x > 0).sum(1)
        assert float(counts[0]) == 1 and counts.view(32, 2).tolist() == [[1, 1]] * 32

    assert any("taken to be 1" in note for note in predict(log).notes)
    with pytest.raises(LatpredError, match=r"the values|assume"):
        predict(lambda x: x.split((x > 0).sum(1).tolist()))


@pytest.mark.parametrize("stop_token", [0, 2, WIDTH - 1])
def test_a_handwritten_sampler_runs_to_its_greatest_length(stop_token):
    model = mlp()

    def sample(x):
        for _ in range(3):
            token = torch.multinomial(model(x).softmax(-1), 1)
            if token.item() == stop_token or torch.isin(token, token.new_tensor([stop_token])):
                break

    result = predict(sample, meta(1, WIDTH))
    assert calls(result, "op")["gemm"] == 6
    assert not any("not modelled" in note for note in result.notes)
