"""Collectives of a job with eight nodes of eight GPUs."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

import latpred  # noqa: E402
from small_modules import meta  # noqa: E402

NUMEL = 2**28
ONE_ADAPTER_MS = 2 * NUMEL / 42.5e6  # for the bf16 buffer, at 85% of 400 Gb/s
NETWORK_HOP_MS, LINK_HOP_MS = 5e-3, 1.9e-3


@pytest.fixture(scope="module")
def groups():
    dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
    mesh = dist.device_mesh.init_device_mesh("cpu", (8, 8), mesh_dim_names=("across", "within"))
    yield {"all": dist.group.WORLD, **{name: mesh.get_group(name) for name in ("across", "within")}}
    dist.destroy_process_group()


def traced(op, group, gpu):
    def program(x):
        if op == "all_reduce":
            return dist.all_reduce(x, group=group)
        return dist.all_to_all_single(x, x, group=group)

    return latpred.predict_step(program, meta(NUMEL, dtype=torch.bfloat16), gpu=gpu)


def in_one_node_ms(op, gpus, gpu):
    return latpred.predict(op, numel=NUMEL, gpus=gpus, gpu=gpu, backend="torch").gpu_time_ms


@pytest.mark.parametrize(
    ("op", "group", "buffers", "hops"),
    # A sum goes up a tree of eight nodes, and down again.
    [("all_reduce", "across", 2 * 7 / 8, 2 * 3), ("all_to_all", "all", 56 / 64, 1)],
)
def test_the_network_sets_the_time_where_it_is_the_slower_link(groups, op, group, buffers, hops):
    result = traced(op, groups[group], "H100")
    assert result.gpu_time_ms == pytest.approx(buffers * ONE_ADAPTER_MS + hops * NETWORK_HOP_MS)
    assert result.support == "unseen" and any("span nodes" in note for note in result.notes)


def test_a_ring_shares_out_a_nodes_eight_adapters(groups):
    network_ms = 2 * 63 / 64 * ONE_ADAPTER_MS / 8
    link_ms = in_one_node_ms("all_reduce", 8, "H100") * (63 / 64) / (7 / 8)
    expected_ms = max(network_ms, link_ms) + 2 * (3 * NETWORK_HOP_MS + 7 * LINK_HOP_MS)
    assert traced("all_reduce", groups["all"], "H100").gpu_time_ms == pytest.approx(expected_ms)


@pytest.mark.parametrize(("group", "gpu"), [("within", "H100"), ("across", "GB200")])
def test_a_node_and_a_rack_keep_their_own_link(groups, group, gpu):
    result = traced("all_reduce", groups[group], gpu)
    assert result.gpu_time_ms == in_one_node_ms("all_reduce", 8, gpu)
