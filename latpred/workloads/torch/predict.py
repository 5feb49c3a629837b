"""`predict_step`, `trace_step` and `predict_module`: checking their arguments, and tracing."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from latpred.core.backends import backend_name
from latpred.core.catalog import resolve_gpu
from latpred.core.dtypes import DTYPES, resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError
from latpred.ops.query import check_dtype
from latpred.schedule.pricing import PredictorLike, Pricer
from latpred.workloads.torch.graph import Graph
from latpred.workloads.torch.launches import LAUNCH_US
from latpred.workloads.torch.lowering import with_quantised_linears
from latpred.workloads.torch.optimizers import check_optimizer
from latpred.workloads.torch.prediction import StepPrediction
from latpred.workloads.torch.settings import TraceSettings
from latpred.workloads.torch.stand_ins import check_stand_ins
from latpred.workloads.torch.step import Choices, TorchStep
from latpred.workloads.torch.summary import summarise
from latpred.workloads.torch.traces import Program, Traces
from latpred.workloads.torch.variants import MAX_MICRO_BATCHES, Variants

_AUTOCAST_DTYPES = ("bf16", "fp16")
_IN_FP32 = (
    "The module is in fp32, which by default uses TF32 only for convolutions; dtype='bf16' prices "
    "it as cast."
)


class TracedStep:
    """A step's calls, which can be priced on any number of GPUs. `trace_step` makes one."""

    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._is_compiled = bool(traces.program and _is_compiled(traces.program.module))
        self._variants = traces.program and Variants(traces.program, traces.stored_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_variants": None}  # they hold the program, and few programs pickle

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
        spec = resolve_gpu(gpu)
        choices = _checked(Choices(tf32, optimizer, compiled, cuda_graphs, launch_us))
        choices = choices._replace(compiled=bool(compiled) or self._is_compiled)
        step = self._traces.on(spec, compiled=choices.compiled)
        graph = step.graph
        if not graph.adds_optimizer:
            choices = choices._replace(optimizer=None)
        if graph.autocast:
            check_dtype(spec, graph.autocast)
        result = summarise(step, choices, Pricer(spec, "torch", predictor), self._variants)
        result.notes.extend(_choice_notes(graph, choices, spec, result.host_bound))
        return result


def _is_compiled(program: Any) -> bool:
    """Whether it is what torch.compile returned, or a module after its own `compile()`."""
    marks = getattr(program, "__dict__", {})
    wrapped = hasattr(program, "_orig_mod") or "_torchdynamo_orig_callable" in marks
    disabled = marks.get("_torchdynamo_disable")
    return (wrapped and not disabled) or marks.get("_compiled_call_impl") is not None


def _choice_notes(graph: Graph, choices: Choices, gpu: GpuSpec, host_bound: bool) -> Iterator[str]:
    waiting = next((node for node in graph.nodes if node.waits), None)
    if choices.cuda_graphs and waiting:
        yield (
            f"{waiting.place} reads a value back from the GPU, or waits for a copy from the host, "
            "which a CUDA graph cannot hold. The wall time is as if it could."
        )
    if host_bound and not choices.cuda_graphs and choices.launch_us == LAUNCH_US:
        yield (
            f"The host sets the wall time, at an assumed {LAUNCH_US:g} us for each operator. Give "
            "your own host's as launch_us."
        )
    if choices.tf32 and not gpu.supports("tf32"):
        yield f"{gpu.id} has no TF32, so fp32 runs as fp32."


def with_stored_weights(traced: TracedStep, stored_bytes: float) -> TracedStep:
    """The same step, with its weights kept in a format that was not traced."""
    return TracedStep(traced._traces.with_stored_bytes(stored_bytes))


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


def trace_step(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = False,
    autocast: object = None,
    loss: Callable[[Any], Any] | None = None,
    micro_batches: int = 1,
    stand_ins: Mapping[Any, Callable[..., Any]] | None = None,
    installed_kernels: bool = True,
    gpus: Sequence[str | GpuSpec] | None = None,
) -> TracedStep:
    """Trace a step, to price it on many GPUs. The arguments are those of `predict_step`.

    It runs once, and again for each class of card on which its attention takes another path.
    `gpus` limits that to these cards. Any other is then traced, at need, when it is asked for.
    """
    if gpus is not None and not (isinstance(gpus, list | tuple) and gpus):
        raise QueryError(f"gpus must be a list of one or more cards, not {gpus!r}.")
    specs = list(map(resolve_gpu, gpus or ()))
    _check_flags(train=train, installed_kernels=installed_kernels)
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
        train=bool(train),
        autocast=dtype,
        loss=loss,
        accumulates=micro_batches > 1,
        installed_kernels=bool(installed_kernels),
        stand_ins=check_stand_ins(stand_ins),
    )
    program = Program(module, inputs, dict(kwargs or {}), settings, micro_batches)
    return TracedStep(Traces(program, specs))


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
    stand_ins: Mapping[Any, Callable[..., Any]] | None = None,
    installed_kernels: bool = True,
) -> StepPrediction:
    """The kernel time, wall time and peak memory of one step of `module(*args, **kwargs)`.

    The step is traced on meta tensors, so it needs no GPU and no weights.

    Args:
        module: An eager `torch.nn.Module`, real, meta or fake, which is left as it was. Or any
            function, which is traced with whatever it does: backward, clipping and optimizers.
        args: Its positional inputs: a tuple, or a single one.
        kwargs: Its keyword inputs.
        gpu: A name, a spec file or a `GpuSpec`.
        train: True is the forward pass in training mode, the loss, the backward pass and the
            optimizer. False is the forward pass in eval mode, without gradients.
        autocast: "bf16", "fp16" or torch's dtype, to run under `torch.autocast`.
        tf32: Lets all fp32 matmuls use TF32. Otherwise each call follows torch's own switches.
        optimizer: "adamw_fused", "adamw" (foreach, torch's default), "adamw_loop" (one tensor at
            a time, which `fused=False` selects), "sgd" (with momentum), "sgd_fused", "adamw_8bit"
            (bitsandbytes'), "adafactor", "muon" (with AdamW for embeddings, the head and vectors)
            or None. It counts only with `train`.
        loss: Maps the output to a scalar. By default it is the output's `.loss`, or else its sum.
        compiled: Prices the step as `torch.compile` would fuse it, as it is anyway if `module`
            is a compiled one.
        predictor: A trained folder or the result of `load`, in place of the default model.
        micro_batches: Passes over such inputs whose gradients add up before the optimizer runs.
        cuda_graphs: Replays the whole step as one CUDA graph, which changes only the wall time.
        launch_us: The host's time for one eager operator, with the Python around it.
        stand_ins: For a custom operator such as "my::op", or a Triton kernel's name: a function
            that takes its arguments, and returns a dict of `predict`'s or a list of such dicts.
        installed_kernels: Prices a `transformers` model with the kernels that its users install,
            such as FlashAttention and mamba_ssm. False prices its slow fallbacks.
    """
    spec = resolve_gpu(gpu)  # a mistake should not wait for the trace
    choices = _checked(Choices(tf32, optimizer, compiled, cuda_graphs, launch_us))
    traced = trace_step(
        module,
        args,
        kwargs,
        train=train,
        autocast=autocast,
        loss=loss,
        micro_batches=micro_batches,
        stand_ins=stand_ins,
        installed_kernels=installed_kernels,
        gpus=[spec],
    )
    return traced.predict(spec, **choices._asdict(), predictor=predictor)


