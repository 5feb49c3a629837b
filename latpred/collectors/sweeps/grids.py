"""The queries that a sweep's grids stand for on one device."""

from __future__ import annotations

import functools
import math
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from latpred.collectors.benchmarks import BACKENDS, why_not
from latpred.collectors.benchmarks.entries.base import ALL_TILES
from latpred.collectors.messages import CUDA
from latpred.collectors.sweeps import random_grids
from latpred.collectors.sweeps.axes import axis, listed, whole
from latpred.collectors.sweeps.files import Grid, variable_keys
from latpred.core.backends import backend_name
from latpred.core.catalog import CPU
from latpred.core.dtypes import DTYPES, resolve_dtype
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import DataError, LatpredError, QueryError, suggest
from latpred.ops import FIELDS, OPS, resolve_op
from latpred.ops.query import Query, check_dtype, check_shape, check_value, query_work

MAX_SHAPES = 50_000
MAX_SEED = 2**32 - 1
_MAX_COMBINATIONS = 10**15


class Expansion(NamedTuple):
    queries: dict[Query, str | None]  # each with the model that its shape is from
    skipped: Counter[str]  # by reason


def reseeded(grids: list[Grid], seed: int) -> list[Grid]:
    """The grids, with `seed` added to that of each random one."""
    if not any("random" in grid.table for grid in grids):
        raise DataError("--seed needs a sweep with a random grid, such as --sweep random.")
    return [
        grid._replace(table=grid.table | {"seed": _seed(grid.table) + seed})
        if "random" in grid.table
        else grid
        for grid in grids
    ]


def _seed(table: dict[str, Any]) -> int:
    return whole("seed", table.get("seed", 0), least=0)


def _dimensions(table: dict[str, Any], sms: int) -> list[list[dict[str, Any]]]:
    """The choices along each dimension of a grid. Its cases are one dimension."""
    cases = listed(table.get("cases", {}))
    for case in cases:
        if twice := [key for key in case if key in table]:
            raise DataError(f"{twice[0]} is given both by the grid and by a case. Keep one.")
    if not cases:
        raise DataError("Its list of cases is empty.")
    dimensions = [cases]
    for key in (key for key in table if key in variable_keys()):
        try:
            dimensions.append([{key: value} for value in axis(table[key], sms, MAX_SHAPES)])
        except DataError as error:
            raise DataError(f"{key}: {error}") from error
    return dimensions


def _points(table: dict[str, Any], sms: int, room: int) -> Iterator[dict[str, Any]]:
    """Every combination, or a seeded sample of them, without ever listing the rest."""
    dimensions = _dimensions(table, sms)
    total = math.prod(map(len, dimensions))
    wanted = min(whole("sample", table["sample"]), total) if "sample" in table else total
    if wanted > room or total > _MAX_COMBINATIONS:
        raise DataError(
            f"It has {total:,} combinations, and a sweep may hold {MAX_SHAPES:,} shapes. "
            "Add `sample = N`, or give fewer values."
        )
    for number in sorted(random.Random(0).sample(range(total), wanted)):
        point: dict[str, Any] = {}
        for choices in reversed(dimensions):
            number, at = divmod(number, len(choices))
            point |= choices[at]
        yield point


def _query(point: dict[str, Any], version: int, spec: GpuSpec | None, cache: str) -> Query:
    if "op" not in point:
        raise DataError('It names no op. Add one, such as op = "gemm".')
    op = resolve_op(point["op"])
    dtype = resolve_dtype(point["dtype"]) if "dtype" in point else check_dtype(spec, None)
    backend = backend_name(point.get("backend", "torch"))
    if backend not in (known := (*BACKENDS, ALL_TILES)):
        raise DataError(f"No collector runs the backend {backend!r}. {suggest(backend, known)}")
    shape = {key: point[key] for key in point if key in FIELDS}
    if version == 1 and DTYPES[dtype].quantised and "quantize_input" in op.field_names:
        shape.setdefault("quantize_input", False)
    values = check_shape(op, shape, dtype)
    return Query(op.name, spec.id if spec else CPU, dtype, values, backend, cache)


