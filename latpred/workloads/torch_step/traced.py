"""`trace_step` and `predict_step`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops.query import check_dtype
from latpred.workloads.breakdown import op_notes, total
from latpred.workloads.graph import Graph, TraceSettings
from latpred.workloads.lowering import bytes_of
from latpred.workloads.priced_ops import PredictorLike, as_predictor
from latpred.workloads.torch_step.advice import advise
from latpred.workloads.torch_step.launches import HostCall
from latpred.workloads.torch_step.optimizers import check_optimizer
from latpred.workloads.torch_step.passes import Passes
from latpred.workloads.torch_step.prediction import StepPrediction
from latpred.workloads.torch_step.pricing import Choices, Pricer
from latpred.workloads.torch_step.timeline import LAUNCH_US
from latpred.workloads.tracing import trace

MAX_MICRO_BATCHES = 256
_AUTOCAST_DTYPES = ("bf16", "fp16")
_CONTEXT_GB = 0.6  # that CUDA and its libraries take outside torch's allocator; a rule of thumb
_TIGHT_SHARE = 0.9  # of the memory, above which the allocator's fragments may decide


class TracedStep:
    """A step's calls, which can be priced on any number of GPUs. `trace_step` makes one."""

    def __init__(self, graph: Graph, *, train: bool, autocast: str | None, micro_batches: int):
        self._passes, self._train, self._autocast = Passes(graph, micro_batches), train, autocast

    def predict(
        self,
        gpu: str | GpuSpec,
        *,
        tf32: bool = False,
        optimizer: str | None = "adamw_fused",
        compiled: bool = False,
        cuda_graphs: bool = False,
        launch_us: float = LAUNCH_US,
        predictor: PredictorLike = None,
    ) -> StepPrediction:
        """The step on one GPU. The arguments are those of `predict_step`."""
        spec, graph = resolve_gpu(gpu), self._passes.graph
        choices = _checked(Choices(tf32, optimizer, compiled, cuda_graphs, launch_us))
        choices = choices._replace(optimizer=optimizer if self._train else None)
        if self._autocast:
            check_dtype(spec, self._autocast)
        pricer = Pricer(self._passes, spec, as_predictor(predictor))
        calls = pricer.calls(choices)
        ops, timeline = pricer.ops(calls), pricer.timeline(calls, choices)
        summed = total(
            ops,
            spec,
            tokens=graph.tokens and graph.tokens * self._passes.micro_batches,
            weight_bytes=sum(map(bytes_of, graph.weights.values())),
            kv_bytes=0.0,
            notes=[],
            model=graph.name,
            dtype=graph.dtype,
        )
        peak_gb = pricer.peak_bytes(choices) / 1e9
        fits, memory_notes = _fit(peak_gb, summed.gpu_memory_gb, spec)
        notes = [*graph.notes, *self._notes(choices, calls, spec), *memory_notes, *op_notes(ops)]
        return StepPrediction(
            **{**vars(summed), "fits": fits, "notes": notes},
            **timeline._asdict(),
            peak_memory_gb=peak_gb,
            optimizer_gb=pricer.state_bytes(choices) / 1e9,
            advice=advise(pricer, choices, calls),
            train=self._train,
            autocast=self._autocast,
            optimizer=choices.optimizer,
            compiled=choices.compiled,
        )

    def _notes(self, choices: Choices, calls: list[HostCall], gpu: GpuSpec) -> list[str]:
        notes = []
        if not choices.cuda_graphs:
            notes.append(
                f"Wall time assumes {choices.launch_us:g} us of host time for an eager operator."
            )
        elif waiting := next((call for call in calls if call.waits), None):
            notes.append(
                f"{waiting.place} reads a value back from the GPU, which a CUDA graph cannot hold. "
                "The wall time is as if it could."
            )
        if choices.tf32 and not gpu.supports("tf32"):
            notes.append(f"{gpu.id} has no TF32, so fp32 runs as fp32.")
        if choices.compiled:
            notes.append(
                "The fusions follow TorchInductor's rules on one whole graph, without its graph "
                "breaks or autotuning. The interval does not cover a different choice of fusions."
            )
        if self._train and self._autocast == "fp16":
            notes.append("GradScaler's pass over the gradients is not counted.")
        return notes


def _checked(choices: Choices) -> Choices:
    _check_flags(tf32=choices.tf32, compiled=choices.compiled, cuda_graphs=choices.cuda_graphs)
    check_optimizer(choices.optimizer)
    launch_us = choices.launch_us
    is_number = isinstance(launch_us, numbers.Real) and not isinstance(launch_us, bool)
    if not is_number or not 0 <= launch_us < math.inf:
        raise QueryError(
            f"launch_us must be a number of microseconds, 0 or more, not {launch_us!r}."
        )
    return choices


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if value not in (True, False):
            raise QueryError(f"{name} must be True or False, not {value!r}.")


