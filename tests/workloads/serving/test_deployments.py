"""The op lists and the memory of mixed batches, draft tokens and each kind of parallelism."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latpred import LatpredError, predict_model
from latpred.workloads.serving.deployment import Batch
from served_steps import PREFILL, TINY, TINY_MOE, calls, names, shape_of, step

QUERIES = ("bs", "seq", "kv_len")
STREAM_BYTES = 2 * 4096 * 8192  # of Llama 70B's hidden state, for 4,096 tokens
ADAPTER_BYTES_PER_MS = 42.5e6  # 85% of 400 Gb/s
NETWORK_HOP_MS, LINK_HOP_MS = 5e-3, 1.9e-3


def test_latent_attention_absorbs_for_decode_and_expands_for_prefill():
    decode, prefill = step("deepseek-v3", tp=8), step("deepseek-v3", PREFILL, tp=8)
    assert calls(decode, "mla", *QUERIES, "n_heads") == {(3, 1, 2000, 16): 61}
    assert calls(decode, "bmm", "bs", "M", "N", "K") == {
        (16, 3, 512, 128): 61,
        (16, 3, 128, 512): 61,
    }
    assert not calls(prefill, "bmm") and "kv_b_proj" not in names(decode)
    assert [shape_of(prefill, "kv_b_proj")[side] for side in "MNK"] == [6000, 4096, 512]
    # One vector of 576 values for each token, whole on every rank.
    assert decode.kv_bytes == step("deepseek-v3").kv_bytes == 61 * 3 * 2000 * 576 * 2


def test_sparse_attention_reads_the_best_keys_of_a_long_context():
    short, long = (step("deepseek-v3.2", Batch(1, context=n), tp=8) for n in (1000, 50_000))
    assert calls(short, "mla", "top_k") == {(0,): 61}
    assert calls(long, "mla", "top_k") == {(2048,): 61}
    assert shape_of(long, "indexer_scores")["kv_len"] == 50_000
    assert long.kv_bytes == 61 * 50_000 * (576 * 2 + 128)


def test_linear_attention_keeps_a_state_that_does_not_grow():
    short, long = (step("qwen3.5-397b", Batch(1, context=n)) for n in (1000, 2000))
    assert calls(short, "linear_attention", "stage") == {("conv",): 45, ("scan",): 45}
    assert long.kv_bytes - short.kv_bytes == 15 * 1000 * 2 * 2 * 256 * 2
    state = 64 * 128 * 128 * 4 + 3 * (2 * 16 + 64) * 128 * 2
    assert 2 * short.kv_bytes - long.kv_bytes == 45 * state


def test_nemotrons_experts_are_ungated_and_may_be_latent():
    config = TINY | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E-"}
    experts = shape_of(step(config | {"moe_latent_size": 64}), "experts")
    assert (experts["gated"], experts["hidden"]) == (False, 64)


def test_a_mixed_batch_shares_its_gemms_and_not_its_attention():
    walked = step(TINY, Batch(decodes=3, context=2000, prefills=1, chunk=500, prefix=100))
    assert calls(walked, "gemm", "M") == {(503,): 16, (4,): 1}
    assert calls(walked, "attention", *QUERIES) == {(3, 1, 2000): 4, (1, 500, 600): 4}
    assert walked.kv_bytes == 4 * (3 * 2000 + 600) * 2 * 64 * 2


def test_a_mixed_step_costs_less_than_its_parts_apart():
    run = {"config": "llama8b", "gpu": "H100"}
    decode = predict_model(**run, bs=32, seq=2048)
    prefill = predict_model(**run, phase="prefill", seq=512)
    mixed = predict_model(**run, bs=32, seq=2048, prefill_tokens=512)
    assert float(prefill) < float(mixed) < float(prefill) + float(decode)
    assert mixed.tokens_per_s == pytest.approx(544e3 / float(mixed))
    assert mixed.phase == "mixed" and "With prefill_tokens=512." in mixed.notes


def test_draft_tokens_are_checked_together():
    walked = step(TINY, Batch(decodes=3, context=2000, draft_tokens=2))
    assert calls(walked, "gemm", "M") == {(9,): 17}
    assert calls(walked, "attention", *QUERIES) == {(3, 3, 2002): 4}
    result = predict_model("llama8b", gpu="H100", bs=4, draft_tokens=2, acceptance=0.5)
    assert result.tokens_per_s == pytest.approx(4 * 1.75e3 / float(result))
    assert any("making the drafts is not counted" in note for note in result.notes)


def test_a_models_own_drafter_runs_once_for_each_draft_token():
    config = TINY | {"num_nextn_predict_layers": 1}
    plain, drafting = step(config), step(config, Batch(3, context=2000, draft_tokens=3))
    assert names(drafting)["draft_attention"] == names(drafting)["draft_lm_head"] == 3
    layer = 256 * (384 + 256 + 3 * 512 + 2)
    assert drafting.weight_bytes - plain.weight_bytes == 2 * (layer + 2 * 256 * 256 + 2 * 256)


def test_a_pipeline_splits_the_layers_and_the_batch():
    walked = step(TINY, Batch(decodes=8, context=100), pp=2)
    assert calls(walked, "attention", "bs") == {(4,): 4}
    assert names(walked)["pipeline_send"] == 1
    assert walked.kv_bytes == 2 * 8 * 100 * 2 * 64 * 2
    assert walked.weight_bytes == pytest.approx(step(TINY).weight_bytes / 2, rel=1e-3)


def prefill(gpu="H100", **layout):
    return predict_model("llama70b", gpu=gpu, phase="prefill", seq=4096, **layout)


def times_ms(result, name):
    """Of each call, from the quickest."""
    rows = result.ops[result.ops["name"] == name]
    return sorted(rows["per_call_ms"].repeat(rows["count"]))


@pytest.mark.parametrize(
    ("tp", "pp", "crossings"), [(4, 2, 0), (8, 2, 1), (4, 4, 1), (2, 8, 1), (8, 4, 3)]
)
def test_only_a_send_that_leaves_its_node_takes_the_network(tp, pp, crossings):
    [inside_ms] = times_ms(prefill(pp=2), "pipeline_send")
    # The hidden state and the residual, and a hop each way.
    across_ms = 2 * STREAM_BYTES / ADAPTER_BYTES_PER_MS + 2 * NETWORK_HOP_MS
    expected = [inside_ms] * (pp - 1 - crossings) + [across_ms] * crossings
    assert times_ms(prefill(tp=tp, pp=pp), "pipeline_send") == pytest.approx(expected)


def test_tensor_parallelism_over_two_nodes_takes_the_slower_link():
    one, two = prefill("A100-SXM4-80GB", tp=8), prefill("A100-SXM4-80GB", tp=16)
    # Eight rings, each through an adapter of 200 Gb/s.
    network_ms = 2 * 15 / 16 * STREAM_BYTES / 8 / (ADAPTER_BYTES_PER_MS / 2)
    link_ms = times_ms(one, "all_reduce")[0] * (15 / 16) / (7 / 8)
    expected_ms = max(network_ms, link_ms) + 2 * (NETWORK_HOP_MS + 7 * LINK_HOP_MS)
    assert times_ms(two, "all_reduce") == pytest.approx(
        [expected_ms] * len(times_ms(one, "all_reduce"))
    )
    assert any("nodes of 8 GPUs, with 200 Gb/s" in note for note in two.notes)
    assert not any("Gb/s" in note for note in one.notes)


@pytest.mark.parametrize("joined", [{"gpu": "GB200"}, {"link_gbs": 450}], ids=str)
def test_a_rack_or_a_given_link_joins_all_the_gpus(joined):
    far, near = prefill(tp=16, pp=2, **joined), prefill(pp=2, **joined)
    assert times_ms(far, "pipeline_send") == times_ms(near, "pipeline_send")
    assert not any("Gb/s" in note for note in far.notes)


def test_a_model_too_large_for_a_node_fits_in_two():
    assert not predict_model("llama405b", gpu="H100", tp=8).fits
    assert predict_model("llama405b", gpu="H100", tp=8, pp=2).fits


def test_data_parallel_attention_keeps_a_share_of_the_sequences():
    batch = Batch(decodes=64, context=1000)
    split, spread = step("deepseek-v3", batch, tp=8), step("deepseek-v3", batch, tp=8, ep=8, dp=8)
    assert calls(spread, "mla", "bs", "n_heads") == {(8, 128): 61}
    assert calls(spread, "moe", "tokens", "tp", "ep") == {(64, 1, 8): 58}
    assert spread.kv_bytes == split.kv_bytes / 8 and spread.weight_bytes > split.weight_bytes
    # Eight experts of a token lie on 5.25 of eight ranks, on average.
    assert calls(spread, "all_to_all", "numel") == {(43 * 7168,): 2 * 58}
    assert not calls(spread, "all_reduce")


def test_split_experts_need_every_token_on_every_rank():
    walked = step(TINY_MOE, Batch(decodes=8, context=100), tp=4, dp=2)
    for name in ("expert_dispatch", "expert_combine"):
        assert shape_of(walked, name) == {"numel": 8 * 256, "gpus": 4, "link_gbs": 0}
    assert shape_of(walked, "all_reduce") == {"numel": 4 * 256, "gpus": 2, "link_gbs": 0}


@given(tp=st.sampled_from([1, 2]), pp=st.integers(1, 4), spread=st.booleans())
def test_the_gpus_together_hold_the_whole_model(tp, pp, spread):
    groups = tp if spread else 1
    walked, whole = step(TINY_MOE, tp=tp, pp=pp, ep=groups, dp=groups), step(TINY_MOE)
    assert sum(stage.weight_bytes for stage in walked.held) * tp >= whole.weight_bytes
    assert walked.kv_bytes * tp * pp >= whole.kv_bytes
    assert names(walked)["experts"] == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dp": 2, "tp": 2}, "needs a model with experts"),
        ({"config": "mixtral", "dp": 4, "tp": 2}, "dp=4 must divide tp=2"),
        ({"pp": 33}, "32 layers"),
        ({"pp": 0}, "pp=0"),
        ({"phase": "prefill", "draft_tokens": 2}, "draft_tokens is for a decode step"),
        ({"phase": "prefill", "prefill_tokens": 2}, "prefill_tokens is for a decode step"),
        ({"prefix": 100}, "prefix is a prompt's"),
        ({"draft_tokens": 2, "acceptance": 70}, "acceptance=70"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(LatpredError, match=message):
        predict_model(**{"config": "llama8b", "gpu": "A100"} | change)
