"""Let Triton's autotuner time only the configurations that latpred expects to be fastest."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from latpred.core.catalog import is_cpu, resolve_gpu
from latpred.core.dtypes import find_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import COLD_COPIES, hardware
from latpred.errors import QueryError, suggest
from latpred.ops import triton_block, triton_matmul
from latpred.ops.base import Op
from latpred.ops.query import check_dtype
from latpred.predicting.configs import given, ranking
from latpred.predicting.configs.ranking import Ranking
from latpred.predicting.learned.storage import LearnedOp

Gpu = str | GpuSpec | os.PathLike[str] | None
# For each of our fields, the kernel's name for it, or a function of the kernel's arguments by name.
Names = Mapping[str, str | Callable[[Mapping[str, Any]], Any]]

# A kernel that does more than a matmul, such as a gated pair of them, needs more shared memory.
# One pick is kept within this share of the limit, so that it launches even then.
_SAFE_SHARED_SHARE = 2 / 3


def _dtype(tensors: list[Any], spec: GpuSpec | None, learned: LearnedOp | None) -> str | None:
    """That of the first tensor which has one of ours."""
    if not tensors or (learned and learned.op.dtype is None):
        return None
    dtype = next(filter(None, (find_dtype(tensor.dtype) for tensor in tensors)), None)
    if dtype is None:
        raise QueryError(f"latpred has no dtype {tensors[0].dtype}.")
    if dtype != "fp32":
        return dtype
    if learned:
        return "tf32" if "tf32" in learned.rows.dtype else dtype
    return "tf32" if spec and triton_matmul.rounds_fp32(spec) else dtype


def _layout(tensors: list[Any], shape: Mapping[str, Any]) -> str | None:
    """From which side of each operand is contiguous. It decides which sizes must be aligned."""
    if len(tensors) < 2 or min(len(tensor.shape) for tensor in tensors[:2]) < 2:
        return None
    M, N, K = (shape.get(name) for name in "MNK")
    left, right = tensors[:2]

    def is_transposed(tensor: Any, rows: Any, columns: Any) -> bool:
        is_passed_transposed = tuple(tensor.shape[-2:]) == (columns, rows) != (rows, columns)
        return bool(is_passed_transposed != (tensor.stride(-1) != 1))

    return "tn" if is_transposed(left, M, K) else "nt" if is_transposed(right, K, N) else "nn"


def _varied_first(ranked: Ranking, learned: LearnedOp | None) -> list[int]:
    """Those that fit, fastest first, but with the best of each kind before a second of any.

    Twins, which differ only in what the model says little or nothing of, are one guess.
    """
    kinds = (x for name, x in vars(ranked.fields).items() if learned or name != "GROUP_M")
    table = np.column_stack(np.broadcast_arrays(ranked.order, *kinds))[:, 1:]
    fitting = ranked.order[: ranked.columns["fits"].sum()].tolist()
    first_of_kind: dict[bytes, int] = {}
    for at in fitting:
        first_of_kind.setdefault(table[at].tobytes(), at)
    return list(dict.fromkeys([*first_of_kind.values(), *fitting]))


def _with_a_safe_pick(picks: list[int], ranked: Ranking, spec: GpuSpec, dtype: object) -> list[int]:
    hw = hardware(spec, check_dtype(spec, dtype), COLD_COPIES)
    limit_kb = _SAFE_SHARED_SHARE * triton_block.most_shared_bytes(hw) / 1024
    is_safe = ranked.columns["fits"] & (ranked.columns["shared_kb"] <= limit_kb)
    if len(picks) == 1 or is_safe[picks].any() or not is_safe.any():
        return picks
    return [*picks[:-1], int(ranked.order[np.argmax(is_safe[ranked.order])])]


@dataclasses.dataclass
class _Pruner:
    op: str
    top_k: int
    gpu: Gpu
    names: Names
    dtype: object
    _has_warned: bool = False

    def __call__(
        self, configs: Sequence[Any], named_args: Mapping[str, Any], /, **kwargs: Any
    ) -> list[Any]:
        """Triton's `early_config_prune`. Whatever goes wrong, the kernel must still run."""
        try:
            return [configs[at] for at in self._picks(configs, {**named_args, **kwargs})]
        except Exception as error:
            self._warn_once(f"latpred did not prune, so all {len(configs)} are timed: {error}")
            return list(configs)

    def _warn_once(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            # Under `-W error`, the warning itself would stop the kernel.
            with contextlib.suppress(Warning):
                warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _fields(
        self, op: Op, columns: given.Columns, arguments: Mapping[str, Any]
    ) -> tuple[given.Columns, dict[str, Any]]:
        """The op's fields that the configurations give, and those that the arguments do."""
        varying, shape = {}, {}
        for field, name in self.names.items():
            if field not in op.field_names:
                raise QueryError(f"names has {field!r}. {suggest(field, op.field_names)}")
            if callable(name):
                shape[field] = name(arguments)
            elif name in columns:
                varying[field] = columns[name]
            elif name in arguments:
                shape[field] = arguments[name]
            else:
                raise QueryError(
                    f"the kernel has no {name}. {suggest(name, [*arguments, *columns])}"
                )

        def others(named: Mapping[str, Any]) -> dict[str, Any]:
            free = {name: x for name, x in named.items() if name not in self.names.values()}
            return {f: x for f, x in given.by_field(op, free).items() if f not in self.names}

        # A pointer may have a field's name, as `bias` does.
        plain = {name: x for name, x in arguments.items() if isinstance(x, numbers.Real | str)}
        varying |= others(columns)
        # What is no field goes along too, so that the ranking can say that it was not priced.
        unread = (n for n in columns if n not in self.names.values() and not given.field_of(op, n))
        varying |= {name: columns[name] for name in unread}
        return varying, shape | {f: x for f, x in others(plain).items() if f not in varying}

    def _picks(self, configs: Sequence[Any], arguments: Mapping[str, Any]) -> list[int]:
        op, learned = ranking.rankable(self.op)
        gpu = self.gpu
        if gpu is None:
            from latpred.collectors.own_kernels import current_gpu

            gpu = current_gpu()
        spec = None if is_cpu(gpu) else resolve_gpu(gpu)
        arguments = {name: getattr(x, "value", x) for name, x in arguments.items()}  # constexprs
        tensors = [x for x in arguments.values() if hasattr(x, "data_ptr")]
        dtype = self.dtype or _dtype(tensors, spec, learned)
        columns, shape = self._fields(op, given.columns_of(given.records_of(configs)), arguments)
        if "layout" in op.field_names and (not learned or learned.varies_in("layout")):
            shape.setdefault("layout", _layout(tensors, shape))

        ranked = ranking.rank_columns(self.op, columns, len(configs), gpu, dtype, shape)
        picks = _varied_first(ranked, learned)[: self.top_k]
        if ranked.unread and len(picks) < len(configs):
            names = ", ".join(map(str, ranked.unread))
            self._warn_once(f"latpred cannot price {names}, so pruning may drop its best value.")
        if not picks:
            raise QueryError(f"none is expected to fit: {ranked.columns['why_not'][0]}.")
        return _with_a_safe_pick(picks, ranked, spec, dtype) if spec and not learned else picks


def pruner(
    op: str,
    *,
    top_k: int = 5,
    gpu: Gpu = None,
    names: Names | None = None,
    dtype: object = None,
) -> dict[str, Any]:
    """The value of `triton.autotune`'s `prune_configs_by`, so that it times only the likeliest.

    If latpred fails, it warns once and the autotuner times every configuration.

    Args:
        op: As in `rank`.
        top_k: How many configurations to time for each shape.
        gpu: As in `predict`. By default, the current CUDA device.
        names: The kernel's names for our fields where they differ, such as {"M": "n_rows"}. In
            place of a name, a function may work the field out from a dict of the arguments.
        dtype: By default that of the first tensor, with fp32 taken as Triton's tf32.
    """
    if isinstance(top_k, bool) or not isinstance(top_k, int) or top_k < 1:
        raise QueryError(f"top_k={top_k!r} must be a whole number from 1 up.")
    if not isinstance(names, Mapping | None):
        raise QueryError("names must map our fields to the kernel's, as in {'M': 'n_rows'}.")
    return {"early_config_prune": _Pruner(op, top_k, gpu, dict(names or {}), dtype)}