def _fit(peak_gb: float, capacity_gb: float | None, gpu: GpuSpec) -> tuple[bool | None, list[str]]:
    if capacity_gb is None:
        return None, [f"The spec of {gpu.id} has no mem_gb, so whether the step fits is unknown."]
    needed_gb = peak_gb + _CONTEXT_GB
    used = f"it needs {needed_gb:,.1f} GB, with CUDA's own, of the {capacity_gb:g} GB of {gpu.id}"
    if needed_gb > capacity_gb:
        return False, [f"The step does not fit: {used}. The time is as if it did."]
    if needed_gb > _TIGHT_SHARE * capacity_gb:
        return True, [f"The step is a tight fit: {used}, and the allocator wastes some."]
    return True, []


def trace_step(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = False,
    autocast: object = None,
    loss: Callable[[Any], Any] | None = None,
    micro_batches: int = 1,
) -> TracedStep:
    """Trace a step once, to price it on many GPUs. The arguments are those of `predict_step`."""
    _check_flags(train=train)
    dtype = None if autocast is None else resolve_dtype(autocast)
    if dtype is not None and dtype not in _AUTOCAST_DTYPES:
        raise QueryError(f"autocast must be bf16, fp16 or None, not {autocast!r}.")
    if loss is not None and not callable(loss):
        raise QueryError(f"loss must be a function of the module's output, not {loss!r}.")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise QueryError(f"kwargs must be a dict of keyword inputs, not {type(kwargs).__name__}.")
    if isinstance(args, Mapping):
        raise QueryError("args must be a tuple of positional inputs. Give a dict as kwargs.")
    is_count = isinstance(micro_batches, numbers.Integral) and not isinstance(micro_batches, bool)
    if not is_count or not 1 <= micro_batches <= MAX_MICRO_BATCHES:
        raise QueryError(
            f"micro_batches must be from 1 to {MAX_MICRO_BATCHES}, not {micro_batches!r}."
        )
    if micro_batches > 1 and not train:
        raise QueryError("micro_batches accumulates gradients, so it needs train=True.")
    inputs = tuple(args) if isinstance(args, list | tuple) else (args,)
    settings = TraceSettings(
        train=bool(train), autocast=dtype, loss=loss, accumulates=micro_batches > 1
    )
    graph = trace(module, inputs, kwargs or {}, settings)
    return TracedStep(graph, train=bool(train), autocast=dtype, micro_batches=micro_batches)


def predict_step(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    gpu: str | GpuSpec,
    train: bool = False,
    autocast: object = None,
    tf32: bool = False,
    optimizer: str | None = "adamw_fused",
    loss: Callable[[Any], Any] | None = None,
    compiled: bool = False,
    predictor: PredictorLike = None,
    micro_batches: int = 1,
    cuda_graphs: bool = False,
    launch_us: float = LAUNCH_US,
) -> StepPrediction:
    """The kernel time, wall time and peak memory of one step of `module(*args, **kwargs)`.

    The step is traced on meta tensors, so it needs no GPU and no weights.

    Args:
        module: An eager `torch.nn.Module`, real, meta or fake. It is left as it was.
        args: Its positional inputs: a tuple, or a single one.
        kwargs: Its keyword inputs.
        gpu: A name, a spec file or a `GpuSpec`.
        train: True is the forward pass in training mode, the loss, the backward pass and the
            optimizer. False is the forward pass in eval mode, without gradients.
        autocast: "bf16", "fp16" or torch's dtype, to run under `torch.autocast`.
        tf32: Lets fp32 matmuls use TF32. Convolutions do so anyway, as in torch.
        optimizer: "adamw_fused", "adamw" (foreach, torch's default), "adamw_loop" (one tensor at
            a time, which `fused=False` selects), "sgd" (with momentum), "sgd_fused" or None. It
            counts only with `train`.
        loss: Maps the output to a scalar. By default it is the output's `.loss`, or else its sum.
        compiled: Prices the step as `torch.compile` would fuse it.
        predictor: A trained folder or the result of `load`, in place of the default model.
        micro_batches: Passes over such inputs whose gradients add up before the optimizer runs.
        cuda_graphs: Replays the whole step as one CUDA graph, which changes only the wall time.
        launch_us: The host's time for one eager operator, with the Python around it.
    """
    spec = resolve_gpu(gpu)  # a mistake should not wait for the trace
    choices = _checked(Choices(tf32, optimizer, compiled, cuda_graphs, launch_us))
    traced = trace_step(
        module, args, kwargs, train=train, autocast=autocast, loss=loss, micro_batches=micro_batches
    )
    return traced.predict(spec, **choices._asdict(), predictor=predictor)
