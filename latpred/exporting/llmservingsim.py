"""LLMServingSim's profiles, in microseconds, laid out as in its repository. It interpolates."""

from __future__ import annotations

import json
import os
import shlex
from collections import Counter
from pathlib import Path

import pandas as pd

from latpred.architectures.architecture import Architecture
from latpred.core.version import PREDICTED_MARK, VERSION
from latpred.errors import QueryError
from latpred.exporting import blocks
from latpred.exporting.blocks import Part
from latpred.exporting.grids import product, sizes
from latpred.exporting.job import Job, Profile, check_name, file_name
from latpred.schedule.kernel import Kernel, as_op
from latpred.workloads.serving.deployment import Batch

_NORMS = "attention_norm attention_output_norm mlp_norm mlp_output_norm residual_add"
_DENSE = {
    "embedding": Part("embedding position_embedding position_add embedding_norm", per_layer=0),
    "layernorm": Part(_NORMS, per_layer=2),
    # The write to the cache grows with the tokens alone, as the projection does.
    "qkv_proj": Part("qkv_proj kv_write"),
    "qk_norm": Part("q_norm k_norm v_norm"),
    "rotary_emb": Part("rotary_embedding"),
    "o_proj": Part("attention_gate o_proj"),
    "gate_up_proj": Part("gate_up_proj up_proj"),
    "act_fn": Part("activation"),
    "down_proj": Part("down_proj"),
    "final_layernorm": Part("final_norm", per_layer=0),
}
_PER_SEQUENCE = {
    "lm_head": Part("lm_head logit_softcap", per_layer=0),
    "sampler": Part("sampler", per_layer=0),
}
_ROUTER = {"router": Part("router")}
# Greedy sampling reads 16-bit logits, writes them in fp32 and reads those: 10 bytes for each,
# where an fp32 copy moves 8.
_SAMPLER_COPIES = 10 / 8
_CHUNK_STEP = 16  # the shortest prompt chunk and context, as in its own profiles
# The names under which it ships the configs of built-in models.
_SHIPPED = {
    "llama8b": "meta-llama/Llama-3.1-8B",
    "llama70b": "meta-llama/Llama-3.1-70B",
    "qwen3-32b": "Qwen/Qwen3-32B",
    "qwen3-30b-a3b": "Qwen/Qwen3-30B-A3B-Instruct-2507",
    "mixtral-8x7b": "mistralai/Mixtral-8x7B-v0.1",
}
# A cluster must state its host's memory (GiB, GB/s and ns), which only offloading uses.
_HOST_MEMORY = {"mem_size": 512, "mem_bw": 256, "mem_latency": 0}


def model_name(given: str | None, config: object, model: Architecture) -> str:
    """The `owner/name` that LLMServingSim finds the model's config and profile under."""
    if given is not None:
        if given.count("/") != 1:
            raise QueryError(f"--model-name {given!r:.110} must be like meta-llama/Llama-3.1-8B.")
        return "/".join(map(check_name, given.split("/")))
    path = Path(config if isinstance(config, str | os.PathLike) else "")
    if path.parts[-4:-2] == ("configs", "model"):
        owner, name = path.parent.name, path.stem
    elif len(path.parts) == 2 and not os.path.exists(path.parts[0]):  # noqa: PTH110
        owner, name = path.parts
    else:
        owner, name = _SHIPPED.get(model.name, f"local/{file_name(model.name)}").split("/")
    return f"{file_name(owner)}/{file_name(name)}"


def profile(job: Job) -> Profile:
    blocks.one_kind_of_heads(job, "LLMServingSim")
    placed = [part.kernels for part in (_DENSE | _PER_SEQUENCE | _ROUTER).values()]
    blocks.check_placed(job, "LLMServingSim", "experts", *placed)
    root = f"profiler/perf/{job.hardware_name}/{job.model_name}/{_variant(job)}"
    tables = {}
    # It reads the experts, and whatever tensor parallelism leaves whole, from tp1.
    for tp in sorted({1, *job.ranks}):
        tables[f"{root}/tp{tp}/dense.csv"] = _dense(job, tp)
        tables[f"{root}/tp{tp}/per_sequence.csv"] = _per_sequence(job, tp)
        tables[f"{root}/tp{tp}/attention.csv"] = _attention(job, tp)
    if job.model.has_experts:
        tables[f"{root}/tp1/moe.csv"] = _moe(job)
    clusters = {
        f"configs/cluster/{job.hardware_name}_tp{tp}.json": _cluster(job, tp) for tp in job.ranks
    }
    folders = " ".join(shlex.quote(str(job.out / name)) for name in ("profiler", "configs"))
    usage = (
        f"cp -rn {folders} .    # in LLMServingSim's checkout\n"
        f"python -m serving --cluster-config {next(iter(clusters))} ..."
    )
    notes = [
        f"LLMServingSim needs the model's config as configs/model/{job.model_name}.json, and its "
        "family in profiler/models. --model-name sets another name.",
        "A mixed batch's attention is the sum of its prefill and its decodes. vLLM's one kernel "
        "for both is often slower.",
        *job.memory_notes,
    ]
    return Profile(tables, usage, {f"{root}/meta.yaml": _meta(job), **clusters}, notes)


def _variant(job: Job) -> str:
    """The folder that it chooses by the weights' dtype and the cache's."""
    precision = job.deployment.precision
    cache = "" if precision.kv_dtype == precision.activations else f"-kv{precision.kv_dtype}"
    return precision.main.removesuffix("_block") + cache


