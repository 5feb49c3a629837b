"""The variables that every prediction must look at, read without `os.environ`'s overhead."""

from __future__ import annotations

import os

_ENVIRON = os.environ
# CPython keeps the variables in a plain dict, which is ten times quicker to ask for a missing one.
_RAW: dict[object, object] | None = getattr(_ENVIRON, "_data", None)
_HOME, _MODEL = map(getattr(_ENVIRON, "encodekey", str), ("LATPRED_HOME", "LATPRED_MODEL"))


def fingerprints() -> tuple[object, object]:
    """Values that change whenever LATPRED_HOME and LATPRED_MODEL do; None for one that is unset."""
    if _RAW is not None and os.environ is _ENVIRON:
        return _RAW.get(_HOME), _RAW.get(_MODEL)
    return os.environ.get("LATPRED_HOME"), os.environ.get("LATPRED_MODEL")
