"""Read LATPRED_HOME and LATPRED_MODEL on every call, without the cost of `os.environ.get`.

That would add a third to a single prediction where neither is set, since it raises and catches
two errors for each. CPython keeps the variables, still encoded, in a plain dict.
"""

from __future__ import annotations

import os

_ENVIRON = os.environ
_ENCODED: dict[object, object] | None = getattr(_ENVIRON, "_data", None)
_KEYS = {
    name: getattr(_ENVIRON, "encodekey", str)(name) for name in ("LATPRED_HOME", "LATPRED_MODEL")
}


def encoded_setting(name: str) -> object:
    """A value that changes whenever the variable does, or None if it is unset."""
    # A user's tests may have put a mock in the place of `os.environ`.
    if _ENCODED is not None and os.environ is _ENVIRON:
        return _ENCODED.get(_KEYS[name])
    return os.environ.get(name)
