"""Collectives under a fake process group."""

from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard  # noqa: E402
from torch.distributed.tensor import parallel  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

import latpred  # noqa: E402
from latpred.core.catalog import resolve_gpu  # noqa: E402
from small_modules import calls, linear, meta, step  # noqa: E402

nn, BF16 = torch.nn, torch.bfloat16
GPUS, WIDTH, LAYERS = 8, 8192, 4


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", rank=0, world_size=GPUS, store=FakeStore())
    yield dist.device_mesh.init_device_mesh("cpu", (GPUS,))
    dist.destroy_process_group()


def layers(count=LAYERS):
    return nn.Sequential(*(linear(WIDTH, WIDTH, bias=False, dtype=BF16) for _ in range(count)))


def time_ms(result, *ops):
    return result.ops.loc[result.ops["op"].isin(ops), "gpu_time_ms"].sum()


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("all_reduce", lambda whole, part: dist.all_reduce(whole)),
        ("all_gather", lambda whole, part: dist.all_gather(list(whole.chunk(GPUS)), part)),
        ("reduce_scatter", lambda whole, part: dist.reduce_scatter(part, list(whole.chunk(GPUS)))),
        ("all_to_all", lambda whole, part: dist.all_to_all_single(whole, whole)),
    ],
)
def test_a_collective_is_priced_as_that_op(mesh, op, call):
    result = step(call, meta(2**24, dtype=BF16), meta(2**21, dtype=BF16))
    alone = latpred.predict(op, numel=2**24, gpus=GPUS, gpu="H100", dtype="bf16", backend="torch")
    assert result.gpu_time_ms == alone.gpu_time_ms


def test_only_an_asynchronous_collective_overlaps(mesh):
    def forward(x, y, asynchronous):
        work = dist.all_reduce(x, async_op=asynchronous)
        y = y @ y
        if work:
            work.wait()
        return y.relu()

    x = meta(WIDTH, WIDTH, dtype=BF16)
    serial, overlapped = (step(forward, x, x.clone(), on) for on in (False, True))
    assert serial.wall_ms == pytest.approx(serial.gpu_time_ms, rel=0.03)
    assert overlapped.wall_ms == pytest.approx(time_ms(overlapped, "gemm", "relu"), rel=0.04)


@pytest.mark.parametrize("compiled", [False, True])
def test_fsdp_shards_the_memory_and_hides_most_of_its_collectives(mesh, compiled):
    model, x = layers(), meta(16384, WIDTH, dtype=BF16)
    # With no power limit, the wall time differs from the kernels' by the overlap alone.
    options = {"train": True, "compiled": compiled, "gpu": replace(resolve_gpu("H100"), tdp_w=None)}
    whole = step(model, x, **options)
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    sharded = step(model, x, **options)
    assert calls(sharded, "op", "phase", numel=WIDTH**2, gpus=GPUS) == {
        ("all_gather", "forward"): LAYERS,
        ("all_gather", "backward"): LAYERS,
        ("reduce_scatter", "backward"): LAYERS,
    }
    assert time_ms(sharded, "gemm") == time_ms(whole, "gemm")
    assert sharded.weights_gb == pytest.approx(whole.weights_gb / GPUS)
    assert sharded.optimizer_gb == pytest.approx(whole.optimizer_gb / GPUS)
    assert sharded.peak_memory_gb < whole.peak_memory_gb
    sent_ms = time_ms(sharded, "all_gather", "reduce_scatter")
    assert sharded.gpu_time_ms - 1.1 * sent_ms < sharded.wall_ms < sharded.gpu_time_ms - sent_ms / 2
    assert step(model, x, **options).wall_ms == sharded.wall_ms


def test_tensor_parallelism_multiplies_shards_and_waits_for_their_sum(mesh):
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(layers(2), mesh, plan).append(nn.ReLU())
    result = step(model, meta(4096, WIDTH, dtype=BF16))
    shard = WIDTH // GPUS
    assert calls(result, "N", "K", op="gemm") == {(shard, WIDTH): 1, (WIDTH, shard): 1}
    assert calls(result, "numel", op="all_reduce") == {4096 * WIDTH: 1}
    assert result.wall_ms > result.gpu_time_ms


def test_ddp_reduces_each_gradient_once_in_buckets(mesh):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(5)))
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    result = step(ddp, meta(64, 512), train=True)
    # The first bucket closes at 1 MiB, which is one layer.
    assert calls(result, "numel", op="all_reduce") == {512**2: 1, 2 * 512**2: 2}
    assert all(each.grad is None for each in model.parameters())


def test_the_first_fsdp_is_refused_by_name(mesh):
    model = FullyShardedDataParallel(nn.Linear(64, 64), device_id=torch.device("cpu"))
    with pytest.raises(latpred.LatpredError, match="fully_shard"):
        step(model, meta(8, 64))
