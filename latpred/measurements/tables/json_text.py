"""JSON read a value at a time, so that a large file needs little memory and errors have a line.

ijson streams too, but it gives no line numbers, and it refuses the unescaped quotes and control
characters in the traces that torch writes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from latpred.errors import DataError
from latpred.measurements.tables import files

# A line that opens an object, or a list of objects. Page text may come before it.
START = re.compile(r'^[ \t\xa0|]*(?=\{\s*(?:"|\}|\Z)|\[\s*(?:\{|\[\s*[\[{]|\Z))', re.MULTILINE)
LIST_OF_OBJECTS = re.compile(r"\[\s*\{")

_CHUNK_CHARS = 1 << 20
_LONGEST_TOKEN = 64  # a number or keyword this near the end of the buffer may be incomplete
_LONGEST_MENDED = 1 << 16  # characters of an item whose text is not escaped
_COMMA = re.compile(r"\s*,\s*")
_SPACE = re.compile(r"[\s\ufeff]*")
_CUT_OFF = "the file ends in the middle of its JSON: it is cut off. Copy or write it again."


class BadJson(DataError):
    """The text breaks JSON's grammar, and is not merely cut off."""


def _too_deep(value: Any, depth: int) -> bool:
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        if depth > files.MAX_DEPTH:
            return True
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return False


