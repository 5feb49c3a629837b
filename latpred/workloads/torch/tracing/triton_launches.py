"""Launches of Triton kernels, which are recorded and neither compiled nor run."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from latpred.errors import QueryError
from latpred.workloads.torch.graph import Invocation
from latpred.workloads.torch.lowering import estimate
from latpred.workloads.torch.tracing.custom_ops import CustomOps, custom_call
from latpred.workloads.torch.tracing.live_calls import describe
from latpred.workloads.torch.tracing.patches import in_this_thread

_CONFIGS = "latpred_configs"  # a keyword that passes through any heuristics to the launch
_NO_TENSORS = (
    "{} is given no tensors, so only its launch is priced, and the interval does not hold its work."
)


@contextlib.contextmanager
def triton_launches(custom: CustomOps) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("triton"):
            runtime = importlib.import_module("triton.runtime")
            stack.enter_context(
                in_this_thread(runtime.JITFunction, "run", functools.partial(_launch, custom))
            )
            stack.enter_context(in_this_thread(runtime.Autotuner, "run", _untuned))
        # So that wrap_triton hands back the kernel itself.
        if switch := getattr(torch._library.triton, "set_wrap_triton_enabled", None):
            stack.enter_context(switch(False))
        yield


def _untuned(_: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Tuning needs the GPU, so it launches the first configuration, and names the others."""
    configs = [config.all_kwargs() for config in tuner.configs]
    return tuner.fn.run(*args, **kwargs, **configs[0], **{_CONFIGS: configs})


def _launch(
    custom: CustomOps,
    _: Any,
    kernel: Any,
    /,
    *args: Any,
    grid: Any,
    warmup: bool = False,
    **kwargs: Any,
) -> None:
    name, signature = kernel.fn.__name__, inspect.signature(kernel.fn)
    if custom.muted is not None:
        custom.muted.append(name)
    if warmup or custom.muted is not None:
        return
    own = {key: value for key, value in kwargs.items() if key in signature.parameters}
    bound = signature.bind(*args, **own)
    bound.apply_defaults()
    if 0 in (grid(bound.arguments) if callable(grid) else grid):
        return
    tensors = {key: found for key, value in bound.arguments.items() if (found := _tensors(value))}
    stored = _stored_arguments(kernel.fn) & tensors.keys() or tensors.keys()
    writes = [x for key, found in tensors.items() if key in stored for x in found]
    reads = [x for key, found in tensors.items() if key not in stored for x in found]
    with torch.utils._python_dispatch._disable_current_modes():
        configs = kwargs.pop(_CONFIGS, ())
        call = custom_call(name, args, bound.arguments | kwargs)
        kernels = custom.kernels(call._replace(configs=configs))
        flops = _flops(kernel, args, own) if kernels is None else 0.0
    if kernels is None:
        label = f"{name} in {custom.within}" if custom.within else name
        if not tensors and not flops:
            custom.recorder.note(_NO_TENSORS.format(label))
        inputs, outputs = (tuple(map(describe, each)) for each in (reads, writes))
        kernels = (estimate(Invocation(label, inputs, outputs, flops))._replace(op=label),)
    if kernels:
        custom.recorder.record_launch(name, reads, writes, kernels)


def _tensors(argument: Any) -> list[torch.Tensor]:
    if isinstance(argument, tuple):
        return [tensor for item in argument for tensor in _tensors(item)]
    base = getattr(argument, "base", argument)  # of a descriptor for Hopper's bulk copies
    return [base] if isinstance(base, torch.Tensor) else []


def _flops(kernel: Any, args: Any, kwargs: dict[str, Any]) -> float:
    formula = flop_registry.get(kernel)
    try:
        return float(formula(*args, **kwargs, out_val=None)) if formula else 0.0
    except Exception as error:  # the user's formula may raise anything
        name = kernel.fn.__name__
        raise QueryError(f"the FLOP formula of {name} raised {error!r}") from error


@functools.cache
def _stored_arguments(function: Callable[..., Any]) -> set[str]:
    """The names that the addresses of a kernel's stores and atomics are computed from."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    found: set[str] = set()
    for call in nodes:
        if isinstance(call, ast.Call) and _method(call).startswith(("store", "atomic_")):
            found |= _names(call.func) | (_names(call.args[0]) if call.args else set())
    assignments = [(x.targets, x.value) for x in nodes if isinstance(x, ast.Assign)]
    count = 0
    while count < (count := len(found)):
        for targets, value in assignments:
            if any(found & _names(target) for target in targets):
                found |= _names(value)
    return found


def _method(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _names(node: ast.AST) -> set[str]:
    """Those in an expression, but for what it only loads from."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Call) and _method(node) == "load":
        return set()
    return set().union(*map(_names, ast.iter_child_nodes(node)))
