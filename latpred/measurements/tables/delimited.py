"""Finding a table in text: its header, its separator and its rows, among titles and page text."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from latpred.core.text import name_key
from latpred.measurements.tables import files, numbers

SPACES = " "
_SEPARATORS = (",", ";", "\t", "|", SPACES)
MAX_TITLE_LINES = 50_000  # of other text, above the header
_MAX_COLUMNS = 50_000
_VIEWER_CHARS = 50_000  # how far into a page the header of Hugging Face's viewer is looked for
_END = "\x00end of file"
# Table rules, code fences, comments and Nsight Compute's messages.
_DECORATION = re.compile(r"\s*(?:[-=+|:\s]+$|```|~~~|#|==[A-Z]+==)")
# Hugging Face's data viewer follows each column's name with its type and range.
_VIEWER_COLUMN = re.compile(
    r"(?<!\w)(\w+)\s+(?:string(?:classes|lengths|date)|(?:float|u?int)(?:8|16|32|64)|bool|null)\b"
)


class Header(NamedTuple):
    names: list[str]
    separator: str
    line: int  # the last line before the rows


def split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return line.split()
    if separator == "|":
        return [cell.strip() for cell in line.strip().removeprefix("|").split("|")]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _viewer_header(head: str, wanted: list[set[str]]) -> Header | None:
    """The header of a table that was copied from Hugging Face's data viewer."""
    matches: list[re.Match[str]] = []
    for match in _VIEWER_COLUMN.finditer(head, 0, _VIEWER_CHARS):
        if matches and match.start() - matches[-1].end() > 60:
            break
        if match.group(1) != "null":
            matches.append(match)
    names = [match.group(1) for match in matches]
    if not any(columns <= set(map(name_key, names)) for columns in wanted):
        return None
    line = head.count("\n", 0, matches[-1].end()) + 1
    for at, text in enumerate(head.split("\n", line + 10)[line : line + 10]):
        for separator in "|\t":
            if text.count(separator) >= len(names) - 1:
                return Header(names, separator, line + at)
    return None


def find_header(head: str, headers: Sequence[Collection[str]]) -> Header | None:
    """The first line that has all the columns of one of `headers`."""
    wanted = [set(map(name_key, columns)) for columns in headers]
    if "stringclasses" in head[:_VIEWER_CHARS] and (header := _viewer_header(head, wanted)):
        return header
    spaced: Header | None = None
    for at, line in enumerate(head.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES], 1):
        squashed = name_key(line)
        near = [keys for keys in wanted if all(name in squashed for name in keys)]
        for separator in _SEPARATORS if near else ():
            names = split(line.lstrip("#\ufeff"), separator)
            if len(names) > _MAX_COLUMNS or not any(
                keys <= set(map(name_key, names)) for keys in near
            ):
                continue
            if separator != SPACES:
                return Header(names, separator, at)
            # A title such as "GPU op timings" also splits at spaces, so that is the last resort.
            if not re.search("[,;:=]", line) and (not spaced or len(names) > len(spaced.names)):
                spaced = Header(names, separator, at)
    return spaced


class _Lines:
    """The lines after the header, then a marker that an unclosed quote would swallow."""

    def __init__(self, path: Path, text: TextIO) -> None:
        self.path, self.text = path, text
        self.number = 0
        self.last = ""

    def __iter__(self) -> Iterator[str]:
        while line := self.text.readline(files.MAX_RECORD_CHARS):
            self.number += 1
            if len(line) == files.MAX_RECORD_CHARS:
                limit = files.MAX_RECORD_CHARS >> 20
                raise files.fault(self.path, self.number, f"it is over the limit of {limit} MB.")
            self.last = line
            yield line.replace("\x00", "")
        yield _END


def _cells(lines: _Lines, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells. A quoted cell may span several lines."""
    source = iter(lines)
    while lines.number < header.line:
        next(source)
    quoted = header.separator not in (SPACES, "|")
    rows: Iterator[list[str]] = (split(line, header.separator) for line in source)
    if quoted:
        csv.field_size_limit(max(csv.field_size_limit(), files.MAX_RECORD_CHARS))
        rows = csv.reader(source, delimiter=header.separator, skipinitialspace=True)
    while True:
        start = lines.number + 1
        try:
            cells = next(rows)
        except csv.Error as error:
            raise files.fault(lines.path, start, f"cannot split it: {error}.") from error
        if lines.number < start:
            return
        if cells and cells[-1].endswith(_END):
            cause = "a quote opens and never closes. The file may be cut off."
            raise files.fault(lines.path, start, cause)
        yield start, [cell.strip() for cell in cells]


def _is_prose(cells: list[str], header: Header, above: list[str]) -> bool:
    """Whether a line is page text or a footnote, and not a row, whole or damaged."""
    full = len(cells) == len(header.names)
    if full and header.separator != SPACES:
        return " " in cells[0] and not any(cells[1:])
    if above and cells[0] and above[0].startswith(cells[0]):
        return False
    # A row that was pasted with another separator is damaged, and no footnote.
    others = (separator for separator in _SEPARATORS[:-1] if separator != header.separator)
    if any(len(split(cells[0], other)) == len(header.names) > 2 for other in others):
        return False
    figures = sum(numbers.parse(cell) is not None for cell in cells)
    if header.separator == SPACES:
        return figures < 2
    return len(cells) == 1 or (" " in cells[0] and figures < 2 and len(cells) < len(header.names))


def read_rows(path: Path, header: Header) -> tuple[list[list[str]], list[int], list[int]]:
    """The rows below the header, their line numbers, and the lines of text that follow them."""
    width = len(header.names)
    rows: list[list[str]] = []
    starts: list[int] = []
    prose: list[int] = []
    lengths = {width}
    shared: dict[str, str] = {}  # one copy of a kernel's name, however many rows repeat it
    files.check_lines(path)
    with files.open_text(path) as text:
        lines = _Lines(path, text)
        for start, cells in _cells(lines, header):
            if not any(cells) or (_DECORATION.match(lines.last) and _is_decoration(cells, width)):
                continue
            if cells[0].lstrip("\ufeff") == header.names[0] and cells[1:] == header.names[1:]:
                prose.clear()  # files joined end to end
                continue
            if _is_prose(cells, header, rows[-1] if rows else []):
                prose.append(start)
                continue
            if prose:
                cause = (
                    f"it is not a row of {width} cells, yet more rows follow. Mend or delete it."
                )
                raise files.fault(path, prose[0], cause)
            count = f"it has {len(cells)} cells where the header has {width}"
            if len(cells) == 1 and any(other in cells[0] for other in _SEPARATORS[:-1]):
                fix = f"Separate them with {header.separator!r}, as the header does."
                raise files.fault(path, start, f"{count}. {fix}")
            if any(cells[width:]):
                fix = f"Put quotes round any value that holds {header.separator!r}."
                raise files.fault(path, start, f"{count}. {fix}")
            if len(cells) < width and len(cells) not in lengths:
                # Rows may leave out their last cells, unless spaces hide which ones are missing.
                if not lines.last.endswith("\n") or header.separator == SPACES:
                    raise files.fault(path, start, f"{count}. The file may be cut off.")
                lengths.add(len(cells))
            cells = cells[:width] + [""] * (width - len(cells))
            rows.append([shared.setdefault(cell, cell) for cell in cells])
            starts.append(start)
    return rows, starts, prose


def _is_decoration(cells: list[str], width: int) -> bool:
    """A row whose first cell merely starts with # is still a row."""
    return len(cells) != width or not any(cell.strip("-=+: ") for cell in cells[1:])