class JsonStream:
    """A cursor in JSON text. The standard library parses each value; this walks between them."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path = path
        self._text = text
        self._buffer = ""
        self._at = 0
        self._counted = 0
        self._line = 1
        self._depth = 0
        # The profiler writes kernel names and stack frames without escaping control characters.
        self._decode = json.JSONDecoder(strict=False).raw_decode

    @property
    def line(self) -> int:
        self._line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def fault(self, cause: str) -> DataError:
        return files.fault(self.path, self.line, cause)

    def _read_more(self) -> bool:
        pending = len(self._buffer) - self._at
        if pending > files.MAX_RECORD_CHARS:
            limit = files.MAX_RECORD_CHARS >> 20
            raise self.fault(f"one value is longer than the limit of {limit} MB.")
        more = self._text.read(max(_CHUNK_CHARS, pending))
        if more:
            self._line = self.line
            self._buffer = self._buffer[self._at :] + more
            self._at = self._counted = 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        """Whether the next few characters, after any space, match."""
        if self.peek() and len(self._buffer) - self._at < _LONGEST_TOKEN:
            self._read_more()
        return bool(pattern.match(self._buffer, self._at))

    def rest_of_line(self) -> str:
        while (end := self._buffer.find("\n", self._at)) < 0 and self._read_more():
            pass
        end = len(self._buffer) if end < 0 else end
        text, self._at = self._buffer[self._at : end], end
        return text

    def skip(self, chars: int) -> None:
        while len(self._buffer) - self._at < chars and self._read_more():
            pass
        self._at += chars

    def value(self) -> Any:
        self.peek()
        too_deep = f"its JSON is nested deeper than the limit of {files.MAX_DEPTH} levels."
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                open_ended = error.msg.startswith("Unterminated")
                near_end = open_ended or error.pos > len(self._buffer) - _LONGEST_TOKEN
                if near_end and self._read_more():
                    continue
                raise self._syntax_fault(error, open_ended) from error
            except RecursionError:
                raise self.fault(too_deep) from None
            except ValueError as error:
                raise self.fault("a number has thousands of digits.") from error
            if end <= len(self._buffer) - _LONGEST_TOKEN or not self._read_more():
                break
        opened = self._buffer.count("[", self._at, end) + self._buffer.count("{", self._at, end)
        if self._depth + opened > files.MAX_DEPTH and _too_deep(value, self._depth):
            raise self.fault(too_deep)
        self._at = end
        return value

    def _syntax_fault(self, error: json.JSONDecodeError, open_ended: bool) -> DataError:
        start, rest = self.line, self._buffer[error.pos : error.pos + _LONGEST_TOKEN]
        at_end = error.pos + len(rest) == len(self._buffer) and not re.search(r"[\]}]", rest)
        if open_ended or at_end:
            self._at = max(self._at, len(self._buffer[: error.pos + 1].rstrip()) - 1)
            return self.fault(_CUT_OFF)
        self._at = error.pos
        began = f" in the record that starts on line {start}" if self.line != start else ""
        cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at")
        return BadJson(self.fault(f"bad JSON{began}: {cause} at {rest[:30]!r}."))

    def _expect(self, char: str) -> None:
        if not self.take(char):
            found = self.peek()
            raise self.fault(f"bad JSON: expected {char!r}, not {found!r}." if found else _CUT_OFF)

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        self._depth += 1
        while not self.take(closing):
            yield
            if not self.take(","):
                self._expect(closing)
                break
        self._depth -= 1

    def items(self) -> Iterator[None]:
        """Stop before each item of a list; the caller reads it."""
        return self._members("[", "]")

    def numbered_items(self, unescaped: re.Pattern[str] | None = None) -> Iterator[tuple[int, Any]]:
        """Each item of a long list, with its line.

        Where an item is not JSON, the first group of `unescaped` is text that its writer may have
        left unescaped.
        """
        for _ in self.items():
            self.peek()
            yield from self._buffered_items()
            yield self.line, self._mended_value(unescaped) if unescaped else self.value()

    def _buffered_items(self) -> Iterator[tuple[int, Any]]:
        """A fast path, for valid items that have another after them in the buffer."""
        buffer, decode, room = self._buffer, self._decode, files.MAX_DEPTH - self._depth
        line, at = self.line, self._at
        while True:
            try:
                value, end = decode(buffer, at)
            except (ValueError, RecursionError):
                break
            comma = _COMMA.match(buffer, end)
            if not comma or buffer[comma.end() : comma.end() + 1] != "{":
                break
            if buffer.count("[", at, end) + buffer.count("{", at, end) > room:
                break
            yield line, value
            line += buffer.count("\n", at, comma.end())
            at = comma.end()
        self._line, self._at, self._counted = line, at, at

    def _mended_value(self, unescaped: re.Pattern[str]) -> Any:
        """The next value. If it is not JSON, its unescaped text is first escaped."""
        if len(self._buffer) - self._at < _LONGEST_MENDED:
            self._read_more()
        start = self._at
        text = self._buffer[start : start + _LONGEST_MENDED]
        match = unescaped.match(text)
        if match and re.search(r'["\\]', match[1]) and not self._starts_with_json(text):
            escaped = json.dumps(match[1])[1:-1]
            mended = text[: match.start(1)] + escaped + text[match.end(1) :]
            if self._starts_with_json(mended):
                value, end = self._decode(mended)
                self._at = start + end - (len(mended) - len(text))
                return value
        return self.value()

    def _starts_with_json(self, text: str) -> bool:
        try:
            self._decode(text)
        except (ValueError, RecursionError):
            return False
        return True

    def keys(self) -> Iterator[Any]:
        """Each key of an object; the caller reads its value."""
        for _ in self._members("{", "}"):
            key = self.value()
            self._expect(":")
            yield key

    def pass_over(self) -> None:
        """Skip a value whose lists may be too long to hold."""
        if self._depth >= files.MAX_DEPTH or self.peek() not in ("[", "{"):
            self.value()
        elif self.peek() == "[":
            for _ in self.numbered_items():
                pass
        else:
            for _ in self.keys():
                self.pass_over()


def records(path: Path, start: int) -> tuple[list[dict[str, Any]], list[int]]:
    """The objects from character `start` on, and the line that each starts on.

    They may come one after another or in a list, with a web page's text below them.
    """
    found: list[dict[str, Any]] = []
    lines: list[int] = []
    prose: DataError | None = None

    def read_one() -> None:
        if prose:
            raise prose
        if len(found) == files.MAX_ROWS:
            raise files.too_many_rows(path)
        stream.peek()
        lines.append(stream.line)
        found.append(stream.value())
        if not isinstance(found[-1], dict):
            raise files.fault(path, lines[-1], "expected a JSON object with named fields.")

    with files.open_text(path) as text:
        stream = JsonStream(path, text)
        stream.skip(start)
        while char := stream.peek():
            if char == "{":
                read_one()
            elif char == "[" and not found:
                for _ in stream.items():
                    read_one()
            elif not (stream.take("|") or stream.take(",")):
                words = stream.rest_of_line()
                stray = stream.fault(f"expected a JSON object, not {words[:40]!r}.")
                if '":' in words or stream.line > files.MAX_ROWS:
                    raise stray
                if not (words.startswith(("#", "//")) or words.strip(" |").isdigit()):
                    prose = prose or stray
    return found, lines
