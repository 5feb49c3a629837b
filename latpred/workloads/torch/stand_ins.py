"""The kernels of an operator that has no rule, from the user's `stand_ins` or a learned op."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from latpred.core.backends import backend_name
from latpred.core.dtypes import DTYPES, resolve_dtype
from latpred.errors import QueryError
from latpred.ops.aten.tensors import Tensor
from latpred.ops.base import Op
from latpred.ops.query import check_cache, check_shape
from latpred.predicting.learned import storage
from latpred.predicting.learned.own_op import OwnOp
from latpred.schedule.kernel import TYPICAL, Kernel

StandIns = Mapping[str, Callable[..., Any]]

_EXAMPLE = "{'op': 'gemm', 'M': 4096, 'N': 4096, 'K': 4096}"
_OF_THE_STEP = ("gpu", "on_miss", "tolerance")  # arguments of `predict` that a query cannot have
_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class CustomCall(NamedTuple):
    """A call of an operator, or a launch of a Triton kernel."""

    name: str
    args: Sequence[Any]  # those that were given by position
    # All of them by name, those first, with defaults and an autotuner's configuration.
    named: Mapping[str, Any]
    tensors: Sequence[Tensor]
    configs: Sequence[Mapping[str, Any]] = ()  # all that its autotuner would try

    @property
    def dtype(self) -> str | None:
        """That of its largest tensor that an op could take."""
        known = [x for x in self.tensors if x.dtype in DTYPES]
        return max(known, key=lambda x: x.numel).dtype if known else None


def name_of(key: Any) -> str | None:
    """The name of an operator or a Triton kernel, however it is given."""
    if isinstance(key, str):
        return key.partition(".")[0] if "::" in key else key or None  # without the overload
    if hasattr(key, "arg_names") and hasattr(key, "fn"):  # a kernel, perhaps in its autotuner
        return name_of(key.fn) or str(key.fn.__name__)
    if hasattr(key, "_qualified_op_name"):
        return str(key._qualified_op_name)
    return getattr(key, "_qualname", None) or getattr(getattr(key, "_schema", None), "name", None)


def check_stand_ins(given: object) -> StandIns:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise QueryError(
            f"stand_ins must be a dict such as {{'my::op': function}}, not {type(given).__name__}."
        )
    checked = {}
    for key, function in given.items():
        if (name := name_of(key)) is None:
            raise QueryError(
                f"A key of stand_ins must be an operator, a Triton kernel or its name, not {key!r}."
            )
        if not callable(function):
            raise QueryError(
                f"stand_ins[{name!r}] must be a function that takes the call's arguments and "
                f"returns a query, not {function!r}."
            )
        if name in checked:
            raise QueryError(f"stand_ins has {name} twice.")
        checked[name] = function
    return checked


def from_function(function: Callable[..., Any], call: CustomCall) -> tuple[Kernel, ...]:
    """The kernels that a stand-in asks for."""
    try:
        args, kwargs = _arguments(function, call)
        answer = function(*args, **kwargs)
    except Exception as error:  # the user's function may raise anything
        raise QueryError(
            f"the stand-in for {call.name}({', '.join(call.named)}) raised "
            f"{type(error).__name__}: {str(error).rstrip('.')}"
        ) from error
    queries = answer if isinstance(answer, list | tuple) else [answer]
    if not all(isinstance(query, Mapping) and "op" in query for query in queries):
        raise QueryError(
            f"the stand-in for {call.name} must return a query such as {_EXAMPLE}, or a list of "
            f"them, not {answer!r}"
        )
    try:
        return tuple(_kernel(query, call) for query in queries)
    except QueryError as error:
        raise QueryError(
            f"the stand-in for {call.name} returned a bad query. {str(error).rstrip('.')}"
        ) from error


def _arguments(function: Callable[..., Any], call: CustomCall) -> tuple[list[Any], dict[str, Any]]:
    """All that were given by position, and those of the others that the function asks for."""
    parameters = inspect.signature(function).parameters
    positional = [each for each in parameters.values() if each.kind in _POSITIONAL]
    args, others = list(call.args), dict(list(call.named.items())[len(call.args) :])
    for parameter in positional[len(args) :]:
        if parameter.name in others:
            args.append(others.pop(parameter.name))
        elif others and parameter.default is parameter.empty:
            args.append(others.pop(next(iter(others))))
        else:
            break
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    unfilled = parameters.keys() - {each.name for each in positional[: len(args)]}
    return args, {
        name: value
        for name, value in others.items()
        if name in unfilled or (takes_all and name not in parameters)
    }


def _kernel(query: Mapping[str, Any], call: CustomCall) -> Kernel:
    shape = dict(query)
    for name in shape.keys() & _OF_THE_STEP:
        raise QueryError(f"It cannot set {name}, as it is priced with the rest of the step.")
    op = storage.definition(shape.pop("op"))
    dtype, backend, cache = (shape.pop(name, None) for name in ("dtype", "backend", "cache"))
    dtype = resolve_dtype(dtype or _default_dtype(op, call))
    values = check_shape(op, shape, dtype)
    fields = zip(op.field_names, values, strict=True)
    return Kernel(
        name="",
        op=op.name,
        dtype=dtype,
        shape=tuple((name, value) for name, value in fields if shape.get(name) is not None),
        pricing="stand-in",
        remark=f"Stands in for {call.name}.",
        backend=TYPICAL if backend is None else backend_name(backend),
        cache=check_cache(cache),
    )


def _default_dtype(op: Op, call: CustomCall) -> str:
    if not isinstance(op, OwnOp):
        return call.dtype or "fp16"
    if op.dtype is None:  # a table that names no dtype holds for the kernel as it is called
        return str(storage.require(op.name).rows.dtype[0])
    return call.dtype or op.dtype


def find_learned(name: str) -> OwnOp | None:
    """A learned op's name has no colons, so my::op is my_op, or else op."""
    spellings = dict.fromkeys([name.replace("::", "_"), name.rpartition("::")[2]])
    return next((found.op for each in spellings if (found := storage.find(each))), None)


def from_learned(op: OwnOp, call: CustomCall) -> Kernel:
    """Raises if the call does not tell the op's fields."""
    given = {name: x for name, x in call.named.items() if isinstance(x, int | float | str)}
    known = _sizes(call.tensors) | given
    kernels: list[Kernel] = []
    refusals: list[QueryError] = []
    for config in call.configs or [{}]:
        fields = {name: x for name, x in {**known, **config}.items() if name in op.field_names}
        try:
            kernels.append(_kernel({"op": op.name, **fields}, call))
        except QueryError as error:  # its table may lack some of the configurations
            refusals.append(error)
    if not kernels:
        raise refusals[0]
    shared = tuple(x for x in kernels[0].shape if all(x in each.shape for each in kernels))
    configs = tuple(tuple(x for x in each.shape if x not in shared) for each in kernels)
    return kernels[0]._replace(shape=shared, configs=configs)


def _sizes(tensors: Sequence[Tensor]) -> dict[str, int]:
    """What our ops' fields mean of a call's first tensors."""
    if not tensors or not tensors[0].sizes:
        return {}
    *leading, last = tensors[0].sizes
    sizes = {"numel": tensors[0].numel, "rows": math.prod(leading), "hidden": last}
    other = tensors[1].sizes if tensors[1:] else ()
    if leading and len(other) > 1 and last in other[-2:]:  # a product, perhaps with B transposed
        batch = math.prod(other[:-2])
        sizes |= {"bs": batch, "M": sizes["rows"] // batch, "K": last}
        sizes["N"] = other[-1] if other[-2] == last else other[-2]
    return sizes
