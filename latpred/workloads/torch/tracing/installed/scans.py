"""mamba_ssm, causal_conv1d and flash-linear-attention, by the names of transformers' fallbacks.

The chunked scans are priced as `linear_attention`, which was timed on a gated delta net's forward
pass. Their backward passes are priced as multiples of that: rules of thumb.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latpred.ops.aten.general import priced_dtype
from latpred.schedule.kernel import Kernel, as_op
from latpred.workloads.torch.tracing.installed.launch import Call, Like, launch
from latpred.workloads.torch.tracing.live_calls import describe
from latpred.workloads.torch.tracing.recorder import Recorder

_SCAN_LAUNCHES = 5  # within chunks, the chunks' states, passing those on, and the outputs
# Its states are computed again, and each product has two gradients.
_BACKWARD_SCANS = 3
_DELTA_CHUNK = 64
_STATE_BYTES = 4
# For each value of Mamba's state: an exponential, and a parallel scan's two sweeps.
_SELECTIVE_SCAN_FLOPS = 24


def _streaming(what: str, like: Tensor, reads: int, writes: int = 1) -> Kernel:
    """A kernel that reads and writes so many tensors of that size."""
    moved = {"bytes_in": reads * like.nbytes, "bytes_out": writes * like.nbytes}
    shape: dict[str, Any] = {"numel": like.numel(), **moved, "pattern": "contiguous"}
    return as_op("", "elementwise", priced_dtype(describe(like)), shape, what)


def _scan(keys: Tensor, values: Tensor, stands_for: str) -> Kernel:
    """Both are [batch, tokens, heads, width]."""
    bs, seq, n_heads, v_dim = values.shape
    shape = {"bs": bs, "seq": seq, "n_heads": n_heads, "kv_heads": keys.shape[2]}
    shape |= {"head_dim": keys.shape[3], "v_dim": v_dim}
    kernel = as_op("", "linear_attention", priced_dtype(describe(values)), shape, stands_for)
    return kernel._replace(launches=_SCAN_LAUNCHES if seq > 1 else 1)


def _scan_backward(keys: Tensor, values: Tensor) -> list[Kernel]:
    return [_scan(keys, values, "a third of a scan's backward pass")] * _BACKWARD_SCANS


def _chunk_states_bytes(keys: Tensor, values: Tensor, chunk: int, width_bytes: int) -> int:
    bs, seq, n_heads, v_dim = values.shape
    return bs * math.ceil(seq / chunk) * n_heads * v_dim * keys.shape[3] * width_bytes


def _state(keys: Tensor, values: Tensor) -> tuple[int, ...]:
    return (values.shape[0], values.shape[2], keys.shape[3], values.shape[3])


def _convolution(x: Tensor) -> tuple[list[Kernel], list[Kernel]]:
    return (
        [_streaming("a short causal convolution", x, reads=1)],
        [_streaming("a short causal convolution's backward pass", x, reads=2)],
    )


def causal_conv1d(
    recorder: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    """`x` is [batch, channels, tokens], and the result has its layout."""
    call = Call("causal_conv1d::causal_conv1d_fn", *_convolution(x))
    channels_last = x.stride(1) < x.stride(2)
    sizes = x.mT.shape if channels_last else x.shape
    (result,) = launch(recorder, call, (x, weight, bias), Like(sizes, x.dtype))
    return result.mT if channels_last else result


def causal_conv1d_update(recorder: Recorder, x: Tensor, state: Tensor, *_: Any, **__: Any) -> Any:
    kernel = _streaming("a causal convolution's step", state, reads=1)
    call = Call("causal_conv1d::causal_conv1d_update", [kernel], [kernel])
    return launch(recorder, call, (x, state), Like(x.shape, x.dtype))[0]


def _mamba2(operator: str, keys: Tensor, values: Tensor, chunk_size: int) -> Call:
    states_bytes = _chunk_states_bytes(keys, values, chunk_size, _STATE_BYTES)
    return Call(
        f"mamba_ssm::{operator}",
        [_scan(keys, values, "Mamba2's scan")],
        _scan_backward(keys, values),
        saves_output=True,
        scratch_bytes=2 * states_bytes,  # before and after they are passed on
        backward_scratch_bytes=3 * states_bytes,
    )


def mamba2_scan(
    recorder: Recorder,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    bs, n_heads, state_size, head_dim = _state(B, x)
    results = Like(x.shape, x.dtype), Like((bs, n_heads, head_dim, state_size), torch.float32)
    call = _mamba2("mamba_chunk_scan_combined", B, x, chunk_size)
    output, state = launch(recorder, call, (x, dt, A, B, C, D, dt_bias), *results)
    return (output, state) if return_final_states else output


def mamba2_block(
    recorder: Recorder,
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    *,
    headdim: int,
    ngroups: int = 1,
    rmsnorm_weight: Tensor | None = None,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    """What trains: the convolution, the scan, the gated norm and the output's projection."""
    (bs, seq, _width), n_heads, channels = zxbcdt.shape, len(A), len(conv1d_weight)
    inner = n_heads * headdim
    state_size = (channels - inner) // (2 * ngroups)

    def sized(*sizes: int) -> Tensor:
        return zxbcdt.new_empty(()).expand(bs, seq, *sizes)

    keys, values, mixed = sized(ngroups, state_size), sized(n_heads, headdim), sized(channels)
    scan = _mamba2("mamba_split_conv1d_scan_combined", keys, values, chunk_size)
    convolution, its_backward = _convolution(mixed)
    norm = _streaming("a gated norm", values, reads=2)
    norm_backward = _streaming("a gated norm's backward pass", values, reads=3, writes=3)
    call = scan._replace(
        forward=[*convolution, *scan.forward, norm],
        backward=[*convolution, norm_backward, *scan.backward, *its_backward],
        saves_output=False,
        # The projection saves the norm's output, where the kernel saves its input: the same size.
        scratch_bytes=scan.scratch_bytes + mixed.nbytes + values.nbytes,
        backward_scratch_bytes=scan.backward_scratch_bytes + 2 * mixed.nbytes,
    )
    inputs = zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, rmsnorm_weight
    results = [Like((bs, seq, inner), zxbcdt.dtype)]
    results += [Like((bs, n_heads, headdim, state_size), torch.float32)] * return_final_states
    output, *state = launch(recorder, call, inputs, *results)
    if outproj_weight is not None:
        output = torch.nn.functional.linear(output, outproj_weight, outproj_bias)
    return (output, *state) if state else output