def _token_counts(job: Job) -> list[int]:
    return sizes(job.limits.max_batch_tokens, per_doubling=16)


def _by_layer(times_ms: pd.DataFrame, count: str) -> pd.DataFrame:
    present = times_ms.loc[:, times_ms.any()].rename_axis(count) * 1e3
    rows = present.reset_index().melt(count, var_name="layer", value_name="time_us")
    return rows[["layer", count, "time_us"]]


def _dense(job: Job, tp: int) -> pd.DataFrame:
    def kernels_at(tokens: int) -> Counter[Kernel]:
        return job.kernels(tp, blocks.prompt(tokens))

    return _by_layer(blocks.part_times_ms(job, _DENSE, _token_counts(job), kernels_at), "tokens")


def _per_sequence(job: Job, tp: int) -> pd.DataFrame:
    def kernels_at(sequences: int) -> Counter[Kernel]:
        numel = round(sequences * job.model.vocab * _SAMPLER_COPIES)
        sampler = as_op("sampler", "relu", "fp32", {"numel": numel}, "Greedy sampling")
        return job.kernels(tp, Batch(decodes=sequences, context=1)) + Counter([sampler])

    counts = sizes(job.limits.max_bs, per_doubling=8)
    return _by_layer(blocks.part_times_ms(job, _PER_SEQUENCE, counts, kernels_at), "sequences")


def _attention(job: Job, tp: int) -> pd.DataFrame:
    """Every prompt chunk beside every batch of decodes, and each alone. A mix is their sum."""
    limits = job.limits
    contexts = sizes(limits.max_context, per_doubling=1, step=_CHUNK_STEP)
    # A chunk's time grows with its square, so a straight line needs closer points.
    chunks = sizes(limits.max_batch_tokens, per_doubling=2, step=_CHUNK_STEP)
    prefills = product(prefill_chunk=[0, *chunks], kv_prefill=[0, *contexts])
    prefills = prefills.query("prefill_chunk > 0 or kv_prefill == 0")
    decodes = product(n_decode=[0, *sizes(limits.max_bs, per_doubling=1)], kv_decode=[0, *contexts])
    decodes = decodes[(decodes["n_decode"] > 0) == (decodes["kv_decode"] > 0)]
    # The first row of each is the step without it.
    p, d = prefills.iloc[1:], decodes.iloc[1:]
    prefill_ms = blocks.attention_ms(job, tp, bs=1, seq=p["prefill_chunk"], cached=p["kv_prefill"])
    decode_ms = blocks.attention_ms(job, tp, bs=d["n_decode"], seq=1, cached=d["kv_decode"])
    table = prefills.assign(prefill_ms=[0, *prefill_ms]).merge(
        decodes.assign(decode_ms=[0, *decode_ms]), how="cross"
    )
    table["time_us"] = (table.pop("prefill_ms") + table.pop("decode_ms")) * 1e3
    return table.iloc[1:]


def _moe(job: Job) -> pd.DataFrame:
    """The router, and the tokens spread evenly over that many whole experts."""

    def kernels_at(tokens: int) -> Counter[Kernel]:
        return job.kernels(1, blocks.prompt(tokens))

    layers = {kernel: count for kernel, count in kernels_at(1).items() if kernel.op == "moe"}
    shape = dict(next(iter(layers)).shape)
    top_k, tokens = int(shape["top_k"]), _token_counts(job)
    activated = {top_k, *(n for n in sizes(int(shape["experts"]), per_doubling=4) if n > top_k)}
    table = product(tokens=tokens, activated_experts=sorted(activated))
    table = table[table["activated_experts"] <= table["tokens"] * top_k]
    varied = {"tokens": table["tokens"], "experts": table["activated_experts"], "skew": 0.0}
    experts_ms = sum(count * job.tally.sweep_ms(each, **varied) for each, count in layers.items())
    router_ms = table["tokens"].map(
        blocks.part_times_ms(job, _ROUTER, tokens, kernels_at)["router"]
    )
    return table.assign(time_us=(router_ms + experts_ms / len(job.model.layers)) * 1e3)


def _meta(job: Job) -> str:
    """It warns of a run that goes past `engine_effective`."""
    return (
        "# Predicted by latpred. Nothing here was measured.\n"
        f'{PREDICTED_MARK}: "{VERSION}"\n'
        "engine_effective:\n"
        f"  max_num_batched_tokens: {job.limits.max_batch_tokens}\n"
        f"  max_num_seqs: {job.limits.max_bs}\n"
    )


def _cluster(job: Job, tp: int) -> str:
    # A ring all-reduce of two GPUs takes two hops, and one of a single value is all latency.
    [floor_ms] = job.tally.sweep_ms(job.collective("all_reduce"), numel=[1], gpus=2)
    instance = {
        "model_name": job.model_name,
        "hardware": job.hardware_name,
        "npu_mem": {"mem_size": job.mem_gib, "mem_bw": job.gpu.mem_bw_gbs, "mem_latency": 0},
        "num_npus": tp,
        "tp_size": tp,
        "pd_type": None,
    }
    cluster = {
        "num_nodes": 1,
        "link_bw": round(job.link_gbs * 1e9 / 2**30, 2),  # GiB/s
        "link_latency": round(floor_ms * 1e6 / 2),  # ns
        "nodes": [{"num_instances": 1, "cpu_mem": _HOST_MEMORY, "instances": [instance]}],
    }
    return json.dumps(cluster, indent=2) + "\n"
