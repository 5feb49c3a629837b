"""A job's FLOPs and the bytes that its GPUs exchange, against the textbook counts."""

import pytest

from latpred import predict_training
from served_steps import TINY, TINY_MOE

SEQ, HIDDEN, LAYERS = 512, 256, 4
DENSE, SPARSE = TINY | {"vocab_size": 1024}, TINY_MOE | {"vocab_size": 1024}
LATENT = DENSE | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 8,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": LAYERS,
}
INDEXED = LATENT | {"model_type": "deepseek_v32", "index_topk": 16, "index_n_heads": 2}
ATTENTION, MLP, TABLE = HIDDEN * (256 + 2 * 64 + 256), 3 * HIDDEN * 512, 1024 * HIDDEN
MATRICES = LAYERS * (ATTENTION + MLP)
PARAMETERS = MATRICES + 2 * TABLE + (2 * LAYERS + 1) * HIDDEN
# For each token: two products, in three passes, with the keys that a causal mask leaves.
SCORE_FLOPS = LAYERS * 3 * 2 * 2 * HIDDEN * (SEQ + 1) / 2
STREAM_BYTES = 2 * SEQ * HIDDEN
H100_FLOPS = 989.4e12


def job(config=DENSE, **settings):
    return predict_training(config, "H100-SXM", **{"seq": SEQ} | settings)


def flops_per_token(result):
    return result.mfu * result.gpus * H100_FLOPS / result.tokens_per_s


def gemm_flops(result):
    rows = result.ops[result.ops["op"] == "gemm"]
    return (2 * rows["M"] * rows["N"] * rows["K"] * rows["count"]).sum()


def exchanged(result, *names):
    """The bytes of the whole buffers, by collective."""
    rows = result.ops[result.ops["op"].str.match("all_|reduce_scatter")]
    rows = rows[rows["name"].isin(names)]
    return (2 * rows["numel"] * rows["count"]).groupby(rows["op"]).sum().to_dict()


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        (DENSE, {}, 6 * (MATRICES + TABLE)),
        (SPARSE, {}, 6 * (LAYERS * (ATTENTION + 2 * MLP + 8 * HIDDEN) + TABLE)),
        # Frozen weights need no gradient. The adapters are of Q, K and V together, and of O.
        (DENSE, {"lora_rank": 8}, 4 * (MATRICES + TABLE) + 6 * LAYERS * 8 * (3 * HIDDEN + 384)),
    ],
    ids=["dense", "experts", "lora"],
)
def test_a_token_takes_six_flops_for_each_weight_that_it_meets(config, settings, expected):
    assert flops_per_token(job(config, **settings)) == pytest.approx(expected + SCORE_FLOPS, 1e-3)


def test_a_window_leaves_fewer_scores():
    keys = sum(min(position, 64) for position in range(1, SEQ + 1)) / SEQ
    windowed = job(DENSE | {"model_type": "mistral", "sliding_window": 64})
    expected = 6 * (MATRICES + TABLE) + LAYERS * 12 * HIDDEN * keys
    assert flops_per_token(windowed) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (DENSE, {"gpus": 4, "micro_batch": 3, "grad_accum": 5}),
        (DENSE, {"checkpointing": "full", "attention": "eager"}),
        (DENSE, {"gpus": 16, "tp": 2, "pp": 2, "cp": 2, "sequence_parallel": True}),
        (SPARSE, {"gpus": 8, "ep": 4, "tp": 2, "sequence_parallel": True}),
        (DENSE, {"gpus": 8, "tp": 8}),
        (LATENT, {"gpus": 8, "tp": 8}),
    ],
    ids=["batch", "recomputed", "split", "experts", "copied kv heads", "copied low-rank layers"],
)
def test_mfu_counts_the_models_flops_whatever_the_layout(config, settings):
    assert flops_per_token(job(config, **settings)) == pytest.approx(flops_per_token(job(config)))


