"""What a tensor answers on a GPU, where a meta tensor would answer otherwise or fail."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from latpred.workloads.torch.tracing import sparse
from latpred.workloads.torch.tracing.assumptions import ALL_FINITE, UnknownInteger, UnknownValue
from latpred.workloads.torch.tracing.callers import calling_frame, is_library
from latpred.workloads.torch.tracing.copies import is_wrapper, parts_of
from latpred.workloads.torch.tracing.patches import in_this_thread
from latpred.workloads.torch.tracing.program import ProgramState, unobserved
from latpred.workloads.torch.tracing.recorder import Recorder
from latpred.workloads.torch.tracing.shadows import CPU, MAX_DATA_NUMEL, META, tensors_in

_CUDA = torch.device("cuda", 0)


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


class _TensorMethods(TorchFunctionMode):
    """It sees each call after `as_on_cuda` has sent CUDA's tensors to the meta device."""

    def __init__(self, recorder: Recorder, state: ProgramState) -> None:
        self._recorder, self._state = recorder, state
        self._handlers: dict[Any, Callable[..., Any]] = {
            _getter("device"): self._device,
            _getter("is_cpu"): lambda func, x: self._on_host(x) or func(x),
            _getter("is_cuda"): lambda func, x: x.is_meta and not self._on_host(x),
            Tensor.to: self._to,
            Tensor.pin_memory: self._pin,
            Tensor.is_pinned: lambda func, x: x.is_meta and recorder.allocations.of(x).pinned,
            Tensor.record_stream: lambda *_: None,
            **dict.fromkeys((Tensor.numpy, Tensor.__array__), self._read),
            Tensor.tolist: self._to_list,
            **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), self._split),
            **dict.fromkeys((torch.tensor, torch.as_tensor), self._from_list),
            Tensor.item: self._item,
            Tensor.__float__: lambda _, x: float(self._item(Tensor.item, x)),
            Tensor.type: self._type,
            Tensor.new: _new,
            **dict.fromkeys((torch.isfinite, Tensor.isfinite), self._is_finite),
            torch.nn.functional.ctc_loss: _with_tensors_for_lists,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [self._swapped(arg) for arg in args]
        kwargs = {name: self._swapped(value) for name, value in (kwargs or {}).items()}
        if type(kwargs.get("device")) is int:  # a GPU's index
            kwargs["device"] = META
        if handler := self._handlers.get(func):
            return handler(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
            return type(value)(map(self._state.copy_of, value))
        return self._state.copy_of(value)

    def _on_host(self, x: Tensor) -> bool:
        allocations = self._recorder.allocations
        if not x.is_meta or x.is_sparse or is_wrapper(type(x)) or torch.nn.parameter.is_lazy(x):
            return False
        return torch._C._has_storage(x) and allocations.has(x) and allocations.of(x).on_host

    def _device(self, func: Any, x: Tensor) -> Any:
        """A user's function that names CUDA may be asking whether it is on it.

        Other code is told "meta", as torch and its libraries would go on to use the driver.
        """
        if self._on_host(x):
            return CPU
        frame = calling_frame()
        asks = "cuda" in frame.f_code.co_consts and not is_library(frame.f_globals.get("__name__"))
        return _CUDA if asks and x.is_meta else func(x)

    def _to(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The host's tensors are meta tensors too, so torch would see nothing to move."""
        named = kwargs.get("device", args[0] if args else None)
        if type(named) is int:
            named, args = META, (META, *args[1:])
        if self._on_host(x) and isinstance(named, Tensor | str | torch.device):
            stays = self._on_host(named) if isinstance(named, Tensor) else False
            if not stays and len(args) < 3:
                kwargs["copy"] = True
        return func(x, *args, **kwargs)

    def _pin(self, func: Any, x: Tensor, *_: Any) -> Tensor:
        with unobserved():
            pinned = self._recorder.shadows.to_meta(x)
            if x.is_meta and (value := self._recorder.shadows.get(x)) is not None:
                self._recorder.shadows.set(pinned, value)
            self._recorder.host.place(
                [self._recorder.allocations.of(pinned)],
                self._recorder.host.new_group(),
                pinned=True,
            )
        return pinned

    def _real(self, x: Tensor) -> Tensor:
        with unobserved():
            x = self._recorder.host.adopt(x) if self._recorder.host.is_stale(x) else x
        x = x.detach().cpu()
        with unobserved():
            return self._recorder.assumed_values(x) if x.is_meta else x

    def _read(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_wrapper(type(x)) or not (x.is_meta or self._recorder.host.is_stale(x)):
            return func(x, *args, **kwargs)
        real = self._real(x)
        with unobserved():
            return func(real, *args, **kwargs)

    def _from_list(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Tensors within a list are read back one by one."""
        if args and isinstance(args[0], list | tuple) and tensors_in(args[0]):
            kwargs.setdefault("dtype", tensors_in(args[0])[0].dtype)
            args = (tree_map_only(Tensor, Tensor.item, args[0]), *args[1:])
        return func(*args, **kwargs)

    def _is_finite(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Unlike other tests of the data, this one usually guards the work."""
        result, shadows = func(*args, **kwargs), self._recorder.shadows
        with unobserved():
            for part in parts_of(result):
                if part.is_meta and part.numel() <= MAX_DATA_NUMEL and not shadows.known([part]):
                    shadows.set(part, torch.ones((), device=CPU), [ALL_FINITE])
        return result

    def _type(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """As in x.type(torch.cuda.FloatTensor), and x.type(y.type())."""
        if not (args or kwargs):
            return func(x).replace(".meta.", "." if self._on_host(x) else ".cuda.")
        kind: Any = args[0] if args else None
        if isinstance(kind, str) and kind.startswith("torch.cuda."):
            kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."))
        if getattr(kind, "is_cuda", False) is True:
            return self._to(Tensor.to, x, META, kind.dtype)
        return func(x, *args, **kwargs)

    def _item(self, func: Any, x: Tensor) -> Any:
        """Most integers that are read back are counts for a log, such as of right answers."""
        try:
            return func(x)
        except UnknownValue:
            with unobserved():
                as_float = torch.empty((), device=META)
            return UnknownInteger(func(as_float))

    def _to_list(self, func: Any, x: Tensor) -> Any:
        try:
            return self._read(func, x)
        except UnknownValue:
            with unobserved():
                one = self._recorder.assumed_values(torch.empty((), device=META)).item()
            return _nested(UnknownInteger(one), x.shape)

    def _split(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """C++ reads the positions by their address."""
        if len(args) > 1 and isinstance(args[1], Tensor) and args[1].is_meta:
            args = (args[0], self._real(args[1]), *args[2:])
        return func(*args, **kwargs)


def _nested(value: object, sizes: Sequence[int]) -> Any:
    return [_nested(value, sizes[1:]) for _ in range(sizes[0])] if sizes else value


def _new(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """SparseAdam makes its updates so."""
    if x.is_sparse and len(args) == 3:
        return sparse.from_parts(*args)
    return func(x, *args, **kwargs)


def _with_tensors_for_lists(func: Any, *args: Any, **kwargs: Any) -> Any:
    """C++ would write the lists into tensors by their address."""
    return func(*(torch.tensor(x) if isinstance(x, list | tuple) else x for x in args), **kwargs)


def _resize(recorder: Recorder, resize: Any, storage: torch.UntypedStorage, size: int) -> Any:
    """FSDP frees a gathered weight so, which no operator shows."""
    resize(storage, size)
    recorder.allocations.follow_resize(storage)
    return storage


def _loading(load: Callable[..., Any], loader: Any) -> Any:
    """A data loader works on the host, and hands over real tensors."""
    with unobserved():
        return load(loader)


def _one_gpu(answer: bool | int, truth: Callable[[], Any]) -> Any:
    """The `answer` for the program, and for `save_on_cpu`, which asks before it pins memory.

    Libraries get the truth, as they go on to use the driver, and remember the answer.
    """
    caller = calling_frame().f_globals.get("__name__")
    return answer if caller == "torch.autograd.graph" or not is_library(caller) else truth()


@contextlib.contextmanager
def tensors_as_on_cuda(recorder: Recorder, state: ProgramState) -> Iterator[None]:
    with (
        in_this_thread(torch.UntypedStorage, "resize_", lambda *args: _resize(recorder, *args)),
        in_this_thread(torch.cuda, "is_available", functools.partial(_one_gpu, True)),
        in_this_thread(torch.cuda, "device_count", functools.partial(_one_gpu, 1)),
        in_this_thread(DataLoader, "__iter__", _loading),
        in_this_thread(_BaseDataLoaderIter, "__next__", _loading),
        recorder.streams.in_place_of_cudas(),
        _TensorMethods(recorder, state),
    ):
        yield