def _limit(table: dict[str, Any], key: str) -> float:
    value = table.get(key, math.inf)
    if type(value) not in (int, float) or not value > 0:
        raise DataError(f"{key}={value!r} must be a number above 0.")
    return float(min(value, 1e18))


def _why_skip(query: Query, spec: GpuSpec | None, table: dict[str, Any]) -> str | None:
    if why := why_not(query, spec):
        return why
    flops, moved = query_work(query)
    too_large = (moved > _limit(table, "max_gb") * 1e9, flops > _limit(table, "max_tflop") * 1e12)
    return "over the sweep's max_gb or max_tflop" if any(too_large) else None


def _check_given(op: str, given: list[list[dict[str, Any]]]) -> None:
    """A value that no draw could take must not pass for one that only some draws cannot."""
    fields = {field.name: field for field in OPS[op].fields}
    for name, value in (item for choices in given for each in choices for item in each.items()):
        if name == "op":
            raise DataError("A random grid names its ops itself, and not in its cases.")
        if name in fields:
            check_value(fields[name], value)
        elif name in FIELDS:
            raise DataError(f"{op} has no field {name!r}. Name the ops that have it in `op`.")
        elif name == "dtype":
            resolve_dtype(value)


class _Expander:
    """Gathers the queries of one grid after another."""

    def __init__(self, spec: GpuSpec | None, cache: str) -> None:
        self._spec, self._cache = spec, cache
        self._queries: dict[Query, str | None] = {}
        self._skipped: dict[Query, str] = {}
        self._undrawn: Counter[str] = Counter()
        self._room = MAX_SHAPES

    def add(self, grid: Grid) -> None:
        kind, table = CUDA if self._spec else CPU, grid.table
        if table.get("device", kind) not in (CUDA, CPU):
            raise DataError(f"device={table['device']!r} must be 'cuda' or 'cpu'.")
        if table.get("device", kind) != kind:
            return
        sms = self._spec.sms if self._spec else 1
        if "random" in table:
            self._add_random(grid, sms)
            return
        if "seed" in table:
            raise DataError("`seed` only goes with `random`.")
        for point in _points(table, sms, self._room):
            self._room -= 1
            query = _query(point, grid.version, self._spec, self._cache)
            if why := _why_skip(query, self._spec, table):
                self._skipped[query] = why
            else:
                self._keep(query, point)

    def _keep(self, query: Query, point: dict[str, Any]) -> None:
        if not self._queries.get(query):
            self._queries[query] = str(point["model"]) if "model" in point else None

    def _add_random(self, grid: Grid, sms: int) -> None:
        table = dict(grid.table)
        if "sample" in table:
            raise DataError("It has both `random` and `sample`. Keep one.")
        if (total := whole("random", table["random"])) > self._room:
            raise DataError(f"A sweep may hold {MAX_SHAPES:,} shapes. Run several, with --seed.")
        self._room -= total
        named = axis(table.pop("op", random_grids.drawable_ops()), sms, MAX_SHAPES)
        ops = list(dict.fromkeys(resolve_op(name).name for name in named))
        given = _dimensions(table, sms)
        for op, count in random_grids.quotas(ops, total).items():
            _check_given(op, given)
            stream = random_grids.points(op, _seed(table), given)
            missing, why = random_grids.take(stream, count, functools.partial(self._offer, grid))
            self._undrawn[why] += missing

    def _offer(self, grid: Grid, point: dict[str, Any]) -> str | None:
        try:
            query = _query(point, grid.version, self._spec, self._cache)
        except QueryError as error:
            return f"the grid's values do not fit what was drawn ({error})"
        if query in self._queries:
            return f"{query.op} has no more distinct shapes"
        if not (why := _why_skip(query, self._spec, grid.table)):
            self._keep(query, point)
        return why

    def expansion(self) -> Expansion:
        skipped = Counter(why for q, why in self._skipped.items() if q not in self._queries)
        return Expansion(self._queries, skipped + self._undrawn)


def expand(grids: list[Grid], spec: GpuSpec | None, cache: str = "cold") -> Expansion:
    """The distinct queries of a sweep on one GPU, or for None on the CPU."""
    expander = _Expander(spec, cache)
    for grid in grids:
        try:
            expander.add(grid)
        except LatpredError as error:
            raise DataError(f"{grid.where}: {error}") from error
    return expander.expansion()
