"""Putting meta copies in place of the tensors that a program can reach, and the originals back.

A function finds its modules in closures and globals, an optimizer knows its parameters by identity,
and FSDP keeps each module's state in a table of its own. So the objects stay where they are, and
only what they hold is exchanged, as `torch.func.functional_call` does for one module.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from latpred.workloads.torch.tracing.callers import is_library
from latpred.workloads.torch.tracing.copies import slots_of
from latpred.workloads.torch.tracing.shadows import tensors_in

_ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.Size})
_COLLECTIONS = (collections.OrderedDict, dict, list, set, collections.deque)
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
# Their tensors are tables of ranks, or data to load, which the host reads.
_LEFT_ALONE = (
    "torch.utils.data",
    "torch.distributed.device_mesh",
    "torch.distributed.tensor._dtensor_spec",
)


class _Variable(NamedTuple):
    """One place that holds one value: a cell, a slot or a global."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


def _attribute(owner: object, name: str) -> _Variable:
    return _Variable(
        lambda: getattr(owner, name, None), functools.partial(object.__setattr__, owner, name)
    )


def _class_attribute(kind: type, name: str) -> _Variable:
    return _Variable(lambda: vars(kind).get(name), functools.partial(type.__setattr__, kind, name))


def _global(namespace: dict[str, Any], name: str) -> _Variable:
    return _Variable(lambda: namespace.get(name), functools.partial(namespace.__setitem__, name))


@functools.cache
def _base_of(kind: type) -> Any:
    """Its methods are used in place of a subclass's, which may load things or refuse changes."""
    return next(base for base in _COLLECTIONS if issubclass(kind, base))


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, _Variable):
        return [holder.read()]
    base = _base_of(holder.__class__)
    keys = list(base.__iter__(holder))
    if isinstance(holder, dict):
        return [*keys, *(dict.__getitem__(holder, key) for key in keys)] if keys else []
    return keys


def _fill(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, _Variable):
        holder.write(contents[0])
        return
    base, half = _base_of(holder.__class__), len(contents) // 2
    base.clear(holder)
    if isinstance(holder, dict):
        for key, value in zip(contents[:half], contents[half:], strict=True):
            base.__setitem__(holder, key, value)
    else:
        (base.update if base is set else base.extend)(holder, contents)


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


