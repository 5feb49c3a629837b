"""What an operator returns for meta tensors: found once for equal calls, and on the CPU at need."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from latpred.workloads.torch.tracing.assumptions import ON_CPU
from latpred.workloads.torch.tracing.results import result_of
from latpred.workloads.torch.tracing.shadows import CPU, META, Shadows, placed, tensors_in

_MOST_CPU_BYTES = 1 << 28  # of the inputs of an operator that is run to see its results


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Layout:
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def new(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=META)


def _key(value: Any) -> Any:
    """1, 1.0 and True are equal, but promote differently."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value


def _layouts(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return _Layout.of(result)
    return type(result)(map(_layouts, result)) if isinstance(result, list | tuple) else result


def _made(layouts: Any) -> Any:
    if isinstance(layouts, _Layout):
        return layouts.new()
    return type(layouts)(map(_made, layouts)) if isinstance(layouts, list | tuple) else layouts


@functools.cache
def _may_repeat(func: Any) -> bool:
    """Whether its result follows from its arguments' layouts, and leaves those as they are."""
    schema = func._schema
    if func.namespace != "aten" or func.is_view or torch.Tag.inplace_view in func.tags:
        return False
    if any(argument.is_out for argument in schema.arguments):
        return False
    return not schema.is_mutable or (schema.name.endswith("_") and len(schema.returns) == 1)


def _are_new(result: Any, args: Any) -> bool:
    """Whether each tensor of a result has all of an allocation of its own."""
    outputs = tensors_in(result)
    if any(each.layout != torch.strided or each.is_conj() for each in outputs):
        return False
    storages = [each.untyped_storage() for each in outputs]
    own = {each._cdata for each in storages} - {
        x.untyped_storage()._cdata for x in tensors_in(args)
    }
    whole = all(s.nbytes() == x.nbytes for s, x in zip(storages, outputs, strict=True))
    return whole and len(own) == len(outputs)


class MetaCalls:
    """Many of torch's meta kernels are in Python, and take longer than all else in a trace."""

    def __init__(self, shadows: Shadows, assume: Callable[[str], None]) -> None:
        self._shadows, self._assume = shadows, assume
        self._known: dict[object, Any] = {}
        self._from_cpu: dict[object, Any] = {}

    def result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        mutates = func._schema.is_mutable
        if mutates and not func._schema.returns and func.namespace == "aten":
            return None  # an optimizer's update of a list of tensors
        if not _may_repeat(func):
            return result_of(func, args, kwargs)
        key = func, _key(args), _key([*kwargs.items()]), torch.get_default_dtype()
        if key in self._known:
            return args[0] if mutates else _made(self._known[key])
        result = result_of(func, args, kwargs)
        if result is args[0] if mutates else _are_new(result, (args, kwargs)):
            self._known[key] = _layouts(result)
        return result

    def result_despite(self, error: Exception, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For an operator whose meta kernel is missing or needs values. Else it raises `error`."""
        lacks_kernel = isinstance(error, NotImplementedError) or "meta tensor" in str(error)
        if func.namespace != "aten" or (isinstance(error, RuntimeError) and not lacks_kernel):
            raise error
        if func._schema.is_mutable and _may_repeat(func):
            return args[0]
        if sum(tensor.nbytes for tensor in tensors_in((args, kwargs))) > _MOST_CPU_BYTES:
            raise error
        key = func, _key(args), _key([*kwargs.items()])
        if key not in self._from_cpu:
            args, kwargs = tree_map_only(torch.Tensor, self._some_value, (args, kwargs))
            try:
                self._from_cpu[key] = _layouts(func(*args, **placed(func, kwargs, CPU)))
            except (RuntimeError, IndexError):
                raise error from None
        if torch.Tag.dynamic_output_shape in func.tags:
            self._assume(ON_CPU.format(func._schema.name))
        return _made(self._from_cpu[key])

    def _some_value(self, meta: torch.Tensor) -> torch.Tensor:
        if (known := self._shadows.get(meta)) is not None:
            return known.clone()
        made = torch.empty(meta.shape, dtype=meta.dtype, device=CPU)
        if not meta.is_floating_point():
            return made.fill_(1)
        return made.uniform_(generator=torch.Generator().manual_seed(0))
