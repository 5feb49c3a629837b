"""`attention` on a named SDPA backend, or with a mask, dropout or the backward pass."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from latpred.collectors.benchmarks import base, gradients
from latpred.collectors.benchmarks.base import (
    DROPOUT,
    Benchmark,
    RandomInputs,
    Unsupported,
    Variant,
    WrongOutput,
    exact,
)
from latpred.collectors.benchmarks.failures import is_refusal
from latpred.ops.query import Query

# The math backend is left out: it stores every score, so it is not the op that we predict.
FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}

_MASK_ALIGNMENT = 16  # of the mask's rows, in values; torch would pad any other in each call
_CHECKED_QUERIES = 8
_DROPOUT_QUERIES = 32  # whose noise is measured, in each checked head
_NOISE_ALLOWANCE = 0.1  # of dropout's noise, for rounding


def visible(positions: Tensor, seq: int, keys: int, window: float) -> Tensor:
    """Which keys the queries at `positions` see under a causal mask aligned bottom-right."""
    age = (positions + keys - seq)[:, None] - torch.arange(keys)
    return (age >= 0) & (age < window)


class Operands(NamedTuple):
    """Each is batch x head x position x value."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # additive, and shared by the heads
    causal: bool
    dropout: bool
    window: float = math.inf  # the most keys that a causal query sees

    def sampled_heads(self) -> list[tuple[int, int, int]]:
        """The batch, head and KV head of a few heads, from the first to the last."""
        bs, heads, kv_heads = len(self.q), self.q.shape[1], self.k.shape[1]
        chosen = dict.fromkeys([(0, 0), (bs // 2, heads // 3), (bs - 1, heads - 1)])
        return [(batch, head, head * kv_heads // heads) for batch, head in chosen]

    def independent_heads(self) -> Iterator[tuple[int, int, int]]:
        """The `sampled_heads` of which no two share their keys."""
        by_keys = {(batch, kv_head): head for batch, head, kv_head in self.sampled_heads()}
        return ((batch, head, kv_head) for (batch, kv_head), head in by_keys.items())

    def weights(self, batch: int, at: list[int], q: Tensor, k: Tensor) -> Tensor:
        """What the queries `q`, at positions `at`, give to each of one head's keys `k`."""
        scores: Tensor = q @ k.T / q.shape[1] ** 0.5
        if self.mask is not None:
            scores = scores + exact(self.mask[batch, 0][at])
        if self.causal:
            seen = visible(torch.tensor(at), self.q.shape[2], len(k), self.window)
            scores = scores.masked_fill(~seen, -torch.inf)
        return scores.softmax(-1)


def _operands(query: Query, inputs: RandomInputs) -> Operands:
    """Laid out as in a model: a projection's heads are side by side, and a cache's are apart."""
    shape = query.shape
    bs, seq, head_dim, kv_heads = (shape[name] for name in ("bs", "seq", "head_dim", "kv_heads"))
    # Only a decoding query comes here with a window, and its server keeps no older key.
    keys = min(shape["window"] or shape["kv_len"], shape["kv_len"])
    q = inputs.normal(bs, seq, shape["n_heads"], head_dim).transpose(1, 2)
    if _is_cached(query):
        k, v = (inputs.normal(bs, kv_heads, keys, head_dim) for _ in "kv")
    else:
        k, v = (inputs.normal(bs, keys, kv_heads, head_dim).transpose(1, 2) for _ in "kv")
    mask = None
    if shape["mask"]:
        mask = inputs.normal(bs, 1, seq, keys + -keys % _MASK_ALIGNMENT)[..., :keys]
    # `is_causal` aligns top-left, which would show a decoding query one key instead of all.
    return Operands(q, k, v, mask, shape["causal"] and seq > 1, shape["dropout"])


def _is_cached(query: Query) -> bool:
    return bool(query.shape["causal"] and query.shape["kv_len"] > query.shape["seq"])


def _options(operands: Operands) -> dict[str, Any]:
    (_, heads, seq, _), (_, kv_heads, keys, _) = operands.q.shape, operands.k.shape
    options = {"enable_gqa": heads != kv_heads, "dropout_p": DROPOUT * operands.dropout}
    if operands.causal and keys > seq:
        from torch.nn.attention.bias import causal_lower_right

        return options | {"attn_mask": causal_lower_right(seq, keys)}
    return options | {"attn_mask": operands.mask, "is_causal": operands.causal}


def _backends(query: Query, operands: Operands, options: dict[str, Any]) -> list[SDPBackend]:
    """The named backend; for `torch`, each that may do, starting with the one it would choose."""
    if query.backend in FUSED:
        return [FUSED[query.backend]]
    if operands.causal and "is_causal" not in options:
        return [FUSED["flash"], FUSED["efficient"]]  # only these need not build the mask
    with torch.set_grad_enabled(query.shape["backward"]):
        chosen = torch._fused_sdp_choice(operands.q, operands.k, operands.v, **options)
    return sorted(FUSED.values(), key=lambda backend: backend.value != chosen)


def build(query: Query, inputs: RandomInputs) -> Benchmark:
    operands = _operands(query, inputs)
    options = _options(operands)
    q, k, v = operands.q, operands.k, operands.v
    for operand in (q, k, v):
        operand.requires_grad_(query.shape["backward"])  # torch's choice depends on it
    forward: Callable[..., Tensor] = functools.partial(F.scaled_dot_product_attention, **options)

    def benchmark() -> Benchmark:
        if query.shape["backward"]:
            backward = gradients.Backward(inputs, forward, [q, k, v])
            return backward.benchmark(functools.partial(_check_gradients, operands, backward))
        forward(q, k, v)  # to see whether the backend takes it
        # Keys written by this very step are activations; a cache from earlier steps is cold.
        activations = [q] if _is_cached(query) else [q, k, v]
        check = functools.partial(_check_dropped if operands.dropout else check_output, operands)
        variant = Variant(functools.partial(forward, q, k, v), {})
        return Benchmark([variant], activations, check)

    for backend in _backends(query, operands, options):
        try:
            with warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
                built = benchmark()
        except RuntimeError as error:
            if not is_refusal(error):
                raise
            continue
        variant = built.variants[0]._replace(config={"sdpa_backend": backend.name.lower()})
        return built._replace(variants=[variant], context=functools.partial(sdpa_kernel, backend))
    who = f"{query.backend} does not take" if query.backend in FUSED else "no fused backend takes"
    raise Unsupported(f"{who} this attention on this device")


def check_output(operands: Operands, output: Tensor) -> None:
    output = output.reshape(operands.q.shape)  # a call with broadcast heads has other axes
    at = base.spread(output.shape[2], _CHECKED_QUERIES)
    base.require_finite(output)
    for batch, head, kv_head in operands.sampled_heads():
        q, k, v = _one_head(operands, batch, head, kv_head, at)
        expected = operands.weights(batch, at, exact(q), exact(k)) @ exact(v)
        # Each query is judged alone: early ones average few keys, and so are far larger.
        for got, wanted in zip(output[batch, head][at].cpu(), expected, strict=True):
            base.compare(got, got, wanted)


def _one_head(
    operands: Operands, batch: int, head: int, kv_head: int, at: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """A head's queries at the positions `at`, and all of its keys and values."""
    return operands.q[batch, head][at], operands.k[batch, kv_head], operands.v[batch, kv_head]


def _check_dropped(operands: Operands, output: Tensor) -> None:
    """Which weights were dropped is unknown, but how far that moves the output is not.

    A query's squared distance from the output without dropout has the mean p / (1 - p) times the
    sum of |weight x value|^2 over its keys. The ratio of the two must be 1, within its own scatter.
    """
    at = base.spread(output.shape[2], _DROPOUT_QUERIES)
    base.require_finite(output)
    odds = DROPOUT / (1 - DROPOUT)
    ratios, variances = [], []
    for batch, head, kv_head in operands.independent_heads():
        q, k, v = map(exact, _one_head(operands, batch, head, kv_head, at))
        weights = operands.weights(batch, at, q, k)
        energies = weights.square() * v.square().sum(-1)
        distances = (exact(output[batch, head][at]) - weights @ v).square().sum(-1)
        ratios.append(distances / (odds * energies.sum(-1)))
        # From a few keys that dominate, and from the chance alignment of different keys' values.
        dominance = energies.square().sum(-1) / energies.sum(-1).square()
        variances.append((odds + 1 / odds - 2) * dominance + 2 / v.shape[1])
    ratio, variance = torch.cat(ratios).mean(), torch.cat(variances)
    scatter = variance.sum().sqrt() / len(variance)
    if not abs(ratio - 1) <= base.SIGMAS * scatter + _NOISE_ALLOWANCE:
        raise WrongOutput(f"it is off the reference by {ratio:.3g} times what dropout explains")


def _kept(
    operands: Operands, backward: gradients.Backward, at: list[int]
) -> dict[tuple[int, int], Tensor]:
    """Which keys dropout kept for the queries `at` of each checked head, by its batch and head.

    With a 1 in a column of its own as each query's gradient, those columns of the values' gradient
    are the queries' weights after dropout.
    """
    incoming = torch.zeros_like(backward.incoming)
    for batch, head, _ in operands.independent_heads():
        incoming[batch, head, at, list(range(len(at)))] = 1
    dv = backward.run(incoming)[2]
    return {
        (batch, head): exact(dv[batch, kv_head, :, : len(at)]).T != 0
        for batch, head, kv_head in operands.independent_heads()
    }


def _check_gradients(
    operands: Operands, backward: gradients.Backward, found: gradients.Gradients
) -> None:
    _, _, seq, head_dim = operands.q.shape
    keys = operands.k.shape[2]
    # Not the first queries: their few keys give gradients whose rounding would drown the others'.
    count = max(min(_CHECKED_QUERIES, head_dim), 2)
    at = [seq // 8 + step for step in base.spread(seq - seq // 8, count)][:head_dim]
    heads = list(operands.independent_heads())
    batches, query_heads = (torch.tensor([[each[axis]] for each in heads]) for axis in (0, 1))
    partial = backward.run_on_part((batches, query_heads, torch.tensor(at)))
    kept = _kept(operands, backward, at) if operands.dropout else {}
    for gradient in found:
        base.require_finite(gradient)

    for batch, head, kv_head in heads:
        formula = functools.partial(_attended, operands, batch, at, kept.get((batch, head)))
        sampled = _one_head(operands, batch, head, kv_head, at)
        expected = gradients.reference(formula, sampled, backward.incoming[batch, head][at])
        got = (found[0][batch, head][at], partial[1][batch, kv_head], partial[2][batch, kv_head])
        for part, wanted in zip(got, expected, strict=True):
            base.compare_whole(part, wanted, slack=gradients.SLACK, typical=1 / keys)


def _attended(
    operands: Operands,
    batch: int,
    at: list[int],
    kept: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    weights = operands.weights(batch, at, q, k)
    if kept is None:
        return weights @ v
    # A weight too small for the dtype reads as dropped, and counts for nothing either way.
    base.require_dropout_rate(kept[weights > torch.finfo(operands.v.dtype).smallest_normal])
    return weights * kept / (1 - DROPOUT) @ v
