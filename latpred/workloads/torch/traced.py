"""`trace_step` and `predict_step`."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.core.memory import Fit, torch_fit
from latpred.errors import QueryError
from latpred.ops.query import check_dtype
from latpred.schedule.own_data import OwnShares
from latpred.schedule.priced_ops import PredictorLike, as_predictor
from latpred.workloads.breakdown import total
from latpred.workloads.torch.advice import advise
from latpred.workloads.torch.doubts import doubts
from latpred.workloads.torch.graph import Graph, TraceSettings
from latpred.workloads.torch.launches import HostCall
from latpred.workloads.torch.lowering import bytes_of
from latpred.workloads.torch.optimizers import check_optimizer
from latpred.workloads.torch.passes import Passes
from latpred.workloads.torch.prediction import StepPrediction
from latpred.workloads.torch.pricing import Choices, Pricer
from latpred.workloads.torch.timeline import LAUNCH_US, Timeline
from latpred.workloads.torch.tracing import trace

MAX_MICRO_BATCHES = 256
_AUTOCAST_DTYPES = ("bf16", "fp16")
_TIGHT_SHARE = 0.95  # of the usable memory, above which the peak's own error may decide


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
        fit = torch_fit(spec, pricer.peak_bytes(choices))
        notes = [
            *_memory_notes(fit),
            *OwnShares(summed.measured_share, summed.calibrated_share).notes(),
            *doubts(ops, spec.id),
            *graph.notes,
            *_choice_notes(choices, calls, timeline, spec),
        ]
        return StepPrediction(
            **{**vars(summed), "fits": fit.fits, "notes": notes},
            **timeline._asdict(),
            peak_memory_gb=fit.needed_bytes / 1e9,
            optimizer_gb=pricer.state_bytes(choices) / 1e9,
            advice=advise(pricer, choices, calls),
            train=self._train,
            autocast=self._autocast,
            optimizer=choices.optimizer,
            compiled=choices.compiled,
        )


def _choice_notes(
    choices: Choices, calls: list[HostCall], timeline: Timeline, gpu: GpuSpec
) -> Iterator[str]:
    waiting = next((call for call in calls if call.waits), None)
    if choices.cuda_graphs and waiting:
        yield (
            f"{waiting.place} reads a value back from the GPU, which a CUDA graph cannot hold. "
            "The wall time is as if it could."
        )
    if timeline.host_bound and not choices.cuda_graphs and choices.launch_us == LAUNCH_US:
        yield (
            f"The host sets the wall time, at an assumed {LAUNCH_US:g} us for each operator. Give "
            "your own host's as launch_us."
        )
    if choices.tf32 and not gpu.supports("tf32"):
        yield f"{gpu.id} has no TF32, so fp32 runs as fp32."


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


def _memory_notes(fit: Fit) -> list[str]:
    if fit.fits and fit.usable_bytes and fit.needed_bytes > _TIGHT_SHARE * fit.usable_bytes:
        return [
            f"It is a tight fit: the step's tensors take {fit.needed_bytes / 1e9:,.1f} of the "
            f"{fit.usable_bytes / 1e9:,.1f} GB that {fit.gpu.id} has for them."
        ]
    return fit.notes("the step's tensors")


def with_stored_weights(step: StepPrediction, gpu: GpuSpec, stored_bytes: float) -> StepPrediction:
    """The step's memory and verdict, where its weights are kept in a format that was not traced."""
    traced = torch_fit(gpu, step.peak_memory_gb * 1e9)
    fit = torch_fit(gpu, traced.needed_bytes - step.weights_gb * 1e9 + stored_bytes)
    return dataclasses.replace(
        step,
        weights_gb=stored_bytes / 1e9,
        peak_memory_gb=fit.needed_bytes / 1e9,
        fits=fit.fits,
        notes=[*_memory_notes(fit), *step.notes[len(_memory_notes(traced)) :]],
    )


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
