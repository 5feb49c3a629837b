"""CUDA's autocast, for meta tensors, which torch's own leaves alone.

The lists are those of ATen/autocast_mode.h. The switch is the CPU's autocast state, because every
build of torch has it, and checkpointing restores it when it runs a forward pass again.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_STATE = "cpu"

LOWER_PRECISION = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum
    mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention"""
FP32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim"""
# These are asked for an fp32 result, unless the caller named a dtype.
FP32_RESULT = """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList"""
WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)

POLICIES = {
    name: policy
    for policy in (LOWER_PRECISION, FP32, FP32_RESULT, WIDEST)
    for name in policy.split()
}
# Torch casts for these in `_cudnn_rnn`, which they call on CUDA.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _is_eligible(value: object) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and value.is_floating_point() and value.dtype != torch.float64  # type: ignore[attr-defined]


class Autocast:
    def __init__(self) -> None:
        # The casts of the weights, which last as long as the outermost region.
        self._cache: dict[torch.Tensor, torch.Tensor] = {}

    def run(self, name: str, op: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`call` on the arguments as autocast hands them to the operator `op`."""
        policy = LOWER_PRECISION if name.partition(".")[0] in _RECURRENT else POLICIES.get(name)
        if policy is None or not torch.is_autocast_enabled(_STATE):
            return call(*args, **kwargs)
        lower = torch.get_autocast_dtype(_STATE)
        torch.set_autocast_enabled(_STATE, False)  # for the operators that this one calls
        try:
            if policy is FP32_RESULT:
                args, kwargs = _with_fp32_result(op, args, kwargs)
                return call(*args, **kwargs)
            dtypes = {x.dtype for x in tree_leaves((args, kwargs)) if _is_eligible(x)}
            is_low = policy is LOWER_PRECISION or (policy is WIDEST and torch.float32 not in dtypes)
            dtype = lower if is_low else torch.float32
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x: self._cast(x, dtype), (args, kwargs)
            )
            return call(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(_STATE, True)

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
        if not is_weight or tensor._is_view() or not torch.is_autocast_cache_enabled():
            return tensor.to(dtype)
        if tensor not in self._cache:
            self._cache[tensor] = tensor.to(dtype)
        return self._cache[tensor]

    @contextlib.contextmanager
    def in_place_of_torchs(self) -> Iterator[None]:
        """Make this thread's `torch.autocast` regions and questions, for any device, ours."""
        thread = threading.get_ident()
        start, clear = torch.autocast.__init__, torch.clear_autocast_cache
        is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

        def device(asked: str) -> str:
            return _STATE if threading.get_ident() == thread else asked

        def new_start(
            region: Any, device_type: str, dtype: Any = None, *rest: Any, **named: Any
        ) -> None:
            if device(device_type) != device_type and dtype is None and not is_enabled(_STATE):
                dtype = torch.float16  # CUDA's default
            start(region, device(device_type), dtype, *rest, **named)

        def new_clear() -> None:
            clear()
            self._cache.clear()

        with (
            mock.patch.object(torch.autocast, "__init__", new_start),
            mock.patch.multiple(
                torch,
                clear_autocast_cache=new_clear,
                is_autocast_enabled=lambda device_type="cuda": is_enabled(device(device_type)),
                get_autocast_dtype=lambda device_type: get_dtype(device(device_type)),
            ),
        ):
            callers = is_enabled(_STATE)
            torch.set_autocast_enabled(_STATE, False)
            try:
                yield
            finally:
                torch.set_autocast_enabled(_STATE, callers)

    @contextlib.contextmanager
    def region(self, dtype: torch.dtype | None) -> Iterator[None]:
        try:
            with torch.autocast(_STATE, dtype, enabled=dtype is not None, cache_enabled=True):
                yield
        finally:
            self._cache.clear()


def _with_fp32_result(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    at = [argument.name for argument in op._schema.arguments].index("dtype")
    given = args[at] if at < len(args) else kwargs.get("dtype")
    if given is not None or not _is_eligible(args[0]):
        return args, kwargs
    return args[:at], {**kwargs, "dtype": torch.float32}