def state_update(recorder: Recorder, state: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """One token of Mamba or Mamba2 reads and writes the whole state."""
    kernel = _streaming("a step of Mamba's recurrence", state, reads=1)
    call = Call("mamba_ssm::selective_state_update", [kernel], [kernel])
    return launch(recorder, call, (state, x), Like(x.shape, x.dtype))[0]


def selective_scan(
    recorder: Recorder,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *_: Any,
    **__: Any,
) -> Any:
    """The first Mamba's, which is like no op of ours. `x` is [batch, channels, tokens]."""
    inputs, name = (x, dt, A, B, C, D, z, delta_bias), "mamba_ssm::selective_scan_fn"
    kernel = Kernel(
        name="",
        op=name,
        dtype="fp32",
        shape=(("output", "x".join(map(str, x.shape))),),
        pricing="bandwidth",
        remark="Not modelled: estimated from its arithmetic and its bytes.",
        flops=float(_SELECTIVE_SCAN_FLOPS * x.numel() * A.shape[-1]),
        bytes=float(sum(each.nbytes for each in (*inputs, x, z) if each is not None)),
    )
    # With a gate, it saves its output from before the gate.
    call = Call(
        name, [kernel], [kernel] * _BACKWARD_SCANS, saved_bytes=0 if z is None else x.nbytes
    )
    results = Like(x.shape, x.dtype), Like((*x.shape[:2], A.shape[-1]), torch.float32)
    output, state = launch(recorder, call, inputs, *results)
    return (output, state) if return_last_state else output


def delta_rule(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """A gated delta net's, or Kimi's, whose gate has a value for each channel of a key."""
    stands_for = "Kimi's delta attention" if g.dim() == key.dim() else ""
    chunked = value.shape[1] > 1
    states_bytes = chunked * _chunk_states_bytes(key, value, _DELTA_CHUNK, value.element_size())
    scratch_bytes = states_bytes + key.nbytes + 2 * value.nbytes
    call = Call(
        f"fla::{'chunk' if chunked else 'fused_recurrent'}_gated_delta_rule",
        [_scan(key, value, stands_for)],
        _scan_backward(key, value),
        saved_bytes=value.nbytes // value.shape[3] * _DELTA_CHUNK,  # each chunk's solved triangle
        scratch_bytes=scratch_bytes,
        backward_scratch_bytes=2 * scratch_bytes,
    )
    results = [Like(value.shape, value.dtype)]
    results += [Like(_state(key, value), torch.float32)] * output_final_state
    output, *state = launch(recorder, call, (query, key, value, g, beta, initial_state), *results)
    return output, state[0] if state else None


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_conv1d,
    "causal_conv1d_update": causal_conv1d_update,
    "mamba2_chunk_scan": mamba2_scan,
    "mamba2_split_conv1d_scan_combined": mamba2_block,
    "mamba2_selective_state_update": state_update,
    "mamba_selective_state_update": state_update,
    "mamba_selective_scan": selective_scan,
    "torch_chunk_gated_delta_rule": delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "recurrent_kimi_delta_attention": delta_rule,
}