@pytest.mark.parametrize(
    ("settings", "of_layers", "of_head"),
    [
        ({}, 6, 6),
        ({"grad_accum": 5}, 30, 30),
        ({"checkpointing": "full"}, 8, 6),
        ({"checkpointing": "selective"}, 6, 6),
        ({"gpus": 2, "tp": 2}, 3, 3),
        ({"gpus": 2, "cp": 2}, 3, 3),
    ],
    ids=str,
)
def test_the_gemms_that_one_gpu_runs(settings, of_layers, of_head):
    assert gemm_flops(job(**settings)) == SEQ * (of_layers * MATRICES + of_head * TABLE)


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        (0, {"all_reduce": 4}),
        (1, {"reduce_scatter": 4, "all_gather": 2}),
        (2, {"reduce_scatter": 4 * 5, "all_gather": 2}),
        (3, {"reduce_scatter": 4 * 5, "all_gather": 2 * 2 * 5}),
    ],
)
@pytest.mark.parametrize("framework", [None, "nanotron"])
def test_replicas_exchange_once_a_step_unless_they_keep_only_shards(zero, expected, framework):
    result = job(gpus=4, zero=zero, grad_accum=5, framework=framework)
    found = exchanged(result, "gradient_reduce", "weight_gather")
    assert found == {op: each * PARAMETERS for op, each in expected.items()}


@pytest.mark.parametrize("framework", [None, "megatron"])
def test_tensor_parallelism_sums_the_stream_four_times_a_layer(framework):
    settings, names = {"gpus": 2, "tp": 2}, ("qkv_proj", "o_proj", "up_proj", "down_proj")
    plain, split = (
        job(**settings, framework=framework, sequence_parallel=x) for x in (False, True)
    )
    each = LAYERS * STREAM_BYTES
    assert exchanged(plain, *names) == {"all_reduce": 4 * each}
    # The inputs of two GEMMs are gathered again, for their weights' gradients.
    assert exchanged(split, *names) == {"reduce_scatter": 4 * each, "all_gather": 6 * each}


def test_latent_attention_sums_gradients_as_wide_as_its_low_rank_inputs():
    found = exchanged(job(LATENT, gpus=2, tp=2), "q_b_proj", "kv_b_proj")
    assert found == {"all_reduce": LAYERS * 2 * SEQ * (96 + 32)}


def test_tokens_go_to_their_experts_and_back_in_both_passes():
    found = exchanged(job(SPARSE, gpus=4, ep=4), "expert_exchange")
    assert found == {"all_to_all": LAYERS * 4 * 2 * STREAM_BYTES}


def test_keys_and_values_go_round_a_ring_and_their_gradients_with_them():
    own_bytes = 2 * (SEQ // 4) * 2 * 64
    found = exchanged(job(gpus=4, cp=4), "context_send")
    assert found == {"all_reduce": LAYERS * 3 * (1 + 2) * own_bytes}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (DENSE, "attention"),
        (DENSE | {"model_type": "mistral", "sliding_window": 256}, "attention"),
        (INDEXED, "indexer_scores"),
    ],
    ids=["causal", "window", "indexer"],
)
def test_gpus_that_split_a_sequence_share_its_scores(config, name):
    alone, split = (job(config, seq=32768, gpus=cp, cp=cp).ops for cp in (1, 4))
    whole_flops, own_flops = (x.loc[x["name"] == name, "flops"].sum() for x in (alone, split))
    assert 4 * own_flops == pytest.approx(whole_flops, rel=0.1)


def test_sparse_attention_may_need_keys_from_anywhere_in_the_ring():
    dense, found = (exchanged(job(x, gpus=8, cp=8), "context_send") for x in (LATENT, INDEXED))
    assert found["all_reduce"] >= dense["all_reduce"]


@pytest.mark.parametrize(("sequence_parallel", "share"), [(False, 1), (True, 1 / 2)])
def test_an_end_of_a_pipeline_receives_one_tensor_for_each_micro_batch(sequence_parallel, share):
    result = job(gpus=4, pp=2, tp=2, grad_accum=6, sequence_parallel=sequence_parallel)
    assert exchanged(result, "pipeline_send") == {"all_reduce": 6 * share * STREAM_BYTES}


def test_an_exchange_that_nothing_hides_takes_the_rings_time():
    result = job("llama8b", gpus=4, gpus_per_node=1, network_gbit=1)
    ring_ms = 2 * 3 / 4 * 4 * 8_030_261_248 / (0.85e9 / 8) * 1e3
    assert result.time["communication"] == pytest.approx(ring_ms, rel=0.01)
