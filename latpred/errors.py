"""Every error that a user can cause."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class LatpredError(Exception):
    """Something the caller can put right. The message names the cause and the fix."""


class QueryError(LatpredError, ValueError):
    """An op, shape, GPU, dtype or backend that cannot be answered as given."""


class DataError(LatpredError, ValueError):
    """A file or table that cannot be read, fetched or trained on."""


class ModelError(LatpredError):
    """A trained model that is missing, damaged or has nothing on the op."""


class MissError(LatpredError):
    """Raised by `on_miss="raise"` for a query that would need measuring."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the near matches of `word`, or failing that every choice."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(word)[:100].lower(), by_lower, n=3, cutoff=0.6)
    if near:
        return f"Did you mean {' or '.join(by_lower[name] for name in near)}?"
    return f"Choose from: {', '.join(by_lower.values())}."
