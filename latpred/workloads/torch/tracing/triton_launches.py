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
    # A descriptor for Hopper's bulk copies stands for its tensor.
    bases = {key: getattr(value, "base", value) for key, value in bound.arguments.items()}
    tensors = {key: x for key, x in bases.items() if isinstance(x, torch.Tensor)}
    stored = _stored_arguments(kernel.fn) & tensors.keys() or tensors.keys()
    writes = [x for key, x in tensors.items() if key in stored]
    reads = [x for key, x in tensors.items() if key not in stored]
    with torch.utils._python_dispatch._disable_current_modes():
        configs = kwargs.pop(_CONFIGS, ())
        call = custom_call(name, args, bound.arguments | kwargs)
        kernels = custom.kernels(call._replace(configs=configs))
        flops = _flops(kernel, args, own) if kernels is None else 0.0
    if kernels is None and tensors:
        label = f"{name} in {custom.within}" if custom.within else name
        inputs, outputs = (tuple(map(describe, each)) for each in (reads, writes))
        kernels = (estimate(Invocation(label, inputs, outputs, flops))._replace(op=label),)
    if kernels:
        custom.recorder.record_launch(name, reads, writes, kernels)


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