def predict_module(
    module: Any,
    /,
    *inputs: Any,
    gpu: str | GpuSpec,
    dtype: object = None,
    backend: str | None = None,
    predictor: PredictorLike = None,
    stand_ins: Mapping[Any, Callable[..., Any]] | None = None,
    **keyword_inputs: Any,
) -> StepPrediction:
    """The kernel time of `module(*inputs, **keyword_inputs)` in eager inference.

    The pass is traced on meta tensors, so it needs no GPU and no weights.

    Args:
        module: An eager `torch.nn.Module`, real, meta or fake. It is left as it was.
        *inputs: Its positional inputs.
        gpu: A name, a spec file or a `GpuSpec`.
        dtype: Prices the module as if cast to this. A quantised dtype applies to the linears but
            for `lm_head`. By default each op keeps the dtype that it has in the module.
        backend: Whose kernels to price, such as "torch". None is a typical tuned kernel.
        predictor: A trained folder or the result of `load`, in place of the default model.
        stand_ins: As in `predict_step`.
        **keyword_inputs: The module's keyword inputs.
    """
    spec = resolve_gpu(gpu)
    asked = None if dtype is None else check_dtype(spec, dtype)
    quantised = asked if asked and DTYPES[asked].quantised else None
    backend = None if backend is None else backend_name(backend)
    cast = spec.default_dtype if quantised else asked
    settings = TraceSettings(cast=cast, tuned_attention=backend != "torch", assumes_scalars=False)
    settings = settings._replace(stand_ins=check_stand_ins(stand_ins))
    graph = Traces(Program(module, inputs, keyword_inputs, settings, 1), [spec]).on(spec).graph
    if quantised:
        graph = with_quantised_linears(graph, quantised)
    choices = Choices(tf32=asked == "tf32")
    result = summarise(TorchStep(graph), choices, Pricer(spec, backend, predictor))
    if not asked and graph.dtype == "fp32":
        result.notes.append(_IN_FP32)
    return dataclasses.replace(result, dtype=asked or graph.dtype)
