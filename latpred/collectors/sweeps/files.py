"""Reading a sweep's TOML file into grids."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from latpred.collectors.sweeps.axes import listed
from latpred.core import paths
from latpred.core.text import read_text
from latpred.errors import DataError, suggest
from latpred.ops import FIELDS

# In version 1, which a file without the key is, a quantised GEMM's input is converted already.
VERSION = 2
_MAX_FILE_BYTES = 1 << 20

_TOP_KEYS = ("version", "description", "include", "defaults", "cases", "grid")
_SETTINGS = ("cases", "device", "sample", "random", "seed", "max_gb", "max_tflop")


def variable_keys() -> tuple[str, ...]:
    """The keys that a grid can vary. Asked afresh, because registering an op adds fields."""
    return ("op", "dtype", "backend", "model", *FIELDS)


class Grid(NamedTuple):
    where: str  # for messages
    table: dict[str, Any]  # with its defaults and named cases filled in
    version: int  # of the file that it is from


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(paths.packaged("_sweeps").glob("*.toml"))}


def load(name: str) -> list[Grid]:
    """The grids of a bundled sweep or of a file."""
    return _load(name)[0]


def _load(name: str) -> tuple[list[Grid], dict[str, Any]]:
    """The sweep's grids, and the named cases that a sweep which includes it may use."""
    path = bundled().get(name, Path(name))
    try:
        if not path.is_file():
            raise DataError(f"There is no such file or bundled sweep. {suggest(name, bundled())}")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise DataError("It is over 1 MB. Use ranges, or split it.")
        return _parse(name, tomllib.loads(read_text(path)))
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"Cannot read the sweep {name}: {error}") from error


def _refuse_unknown(table: Any, known: tuple[str, ...], what: str) -> None:
    if not isinstance(table, dict):
        raise DataError(f"{what} must be a table.")
    for key in table:
        if key not in known:
            raise DataError(f"{what} has the unknown key {key!r}. {suggest(key, known)}")


def _parse(name: str, document: dict[str, Any]) -> tuple[list[Grid], dict[str, Any]]:
    _refuse_unknown(document, _TOP_KEYS, "The file")
    version = document.get("version", 1)
    if version not in range(1, VERSION + 1):
        raise DataError(f"Its version is not from 1 to {VERSION}. Upgrade latpred.")
    grids: list[Grid] = []
    cases: dict[str, Any] = {}
    for included in dict.fromkeys(map(str, listed(document.get("include", [])))):
        if included not in bundled():
            raise DataError(f"Only bundled sweeps can be included. {suggest(included, bundled())}")
        more_grids, more_cases = _load(included)
        grids += more_grids
        cases |= more_cases
    if not isinstance(document.get("cases", {}), dict):
        raise DataError("[cases] must be a table of named lists.")
    cases |= document.get("cases", {})
    defaults = document.get("defaults", {})
    _refuse_unknown(defaults, variable_keys() + _SETTINGS, "[defaults]")

    for number, own in enumerate(listed(document.get("grid", [])), 1):
        _refuse_unknown(own, variable_keys() + _SETTINGS, f"Grid {number}")
        table = defaults | own
        if isinstance(named := table.get("cases"), str):
            if named not in cases:
                raise DataError(f"Grid {number} names the cases {named!r}, which [cases] lacks.")
            table["cases"] = cases[named]
        if "cases" in table:
            table = _with_case_defaults(table, [key for key in defaults if key not in own])
        grids.append(Grid(f"Grid {number} of the sweep {name}", table, version))
    if not grids:
        raise DataError("It has no [[grid]] table.")
    return grids, cases


def _with_case_defaults(table: dict[str, Any], defaulted: list[str]) -> dict[str, Any]:
    """A default that some case overrides moves from the grid into the other cases."""
    cases = listed(table["cases"])
    for case in cases:
        _refuse_unknown(case, variable_keys(), "A case")
    moved = {
        key: table[key]
        for key in defaulted
        if any(key in case for case in cases) and not isinstance(table[key], list | dict)
    }
    kept = {key: value for key, value in table.items() if key not in moved}
    return kept | {"cases": [moved | case for case in cases]}
