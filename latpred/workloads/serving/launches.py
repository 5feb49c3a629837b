"""Records the kernels that one rank launches, and the memory that it holds."""

from __future__ import annotations

from typing import NamedTuple

from latpred.architectures.checkpoint import Part
from latpred.core.dtypes import DTYPES
from latpred.errors import QueryError
from latpred.ops.query import ShapeValue
from latpred.schedule.kernel import TYPICAL, Kernel, as_op
from latpred.workloads.serving.deployment import Batch, Deployment
from latpred.workloads.serving.precision import LayerWeights, Weights, plain

_MOST_OVERLAPPED_TOKENS = 256  # with more, one kernel fills the GPU, and engines stop overlapping


class _StandIn(NamedTuple):
    like: str
    remark: str


# TensorRT-LLM's tables time some kernels otherwise than it serves with. Its GEMMs include about
# 8 us of finding scales, which checkpoints store, and its experts are those for large batches.
_STATIC_SCALES = _StandIn(TYPICAL, "Priced as a typical GEMM: the scales are static.")
_FAST_EXPERTS = _StandIn("sglang", "Priced as SGLang's, whose table has the low-latency kernels.")
_TIMED_OTHERWISE: dict[tuple[str | None, str, str], _StandIn] = {
    ("trtllm", "gemm", "fp8"): _STATIC_SCALES,
    ("trtllm", "gemm", "nvfp4"): _STATIC_SCALES,
    ("trtllm", "moe", "fp8_block"): _FAST_EXPERTS,
    ("trtllm", "moe", "nvfp4"): _FAST_EXPERTS,
    ("trtllm", "moe", "mxfp4"): _StandIn("vllm", "Priced as vLLM's, whose table has more layouts."),
}


class Launches:
    """One piece of a step, such as a layer. `kernels` has its calls in launch order."""

    def __init__(self, deployment: Deployment, batch: Batch, weights: LayerWeights = ()) -> None:
        self.kernels: list[Kernel] = []
        self.overlapped: list[Kernel] = []  # those of them that an engine hides
        self.weight_bytes = 0.0
        self.cache_bytes = 0.0
        self.deployment = deployment
        self.model, self.style = deployment.model, deployment.model.style
        self.layout, self.precision = deployment.layout, deployment.precision
        self.all_tokens = batch.tokens  # over the data-parallel groups together
        self.batch = batch.share(self.layout.dp)  # the busiest group's, which the others wait for
        self.tokens = self.batch.tokens
        self.numel = self.tokens * self.model.hidden
        self._weights: dict[Part | None, Weights] = dict(weights)
        self._unquantised = plain(self.precision.activations)

    def launch(
        self,
        name: str,
        op: str,
        *,
        dtype: str = "",
        stands_for: str = "",
        remark: str = "",
        **shape: ShapeValue,
    ) -> None:
        """One call, in the activations' dtype unless `dtype` is given."""
        dtype, like = dtype or self.precision.activations, ""
        if stand_in := _TIMED_OTHERWISE.get((self.deployment.backend, op, dtype)):
            like, remark = stand_in.like, f"{remark} {stand_in.remark}".lstrip()
        self.kernels.append(as_op(name, op, dtype, shape, stands_for, remark=remark, like=like))

    def multiply(
        self, name: str, op: str, weights: Weights, remark: str = "", **shape: ShapeValue
    ) -> None:
        """One call of a kernel that reads `weights`."""
        self.launch(name, op, dtype=weights.dtype, stands_for="", remark=remark, **shape)
        if weights.widened:
            self.kernels[-1] = self.kernels[-1]._replace(widened=True)

    def hide_since(self, first: int) -> None:
        """In a small batch, the calls from that position on run beside others, or inside them."""
        if self.tokens <= _MOST_OVERLAPPED_TOKENS:
            self.overlapped += self.kernels[first:]

    def weights_of(self, part: Part | None) -> Weights:
        return self._weights.get(part, self._unquantised)

    def hold(self, elements: float, part: Part | None = None) -> None:
        self.weight_bytes += elements * self.weights_of(part).element_bytes

    def cache(self, elements: float, dtype: str) -> None:
        self.cache_bytes += elements * DTYPES[dtype].element_bytes

    def copy(self, name: str, numel: int, stands_for: str) -> None:
        """Like relu, these kernels read each element once and write it once."""
        self.launch(name, "relu", stands_for=stands_for, numel=numel)

    def linear(self, name: str, part: Part | None, *, n: int, k: int, bias: bool = False) -> None:
        """A GEMM on every token, and its weights. With no `part` it is never quantised."""
        self.multiply(name, "gemm", self.weights_of(part), M=self.tokens, N=n, K=k, bias=bias)
        self.hold(n * k, part)
        if bias:
            self.hold(n)

    def norm(self, name: str, *, residual: bool = False, width: int = 0, heads: int = 1) -> None:
        rows, width = self.tokens * heads, width or self.model.hidden
        if self.style.norm == "rms_norm":
            self.launch(name, "rms_norm", rows=rows, hidden=width, residual=residual)
            self.hold(width)
            return
        if residual:
            self.launch("residual_add", "add", numel=self.numel)
        self.launch(name, "layer_norm", rows=rows, hidden=width)
        self.hold(2 * width)

    def collective(self, name: str, op: str, *, numel: int, gpus: int) -> None:
        if gpus > 1:
            self.launch(name, op, numel=numel, gpus=gpus, link_gbs=self.deployment.link_gbs)

    def all_reduce(self, name: str = "all_reduce", numel: int = 0) -> None:
        """A sum over the GPUs that share this rank's sequences."""
        gpus = self.layout.attention_tp
        self.collective(name, "all_reduce", numel=numel or self.numel, gpus=gpus)

    def split(self, width: int, ranks: int, what: str) -> int:
        if width % ranks:
            raise QueryError(f"tp={self.layout.tp} does not divide the model's {what}, {width}.")
        return width // ranks
