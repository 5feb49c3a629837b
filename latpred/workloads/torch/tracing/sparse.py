"""Sparse COO tensors, such as an embedding's gradient, as work on their indices and values.

How many indices repeat is data, so merging them is taken to keep every entry.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from latpred.workloads.torch.tracing.recorder import Recorder

aten = torch.ops.aten

MAKERS = ("aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::_sparse_coo_tensor_with_dims")


def from_parts(indices: Tensor, values: Tensor, sizes: Any, *, merged: bool = False) -> Tensor:
    dims = len(indices), values.dim() - 1
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    made = aten._sparse_coo_tensor_with_dims_and_tensors(*dims, sizes, indices, values, **options)
    return made._coalesced_(merged)  # type: ignore[no-any-return]


def _with_values(like: Tensor, values: Tensor) -> Tensor:
    return from_parts(like._indices(), values, like.shape, merged=like.is_coalesced())


def _as_rows(dense: Tensor, like: Tensor) -> Tensor:
    """A view with one row for each place that `like` can have an entry at."""
    return dense.flatten(0, like.sparse_dim() - 1)


def _coalesce(x: Tensor) -> Tensor:
    _, order = x._indices()[0].sort()
    values = x._values().index_select(0, order)
    return from_parts(x._indices().index_select(1, order), values, x.shape, merged=True)


def _add_into(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if x.is_sparse:
        x.data = _add(x, other)
    else:
        _as_rows(x, other).index_add_(0, other._indices()[0], other._values().to(x.dtype))
    return x


def _add(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if not (x.is_sparse and other.is_sparse):
        dense, listed = (other, x) if x.is_sparse else (x, other)
        return _add_into(dense.clone(), listed)
    indices = torch.cat([x._indices(), other._indices()], 1)
    return from_parts(indices, torch.cat([x._values(), other._values()]), x.shape)


def _mask(dense: Tensor, mask: Tensor) -> Tensor:
    return _with_values(mask, _as_rows(dense, mask).index_select(0, mask._indices()[0]))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Each entry of the sparse matrix reads one row of the dense one."""
    if not a.is_sparse:
        return _product(_transpose(b), a.t()).t()
    rows, columns = a._indices()
    return b.new_zeros(len(a), *b.shape[1:]).index_add_(0, rows, b.index_select(0, columns))


def _transpose(x: Tensor, *_: int) -> Tensor:
    return from_parts(x._indices(), x._values(), x.shape[::-1])


def _zero(x: Tensor) -> Tensor:
    x.data = from_parts(x._indices()[:, :0], x._values()[:0], x.shape)
    return x


_SPARSE: dict[str, Callable[..., Any]] = {
    "_coalesce": _coalesce,
    "_to_dense": lambda x, *_: _add_into(x._values().new_zeros(x.shape), x),
    "clone": lambda x, **_: from_parts(
        x._indices().clone(), x._values().contiguous().clone(), x.shape, merged=x.is_coalesced()
    ),
    "_to_copy": lambda x, dtype=None, **_: _with_values(x, x._values().to(dtype, copy=True)),
    "sparse_mask": _mask,
    "zero_": _zero,
    **dict.fromkeys(("add", "sub"), _add),
    **dict.fromkeys(("add_", "sub_"), _add_into),
    **dict.fromkeys(("mm", "mv"), _product),
    **dict.fromkeys(("addmm", "_sparse_addmm"), lambda _, a, b, **__: _product(a, b)),
    **dict.fromkeys(("t", "transpose"), _transpose),
}


def run(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call on a sparse tensor, whose work goes to `recorder`."""
    name, x = func._schema.name.removeprefix("aten::"), args[0]
    answers = not any("Tensor" in str(each.type) for each in func._schema.returns)
    if name not in _SPARSE and (func.is_view or answers or name == "_coalesced_"):
        return func(*args, **kwargs)
    if name.startswith("new_"):
        return func(x._values(), *args[1:], **kwargs)
    with recorder:
        if name in _SPARSE:
            return _SPARSE[name](*args, **kwargs)
        by_number = all(not isinstance(each, Tensor) or not each.dim() for each in args[1:])
        if torch.Tag.pointwise in func.tags and by_number:
            values = func(x._values(), *args[1:], **kwargs)
            return x if func._schema.is_mutable else _with_values(x, values)
        if name in ("sum", "norm", "linalg_vector_norm") and not any(map(_is_dims, args[1:])):
            return func(x._values(), *args[1:], **kwargs)
    raise NotImplementedError(f"latpred has no rule for {func._schema.name} on a sparse tensor")


def _is_dims(value: object) -> bool:
    return isinstance(value, list) and bool(value)


def _bag_backward(
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    bag_of_id: Tensor,
    bag_sizes: Tensor,
    maxima: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    *_: Any,
) -> Any:
    """EmbeddingBag.cpp gives each id a copy of its bag's gradient."""
    if not sparse:
        return NotImplemented
    values = grad.index_select(0, ids.new_empty(math.prod(ids.shape)))
    if mode == 1 or weights is not None:  # a mean, or a weighted sum
        values.mul_(values.new_empty(len(values), 1))
    return from_parts(ids.reshape(1, -1), values, (rows, grad.shape[-1]))


def _to_sparse(x: Tensor, *_: Any, **__: Any) -> Tensor:
    indices = x.nonzero().t()
    return from_parts(indices, x.flatten().index_select(0, indices[0]), x.shape, merged=True)


DECOMPOSED: dict[str, Callable[..., Any]] = {
    "aten::_embedding_bag_backward": _bag_backward,
    "aten::_to_sparse": _to_sparse,
}
