"""The `*.autotune.json` files that Triton's autotuner keeps when it has `cache_results=True`.

Each is one shape: {"key": [...], "configs_timings": [[config, [median, p20, p80]], ...]}, in ms.
The key has the values of the arguments that `key=` names, and then each tensor's dtype. Neither
their names nor the GPU are in the file.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from latpred.core.dtypes import find_dtype
from latpred.measurements.tables import files
from latpred.measurements.tables.table import Table

SUFFIX = ".autotune.json"
_TENSOR_DTYPE = re.compile(r"torch\.\w+|[bu]?(?:fp|float|int|f)\d+\w*")
_NOT_SETTINGS = ("kwargs", "pre_hook")


def is_this_format(path: Path) -> bool:
    if files.first_bytes(path).startswith(files.PARQUET_MAGIC):
        return False
    return path.name.endswith(SUFFIX) or '"configs_timings"' in files.head(path)[:10_000]


def kernel_of(path: Path) -> str | None:
    return path.name.removesuffix(SUFFIX) if path.name.endswith(SUFFIX) else None


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _trials(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for config, timing in document["configs_timings"]:
        settings = config["kwargs"] | {k: v for k, v in config.items() if k not in _NOT_SETTINGS}
        # A `do_bench` of the user's own may return the time alone.
        time_ms = timing[0] if isinstance(timing, list) else timing
        cells = {name: _cell(value) for name, value in settings.items()}
        yield cells | {"gpu_time_ms": math.inf if time_ms is None else float(time_ms)}


def _load(path: Path) -> tuple[list[Any], pd.DataFrame]:
    try:
        with files.open_text(path) as text:
            document = json.load(text)
        key, rows = list(document["key"]), list(_trials(document))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it is cut off, or is not an autotuner's cache ({type(error).__name__}: {error})."
        raise files.fault(path, None, cause) from error
    if not rows:
        raise files.fault(path, None, "it has no timings. Triton keeps none of a pre_hook's.")
    return key, pd.DataFrame(rows, range(1, len(rows) + 1), dtype=object)


def trials(path: Path) -> pd.DataFrame:
    """A row for each configuration. One that failed has an infinite time."""
    return _load(path)[1].dropna(axis=1, how="all")


def read(path: Path, key_names: Sequence[str]) -> Table:
    """The trials, each with the key's values and the first tensor's dtype."""
    key, cells = _load(path)
    values, tensors = key[: len(key_names)], list(map(str, key[len(key_names) :]))
    is_short = len(values) < len(key_names) or any(str(x).startswith("torch.") for x in values)
    if is_short or not all(map(_TENSOR_DTYPE.fullmatch, tensors)):
        raise files.fault(
            path,
            None,
            f"its key is {str(key)[:200]}, which is not {', '.join(key_names)} and then dtypes. "
            "Name its values in order with key= (--key), as the autotuner's own key= does.",
        )
    shape = dict(zip(key_names, map(_cell, values), strict=True))
    shape["dtype"] = next(filter(None, map(find_dtype, tensors)), None)
    cells = cells.assign(**shape)
    return Table(path, cells, "configuration", title=", ".join(tensors))


def joined(caches: Sequence[Table]) -> Table:
    """One kernel's caches as one table, with each row's file as its index."""
    # A row keeps only its first tensor's dtype, so that must say what the others were.
    tensors: dict[object, Table] = {}
    for cache in caches:
        first = tensors.setdefault(cache.cells["dtype"].iloc[0], cache)
        if first.title != cache.title:
            cause = f"its tensors are {cache.title}, and those of {first.path} are {first.title}."
            raise cache.fault(None, f"{cause} Learn each kind as an op of its own.")
    cells = pd.concat(
        [cache.cells.set_axis([str(cache.path)] * len(cache.cells)) for cache in caches]
    )
    return Table(Path("The cache"), cells, "in")
