"""How each training framework keeps its weights, what it overlaps, and which kernels it calls."""

from __future__ import annotations

from typing import NamedTuple


class Framework(NamedTuple):
    """The defaults are a well-tuned stack's: Megatron with every overlap turned on."""

    name: str
    title: str
    fused: bool = True  # unless the user says

    master_weights: bool = True  # the optimizer updates an fp32 copy, from fp32 gradients
    casts_master_shard: bool = False  # under ZeRO-3 that copy is all that it stores
    keeps_gradients: bool = True  # in one buffer; otherwise each step allocates them as they come
    accumulates_in_gemm: bool = True  # and not with a kernel of its own
    caches_fp8_weights: bool = True  # for all the micro-batches of a step
    clips_gradients: bool = True
    fp32_adapters: bool = False  # so LoRA casts each adapter's input

    overlaps_gradients: bool = True  # their reduction, with the last backward pass
    overlaps_zero_1: bool = True  # the same there, and its gather with the first forward pass
    overlaps_tensor_parallel: bool = True  # each collective, with its own GEMM
    overlaps_sends: bool = True  # of 1F1B. An interleaved pipeline's always overlap
    # The fitted constant that is the host's time for a launch. With none it is an eager step's.
    launch_constant: str | None = "megatron_launch_us"
    # In launches, for each pass: fetching the batch, masks and positions, and starting autograd.
    pass_host_cost: float = 30.0
    reads_expert_counts: bool = False  # on the host, which then launches a GEMM for each expert

    merges_projections: bool = True  # Q, K and V in one GEMM, and gate and up in another
    pads_vocabulary: bool = True
    flash_package: bool = False  # FlashAttention-2, even where torch would take cuDNN's kernel
    fuses_loss: bool = True  # these two where `fused` is on
    fuses_gate: bool = True
    fuses_optimizer: bool = True  # "adamw" and "sgd" are one kernel, and not torch's foreach ones
    masks_in_fp32: bool = True  # where eager attention is not fused
    spells_out_gelu: bool = False  # gelu_new is eight operators
    stops_recomputing_early: bool = False  # torch's checkpoint does, once it has what was saved
    balances_head: bool = False  # the last stage gets fewer layers, for lm_head's work

    # What a plan tries, unless it is told otherwise.
    zero_stages: tuple[int, ...] = (1, 2, 3)
    splits_layers: bool = True  # with tensor, context and expert parallelism


TUNED = Framework("tuned", "a well-tuned stack")
# With its default flags, on Transformer Engine.
MEGATRON = Framework(
    "megatron",
    "Megatron",
    overlaps_tensor_parallel=False,
    overlaps_sends=False,
    reads_expert_counts=True,
    zero_stages=(1,),
)
NANOTRON = MEGATRON._replace(
    name="nanotron",
    title="nanotron",
    launch_constant="nanotron_launch_us",
    accumulates_in_gemm=False,
    caches_fp8_weights=False,
    overlaps_zero_1=False,
    pads_vocabulary=False,
    flash_package=True,
    fuses_loss=False,
    fuses_gate=False,
    balances_head=True,
)
# torch's own sharding with mixed precision, as in LLM Foundry and torchtitan.
FSDP = Framework(
    "fsdp",
    "FSDP",
    casts_master_shard=True,
    launch_constant=None,
    pass_host_cost=10.0,
    keeps_gradients=False,
    accumulates_in_gemm=False,
    caches_fp8_weights=False,
    overlaps_tensor_parallel=False,
    pads_vocabulary=False,
    flash_package=True,
    fuses_optimizer=False,
    stops_recomputing_early=True,
    zero_stages=(2, 3),
)
# The step that `predict_step` traces, of a model that was loaded in 16 bits. LoRA is PEFT's.
TRANSFORMERS = FSDP._replace(
    name="transformers",
    title="transformers",
    fused=False,
    master_weights=False,
    casts_master_shard=False,
    clips_gradients=False,
    fp32_adapters=True,
    merges_projections=False,
    flash_package=False,
    masks_in_fp32=False,
    spells_out_gelu=True,
    zero_stages=(0, 2, 3),
    splits_layers=False,
)

FRAMEWORKS = {each.name: each for each in (MEGATRON, FSDP, NANOTRON, TRANSFORMERS)}
