"""Data that a trace lacks, and operators that it does not know."""

import pytest

torch = pytest.importorskip("torch")

from latpred import LatpredError  # noqa: E402
from small_modules import Apply, calls, linear, meta, step  # noqa: E402


def noted(result, words):
    return any(words in note for note in result.notes)


def test_a_router_spreads_its_tokens_evenly():
    def route(router, *rest):
        *experts, x = rest
        chosen = router(x).topk(2).indices
        hits = torch.nn.functional.one_hot(chosen, len(experts)).sum(1)
        return torch.cat([expert(x[hits[:, at] > 0]) for at, expert in enumerate(experts)])

    model = Apply(route, linear(64, 4), *(linear(64, 128) for _ in range(4)))
    result = step(model, meta(100, 64), train=True)
    assert calls(result, "M", N=128, phase="forward") == {50: 4}
    assert noted(result, "spread evenly")


@pytest.mark.parametrize(
    ("select", "words"),
    [
        (lambda x: x[x > 0], "every entry"),
        (lambda x: x.masked_select(x > 0), "every entry"),
        (lambda x: x.nonzero()[:, 0].float(), "every entry"),
        (torch.unique, "all different"),
    ],
)
def test_a_shape_that_depends_on_data_is_the_largest_and_says_so(select, words):
    result = step(lambda x: select(x).clone().relu(), meta(30, 10))
    assert calls(result, "numel", op="relu") == {300: 1} and noted(result, words)


def test_a_known_mask_selects_what_it_does():
    result = step(lambda x, keep: x[keep].relu(), meta(30, 10), torch.arange(30) < 7)
    assert calls(result, "numel", op="relu") == {70: 1} and not noted(result, "taken to")


def test_a_branch_on_data_is_noted_and_a_size_from_data_refused():
    result = step(lambda x: x.exp() if x.isnan().any() else x.relu(), meta(64))
    assert "relu" in calls(result, "op") and noted(result, "come out false")
    with pytest.raises(LatpredError, match="depends on the values"):
        step(lambda x: x[: (x > 0).sum().item()], meta(64))


def test_a_loop_that_waits_for_the_data_ends(monkeypatch):
    def converge(x):
        while not x.sum() < 0:
            x = x - 1

    monkeypatch.setattr("latpred.workloads.torch.tracing.recorder._MAX_ASSUMED_TESTS", 5)
    with pytest.raises(LatpredError, match="depends on the values"):
        step(converge, meta(4))


def test_layer_drop_draws_on_the_host():
    result = step(lambda x: x if torch.rand([]) < 0.1 else x.relu(), meta(64))
    assert calls(result, "op") == {"relu": 1} and noted(result, "0.5")


@torch.library.custom_op("latpred_test::scale_", mutates_args=["x"])
def scale_(x: torch.Tensor, by: torch.Tensor) -> None:
    x.mul_(by)


def test_an_operator_that_returns_nothing_is_not_free():
    result = step(scale_, meta(2**20), meta(2**10))
    (row,) = result.ops.to_dict("records")
    assert (row["op"], row["bytes"]) == ("latpred_test::scale", 4 * (2 * 2**20 + 2**10))
    assert result.bandwidth_share == 1 and noted(result, "latpred_test::scale")


def test_foreach_operators_are_not_free():
    result = step(lambda a, b: torch._foreach_add_([a, a.T], [b, b]), meta(32, 32), meta(32, 32))
    assert result.ops["bytes"].tolist() == [3 * 2 * 4096]


def test_a_pointwise_operator_without_a_rule_is_priced_like_the_others():
    (row,) = step(torch.hypot, meta(1024), meta(1024)).ops.to_dict("records")
    assert (row["op"], row["bytes_in"], row["bytes_out"]) == ("elementwise", 8192, 4096)


def test_constants_keep_their_values_however_they_are_made():
    def forward(x, ids):
        assert f"expert_{ids[0, 1]}" == "expert_7" and 7 in ids[:, [-1, 1]]
        return x[: int(ids.new_tensor([2, 3]).sum())].relu()

    result = step(forward, meta(64), torch.tensor([[0, 7, 1]]))
    assert calls(result, "numel", op="relu") == {5: 1} and not noted(result, "taken to")


def test_a_check_of_the_data_passes_where_the_program_would_stop():
    def forward(x):
        assert x.isfinite().all()
        if not (x >= 0).all():
            raise ValueError("negative")
        return x.exp() if x.isnan().any() else x.relu()

    result = step(forward, meta(64))
    assert "relu" in calls(result, "op") and noted(result, "taken to pass")


def test_an_operator_without_a_meta_kernel_gets_its_shapes_from_the_cpu():
    def forward(x):
        return torch.segment_reduce(x, "sum", lengths=torch.tensor([10, 20, 2])).relu()

    assert calls(step(forward, meta(32, 8)), "numel", op="relu") == {3 * 8: 1}


def test_equal_calls_that_promote_differently_are_told_apart():
    def forward(ids):
        dtypes = [(ids * factor).dtype for factor in (1, 1.0, 1, 1.0)]
        assert dtypes == [torch.int64, torch.float32] * 2

    assert step(forward, torch.arange(8)).launches == 4


@pytest.mark.parametrize(
    ("function", "sizes", "passes"),
    [
        # Three checks, the noise, a division with two inputs and an output, and the argmax.
        (lambda x: torch.multinomial(x, 1), (16384, 16384), 8),
        (torch.diag, (16384,), 1),
    ],
)
def test_a_draw_and_a_diagonal_take_as_long_as_their_passes_over_memory(function, sizes, passes):
    result, h100_bytes_per_ms = step(function, meta(*sizes)), 3.35e9
    least_ms = passes * 4 * 16384**2 / h100_bytes_per_ms
    assert 0.95 < result.gpu_time_ms / least_ms < 1.3 and not noted(result, "not modelled")


def test_a_histogram_zeroes_its_bins_and_reads_its_values_once():
    result = step(lambda x: torch.histc(x, 64, 0, 1), meta(2**20))
    assert sorted(result.ops["bytes"]) == [4 * 64, 4 * 64 + 4 * 2**20]
    assert not noted(result, "not modelled")