@functools.cache
def _may_hold_tensors(kind: type) -> bool:
    name = kind.__module__
    if any(base.__module__.startswith(_LEFT_ALONE) for base in kind.__mro__):
        return False
    if issubclass(kind, (*_STATEFUL, types.SimpleNamespace)) or not is_library(name):
        return True
    return name.startswith("torch") or hasattr(sys.modules.get(name), "torch")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Swap:
    """Modules and optimizers get back all that they held, and other places their tensors.

    So what a program writes elsewhere, such as a count of calls in a list, stays written.
    """

    def __init__(self, exchange: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._exchange = exchange
        self._seen: dict[object, Any] = {}
        self._before: list[tuple[Any, list[Any], bool]] = []
        self._classes: list[tuple[Any, type]] = []
        self._empty_caches: list[Any] = []  # of `functools.cache`, which cannot drop one entry
        self._queue: collections.deque[tuple[Any, bool]] = collections.deque()
        self._found: list[Any] = []

    def has(self, instance: object) -> bool:
        return id(instance) in self._seen

    def reach(self, root: Any) -> list[Any]:
        """Exchange the tensors that `root` leads to. Returns the objects that are new to it."""
        self._found = []
        self._visit(root, owned=False)
        while self._queue:
            holder, owned = self._queue.popleft()
            before = _contents(holder)
            after = [self._visit(each, owned) for each in before]
            changed = not _same(before, after)
            self._before.append((holder, before, owned or changed))
            if changed:
                _fill(holder, after)
        return self._found

    def restore(self) -> None:
        """Ctrl-C waits for it, as the user's weights are held nowhere else."""
        try:
            self._put_back()
        except KeyboardInterrupt:
            self.restore()
            raise

    def _put_back(self) -> None:
        for holder, before, always in self._before:
            if always and not _same(before, _contents(holder)):
                _fill(holder, before)
        for instance, kind in self._classes:
            if type(instance) is not kind:  # a lazy module becomes the usual one when it first runs
                instance.__class__ = kind
        for function in self._empty_caches:
            function.cache_clear()
        for holder, before, _ in self._before:
            now = _contents(holder)
            if not _same(before, now) and _hold_meta_tensors(now):
                _fill(holder, before)

    def _visit(self, value: Any, owned: bool) -> Any:
        """What takes the value's place. It is `owned` if it is a part of some object's state."""
        kind = type(value)
        if kind in _ATOMS:
            return value
        if issubclass(kind, tuple):
            items = [self._visit(item, owned) for item in value]
            return value if _same(items, list(value)) else getattr(kind, "_make", kind)(items)
        if issubclass(kind, torch.Tensor):
            value = self._exchange(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._look_inside(value, owned)
        return value

    def _look_inside(self, value: Any, owned: bool) -> None:
        kind = type(value)
        if issubclass(kind, _COLLECTIONS):
            self._queue.append((value, owned))
        elif kind is types.FunctionType:
            self._queue.extend((variable, False) for variable in self._variables(value))
        elif kind is types.MethodType:
            self._visit((value.__self__, value.__func__), owned=False)
        elif issubclass(kind, functools.partial):
            self._visit((value.func, value.args, value.keywords), owned=False)
        elif kind in (staticmethod, classmethod):
            self._visit(value.__func__, owned=False)
        elif kind is property:
            self._visit(value.fget, owned=False)
        elif kind is functools._lru_cache_wrapper:
            self._empty_caches += [] if value.cache_info().currsize else [value]
            self._visit(value.__wrapped__, owned=False)
        elif issubclass(kind, type):
            if not is_library(value.__module__):
                self._queue.extend((_class_attribute(value, name), False) for name in vars(value))
                self._visit(value.__bases__, owned=False)
        elif issubclass(kind, torch.Tensor):
            self._found.append(value)
            hooks = value._backward_hooks, value._post_accumulate_grad_hooks
            self._visit((vars(value), *hooks), owned=True)
        elif _may_hold_tensors(value.__class__):
            self._enter(value, owned)

    def _enter(self, instance: Any, owned: bool) -> None:
        self._found.append(instance)
        self._classes.append((instance, type(instance)))
        attributes = getattr(instance, "__dict__", {})
        of_a_library = is_library(type(instance).__module__)  # a KV cache, or FSDP's state
        owned = owned or of_a_library or _any_stateful([instance, *attributes.values()])
        self._visit(attributes, owned)
        self._queue.extend((_attribute(instance, name), owned) for name in slots_of(instance))
        self._visit(type(instance), owned=False)

    def _variables(self, function: types.FunctionType) -> Iterator[_Variable]:
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not assigned yet
                if cell.cell_contents is not function and id(cell) not in self._seen:
                    self._seen[id(cell)] = cell
                    yield _attribute(cell, "cell_contents")
        namespace = function.__globals__
        if is_library(namespace.get("__name__")):
            return
        yield from (_attribute(function, name) for name in ("__defaults__", "__kwdefaults__"))
        yield from self._globals(namespace, frozenset(_names_in(function.__code__)), set())

    def _globals(
        self, namespace: dict[str, Any], names: frozenset[str], entered: set[int]
    ) -> Iterator[_Variable]:
        """Those of these names, here and in the user's other files, as in `config.model`."""
        entered.add(id(namespace))
        for name in sorted(namespace.keys() & names):
            value = namespace[name]
            if type(value) is types.ModuleType:
                if not is_library(value.__name__) and id(vars(value)) not in entered:
                    yield from self._globals(vars(value), names, entered)
            elif (id(namespace), name) not in self._seen:
                self._seen[id(namespace), name] = namespace
                yield _global(namespace, name)


def _hold_meta_tensors(values: list[Any]) -> bool:
    """Directly, or as the attributes of an object such as a cache's new layer or a new model."""
    modules = [each for each in values if isinstance(each, torch.nn.Module)]
    layers = [layer for module in modules for layer in module.modules()]
    attributes = [getattr(value, "__dict__", None) for value in (*values, *layers)]
    return any(tensor.is_meta for tensor in tensors_in([values, attributes]))


def _any_stateful(values: Iterable[Any]) -> bool:
    return any(issubclass(type(value), _STATEFUL) for value in values)


def lasts(value: Any) -> bool:
    """Whether an input is part of what is trained, and so is not made anew for each step."""
    if isinstance(value, torch.Tensor):
        return isinstance(value, torch.nn.Parameter)
    held = getattr(value, "__dict__", {}).values()
    return isinstance(value, types.FunctionType | types.MethodType) or _any_stateful([value, *held])
