"""Numbers as people write them: either decimal mark, and any grouping of digits."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable

_MAX_CHARS = 400  # longer text is no number, and is not worth matching
_NOTHING = {"", "null", "none", "nan", "n/a", "na", "<na>", "-", "\u2014"}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# 1,234 and 1.234 are each a thousand in one country and about one in another.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
# Groups of two come from the Indian system: 24,30,464.
_WRITTEN = {
    mark: re.compile(
        rf"([-+]?(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{2,3}})*[{group} '\u2019]\d{{3}}))"
        rf"(?:[{mark}](\d+))?([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


def _tidy(text: str) -> str:
    return (text if text.isascii() else unicodedata.normalize("NFKC", text)).strip()


def is_nothing(text: str) -> bool:
    """Whether the text is one of the ways to write an empty cell."""
    return text.strip().lower() in _NOTHING


def parse(text: str, mark: str = ".") -> float | None:
    """The number, or None for other text. `mark` decides only what could be read both ways."""
    text = _tidy(text)
    if len(text) > _MAX_CHARS:
        return None
    for decimal in (mark, "," if mark == "." else "."):
        if decimal == "." and _PLAIN.fullmatch(text):
            return float(text)
        if match := _WRITTEN[decimal].fullmatch(text):
            whole, fraction, exponent = match.groups("")
            return float(re.sub(r"[^-+\d]", "", whole) + f".{fraction}0{exponent}")
    return None


def ambiguous_mark(text: str) -> str | None:
    """The mark in a number such as 1,234, whose meaning depends on the writer's country."""
    match = _AMBIGUOUS.fullmatch(_tidy(text))
    return match.group(1) if match else None


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The decimal marks that these numbers prove to be in use."""
    marks: set[str] = set()
    for text in map(_tidy, texts):
        if ("." in text or "," in text) and len(text) <= _MAX_CHARS:
            fits = [mark for mark, written in _WRITTEN.items() if written.fullmatch(text)]
            marks.update(fits if len(fits) == 1 else ())
    return marks


def number(value: object) -> float:
    """A JSON value as a float, whether written as a number or as text; otherwise NaN."""
    if isinstance(value, str):
        value = parse(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf
