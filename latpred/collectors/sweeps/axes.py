"""The values that one field of a sweep's grid takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from latpred.errors import DataError
from latpred.ops.base import MAX_NUMEL

_FORMS = "{from, to, step}, {from, to, times}, {around, by} or {waves, tile, across, by}"


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def whole(name: str, value: Any, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= MAX_NUMEL:
        raise DataError(f"{name}={value!r} must be a whole number from {least} to {MAX_NUMEL:,}.")
    return value


def axis(value: Any, sms: int, limit: int) -> list[Any]:
    """A value, a generator table, or a list of both, as at most `limit` distinct values."""
    values: list[Any] = []
    for item in listed(value):
        if isinstance(item, list):
            raise DataError("A list of values cannot hold another list.")
        made = _generate(item, sms) if isinstance(item, dict) else [item]
        if len(values) + len(made) > limit:
            raise DataError(f"It has over {limit:,} values. Take larger steps.")
        values += made
    if not values:
        raise DataError("It has no values.")
    # By type too, or `true` would hide behind 1 and escape the check that a size is a number.
    return list({(type(value), value): value for value in values}.values())


def _generate(table: dict[str, Any], sms: int) -> Sequence[int]:
    keys = set(table)
    if keys - {"step"} == {"from", "to"}:
        first, last = whole("from", table["from"], 0), whole("to", table["to"], 0)
        return range(first, last + 1, whole("step", table.get("step", 1)))
    if keys == {"from", "to", "times"}:
        return _geometric(whole("from", table["from"]), whole("to", table["to"]), table["times"])

    by = whole("by", table.get("by", 1))
    if keys - {"by"} == {"around"}:
        edges = [whole("around", edge) for edge in listed(table["around"])]
        return [size for edge in edges for size in (edge - by, edge, edge + by) if size > 0]
    if keys - {"by", "across"} == {"waves", "tile"}:
        tile, across = whole("tile", table["tile"]), whole("across", table.get("across", 1))
        tiles = [max(whole("waves", count) * sms // across, 1) for count in listed(table["waves"])]
        return [count * tile + extra for count in tiles for extra in (0, by)]
    raise DataError(f"A table with {', '.join(table) or 'no keys'} is not one of {_FORMS}.")


def _geometric(first: int, last: int, times: Any) -> list[int]:
    if type(times) not in (int, float) or not 1.01 <= times <= MAX_NUMEL:
        raise DataError(f"times={times!r} must be a number of at least 1.01.")
    sizes, size = [], float(first)
    while round(size) <= last:
        sizes.append(round(size))
        size *= times
    return sizes
