"""Operators from outside torch: what they return, and what says how long they take."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from latpred.errors import QueryError, suggest
from latpred.ops.aten.registry import find_rule
from latpred.predicting.learned.own_op import OwnOp
from latpred.schedule.kernel import Kernel
from latpred.workloads.torch import stand_ins
from latpred.workloads.torch.stand_ins import CustomCall, StandIns
from latpred.workloads.torch.tracing.live_calls import by_name, describe, plain
from latpred.workloads.torch.tracing.patches import in_this_thread
from latpred.workloads.torch.tracing.shadows import CPU, META, tensors_in

if TYPE_CHECKING:
    from latpred.workloads.torch.tracing.recorder import Recorder

_MOST_CPU_BYTES = 1 << 30  # of the inputs of an operator that is run to see its results
_NO_FAKE = re.compile(r"no fake impl|data-dependent shape|from the 'Meta' backend")
_ON_ZEROS = (
    "{} has no fake implementation that gives its shapes, so it ran on the CPU, with zeros for "
    "unknown data."
)
_UNUSED_ATEN = (
    "stand_ins has {}, which is unused. Either the program does not call it, or torch runs it as "
    "other operators, as it does aten::linear, aten::matmul and attention."
)

_function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
_current: ContextVar[CustomOps | None] = ContextVar("custom_ops", default=None)


class CustomOps:
    """One trace's."""

    def __init__(self, functions: StandIns, recorder: Recorder) -> None:
        self.recorder, self._functions = recorder, functions
        self._called: dict[str, None] = {}
        self._learned: dict[str, OwnOp | None] = {}
        self._cpu_results: dict[object, Any] = {}
        self._modes: list[Any] = []
        self._bodies: dict[Any, Callable[..., Any] | None] = {}
        # Within an operator that is priced as a whole: the Triton kernels that it has launched.
        self.muted: list[str] | None = None
        self.within = ""  # the operator whose launches are being recorded

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.recorder.stand_in = self._stand_in
        self._modes = _function_modes()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        custom = [name for name in self._called if not name.startswith("aten::")]
        for name in self._functions:
            if name in self._called:
                continue
            if name.startswith("aten::"):
                self.recorder.note(_UNUSED_ATEN.format(name))
            else:
                hint = f" {suggest(name, custom)}" if custom else ""
                self.recorder.note(f"stand_ins has {name}, which the program never called.{hint}")

    def kernels(self, call: CustomCall) -> tuple[Kernel, ...] | None:
        """From a stand-in, or else a learned op."""
        self._called[call.name] = None
        if call.name in self._functions:
            return stand_ins.from_function(self._functions[call.name], call)
        if learned := self.learned(call.name):
            try:
                return (stand_ins.from_learned(learned, call),)
            except QueryError as error:
                self.recorder.note(
                    f"The arguments of {call.name} do not tell the fields of the learned op "
                    f"{learned.name}, so give a stand-in that returns them. {error}"
                )
        return None

    def learned(self, name: str) -> OwnOp | None:
        if name not in self._learned:
            self._learned[name] = None if find_rule(name) else stand_ins.find_learned(name)
        return self._learned[name]

    def _is_named(self, func: Any) -> bool:
        return func._schema.name in self._functions or bool(self.learned(func._schema.name))

    def _stand_in(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Kernel, ...] | None:
        if func.namespace == "aten" and not self._is_named(func):
            return None
        if self._bodies.get(func):
            self._called[func._schema.name] = None
            return ()
        named = by_name(func, args, kwargs)
        return self.kernels(custom_call(func._schema.name, args, named))

    def _opened(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        """The body of an operator that counts as what it launches, as nothing prices it whole.

        That is a triton_op, or one that launches a Triton kernel which has a stand-in.
        """
        if func not in self._bodies:
            whole = self._is_named(func) or func.overloadpacket in flop_registry
            body = None if whole else _triton_op_body(func) or self._launcher(func, args, kwargs)
            self._bodies[func] = body
        return self._bodies[func]

    def _launcher(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        kernels = {name for name in self._functions if "::" not in name}
        for body in _python_bodies(func)[:1] if kernels else ():
            self.muted = []
            with contextlib.suppress(Exception), self._rehearsing():
                body(*args, **kwargs)
                return body if kernels.intersection(self.muted) else None
        return None

    def result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = self.muted, self.within
        try:
            if self.muted is None and (body := self._opened(func, args, kwargs)):
                self.muted, self.within = None, func._schema.name
                with self._as_in_the_program(), self.recorder:
                    return body(*args, **kwargs)
            self.muted = []
            return self._opaque_result(func, args, kwargs)
        finally:
            self.muted, self.within = before

    @contextlib.contextmanager
    def _as_in_the_program(self) -> Iterator[None]:
        """The modes that make a meta tensor pass for CUDA's are off while a call is recorded."""
        active = _function_modes()
        with contextlib.ExitStack() as stack:
            for mode in self._modes:
                if mode not in active:
                    stack.enter_context(mode)
            yield

    @contextlib.contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """For running a body on meta tensors, unrecorded."""
        with self._as_in_the_program(), in_this_thread(torch.Tensor, "data_ptr", _no_address):
            yield

    def _opaque_result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not _NO_FAKE.search(str(error)):
                raise
        name, kernels = func._schema.name, _registered_kernels(func)
        if not func._schema.returns:
            return None
        for body in _python_bodies(func):
            # Whatever a body cannot do without data or a GPU, the next way may.
            with contextlib.suppress(Exception), self._rehearsing():
                return tree_map_only(torch.Tensor, _on_meta, body(*args, **kwargs))
        input_bytes = sum(x.numel() * x.element_size() for x in tensors_in((args, kwargs)))
        if kernels.keys() - {"CUDA"} and input_bytes <= _MOST_CPU_BYTES:
            with contextlib.suppress(Exception):
                return self._result_on_cpu(func, args, kwargs)
        raise QueryError(
            f"the shapes that {name} returns are unknown. It has no fake implementation that "
            "gives them, and does not run here. Add one with torch.library.register_fake"
        )

    def _result_on_cpu(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def value(meta: torch.Tensor) -> torch.Tensor:
            known = self.recorder.shadows.get(meta)
            return torch.zeros_like(meta, device=CPU) if known is None else known.clone()

        key = func, plain((args, list(kwargs.items())), describe)
        if key not in self._cpu_results:
            args, kwargs = tree_map_only(torch.Tensor, value, (args, kwargs))
            self._cpu_results[key] = tree_map_only(torch.Tensor, _on_meta, func(*args, **kwargs))
        self.recorder.note(_ON_ZEROS.format(func._schema.name))
        return tree_map_only(torch.Tensor, _on_meta, self._cpu_results[key])


def _python_bodies(func: Any) -> list[Callable[..., Any]]:
    """Its implementations in Python, CUDA's first."""
    if definition := torch._library.custom_ops._maybe_get_opdef(func):
        by_device = definition._backend_fns
        return [by_device[device] for device in ("cuda", None, "cpu") if device in by_device]

    def registered(key: str, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # a mode would call the operator afresh
            return func._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)

    kernels = _registered_kernels(func)
    return [functools.partial(registered, key) for key, in_python in kernels.items() if in_python]


def _no_address(*_: Any) -> int:
    raise RuntimeError("a meta tensor's address is 0, which native code would follow")


def _triton_op_body(func: Any) -> Callable[..., Any] | None:
    definition = torch._library.custom_ops._maybe_get_opdef(func)
    is_triton_op = definition and definition._init_fn.__module__ == "torch._library.triton"
    return definition._abstract_fn if definition and is_triton_op else None


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _registered_kernels(func: Any) -> dict[str, bool]:
    """Its implementations by dispatch key, with whether each is in Python."""
    table = torch._C._dispatch_dump(func.name())
    found = re.findall(r"^(CPU|CUDA|CompositeExplicitAutograd)\S*: .* :: (.*)$", table, re.M)
    return {key: signature.startswith("(none)") for key, signature in sorted(found, reverse=True)}


def custom_call(name: str, args: Sequence[Any], named: dict[str, Any]) -> CustomCall:
    return CustomCall(name, args, named, [describe(x) for x in tensors_in(list(named.values()))])


def custom_result(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What an operator outside aten returns for these meta tensors."""
    current = _current.get()
    return current.result(func, args, kwargs) if current else func(*args, **kwargs)


def custom_kernels(name: str, tensors: Sequence[torch.Tensor]) -> tuple[Kernel, ...] | None:
    """What a stand-in or a learned op says of a call that does not go through the dispatcher."""
    current, named = _current.get(), {f"tensor{at}": x for at, x in enumerate(tensors)}
    with _disable_current_modes():
        return current.kernels(custom_call(name, tensors, named)) if current else None
