"""Any file of rows, as cells under the file's own column names."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from latpred.core.text import name_key
from latpred.core.version import PREDICTED_MARK
from latpred.errors import DataError
from latpred.measurements.tables import delimited, files, json_text, numbers

# What a spreadsheet would run as a formula. Writing adds an apostrophe, and reading removes it.
FORMULA = re.compile(r"'*[=+\-@\t\r]")

# Given a table's header and one name in it: whether the caller will discard that column.
IsDropped = Callable[[Sequence[str], str], bool]


@dataclasses.dataclass(frozen=True)
class Table:
    """`cells` is indexed by line number, or by row number for Parquet. Empty cells are missing."""

    path: Path
    cells: pd.DataFrame
    row_word: str = "line"
    separator: str = ""
    title: str = ""  # the text above the data
    notes: tuple[str, ...] = ()
    marks: frozenset[str] = frozenset()  # decimal marks that the rest of the file is known to use

    def fault(self, line: int | None, cause: str) -> DataError:
        return files.fault(self.path, line, cause, self.row_word)

    def has(self, names: Iterable[str]) -> bool:
        """Whether it has all these columns, in any case and spacing."""
        return set(map(name_key, names)) <= set(map(name_key, self.cells.columns))

    def named(self, names: Iterable[str]) -> Table:
        """The table with these spellings for the columns that differ only in case and spacing."""
        exact = dict.fromkeys(names)  # a learned op may have both a K and a k
        spelling = {name_key(name): name for name in exact}
        cells = self.cells.rename(
            columns=lambda name: name if name in exact else spelling.get(name_key(name), name)
        )
        if cells.columns.has_duplicates:
            twice = cells.columns[cells.columns.duplicated()][0]
            raise self.fault(None, f"it has two columns named {twice!r}. Keep one.")
        return dataclasses.replace(self, cells=cells)

    def with_numbers(
        self, whole: Collection[str] = (), real: Collection[str] = (), *, strict: bool = True
    ) -> Table:
        """The table with those columns as numbers. Other text is an error if `strict`, or stays."""
        texts = {
            name: list(dict.fromkeys(c for c in self.cells[name].tolist() if isinstance(c, str)))
            for name in (*whole, *real)
            if name in self.cells and self.cells[name].dtype.kind not in "iuf"
        }
        marks = {name: numbers.decimal_marks(column) for name, column in texts.items()}
        for name in texts.keys() & set(whole):
            # 4,096 is no whole number if its comma is a decimal mark.
            if any(numbers.ambiguous_mark(t) == "," and t[-3:] != "000" for t in texts[name]):
                marks[name] = marks[name] or {"."}
        in_file = set(self.marks).union(*marks.values())
        cells = self.cells.copy(deep=False)
        for name, column in texts.items():
            proven = marks[name] or in_file
            values = {text: self._number(name, text, proven, name in whole) for text in column}
            parsed = [values[c] if isinstance(c, str) else c for c in cells[name].tolist()]
            parsed = [None if cell is pd.NA else cell for cell in parsed]
            odd = [at for at, cell in enumerate(parsed) if not _is_number(cell)]
            if odd and strict:
                shown = repr(parsed[odd[0]])[:60]
                raise self.fault(cells.index[odd[0]], f"{name} is {shown}, which is not a number.")
            cells[name] = pd.Series(parsed, cells.index, dtype=object if odd else float)
        return dataclasses.replace(self, cells=cells)

    def text(self, name: str) -> pd.Series:
        """A column as text, with "" for an empty cell or an absent column."""
        cells = self.cells[name].tolist() if name in self.cells else [""] * len(self.cells)
        texts = ["" if cell is None or cell is pd.NA else str(cell) for cell in cells]
        kept = ["" if numbers.is_nothing(text) else text for text in texts]
        return pd.Series(kept, self.cells.index, dtype=object)

    def _number(self, name: str, text: str, marks: set[str], whole: bool) -> float | str | None:
        """The cell as a number, or else as it is. `marks` are the file's known decimal marks."""
        if numbers.is_nothing(text):
            return None
        mark = next(iter(marks)) if len(marks) == 1 else "."
        if len(marks) != 1 and (written := numbers.ambiguous_mark(text)):
            # With no other number to go by, only a usual pairing of mark and separator is trusted.
            semicolons = self.separator == ";"
            # That is a comma that groups a size's digits, or one that marks a time's decimals
            # between semicolons. A point is decimal, except in a size between semicolons.
            usual = whole != semicolons if written == "," else not (whole and semicolons)
            if marks or not usual:
                line = self.cells.index[self.cells[name].tolist().index(text)]
                grouped, decimal = text.replace(written, ""), text.replace(written, ".")
                raise self.fault(
                    line,
                    f"{name} is {text!r}, which is ambiguous: {grouped} or {decimal}, and the "
                    f"other numbers do not say which. Write {grouped} or {decimal}0.",
                )
            mark = written if semicolons else "."
        value = numbers.parse(text, mark)
        return text if value is None else value


def _is_number(cell: object) -> bool:
    if isinstance(cell, float) or cell is None or cell is pd.NA:
        return True
    return isinstance(cell, int) and not isinstance(cell, bool) and abs(cell) < 1e300


def _parquet(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            parquet = pq.ParquetFile(file)
            about = parquet.metadata
            if about.num_rows > files.MAX_ROWS:
                raise files.too_many_rows(path)
            groups = map(about.row_group, range(about.num_row_groups))
            if sum(group.total_byte_size for group in groups) > files.MAX_BYTES:
                raise files.too_large(path)
            cells = parquet.read(use_threads=False).to_pandas(use_threads=False)
    except DataError:
        raise
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise files.fault(path, None, f"its Parquet is damaged or cut off ({error})") from error
    cells = cells.reset_index(drop=cells.index.names == [None]).rename(columns=str)
    return Table(path, cells.set_axis(np.arange(1, len(cells) + 1)), "row")


def _tidy(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    if not cell.isascii():
        # A lone surrogate, which JSON can spell, cannot be written to Parquet.
        cell = unicodedata.normalize("NFC", cell.encode(errors="replace").decode())
    return cell.strip() or None


def _json(path: Path, head: str, start: int) -> Table:
    records, lines = json_text.records(path, start)
    files.check_all_decoded(path)
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) * len(records) > 100 * files.MAX_ROWS:
        raise files.fault(path, None, f"its records have {len(names):,} different fields.")
    columns = {
        _tidy(name) or "": pd.Series([_tidy(r.get(name)) for r in records], lines, dtype=object)
        for name in names
    }
    return Table(path, pd.DataFrame(columns, pd.Index(lines)), title=head[:start])


def _delimited(path: Path, head: str, header: delimited.Header, is_dropped: IsDropped) -> Table:
    rows, lines, prose = delimited.read_rows(path, header)
    grid = np.array(rows, dtype=object).reshape(len(rows), len(header.names))
    names, columns = [], []
    for at, name in enumerate(header.names):
        codes, texts = pd.factorize(grid[:, at])
        if not (name + "".join(texts)).isascii() and not is_dropped(header.names, name):
            for line, text in zip([header.line, *lines], [name, *grid[:, at]], strict=True):
                files.check_decoded(path, line, text)
        if name or any(texts):
            plain = [t[1:] if t[:1] == "'" and FORMULA.match(t) else _tidy(t) for t in texts]
            names.append(_tidy(name) or f"column_{at + 1}")
            columns.append(np.array(plain, dtype=object)[codes])
    cells = pd.DataFrame(dict(enumerate(columns)), pd.Index(lines, dtype=int), dtype=object)
    notes = (f"The text from line {prose[0]} on is not part of the table.",) if prose else ()
    title = "\n".join(head.split("\n", header.line)[: header.line - 1])
    return Table(path, cells.set_axis(names, axis=1), "line", header.separator, title, notes)


def load_table(
    path: Path, headers: Sequence[Collection[str]], is_dropped: IsDropped = lambda *_: False
) -> Table | None:
    """Read Parquet, JSON or delimited text, whatever the file's suffix.

    In text, the header is the first line with all the columns of one of `headers`. The result is
    None if there is no such line. The caller has checked the file's size. A simulator's profile
    that latpred wrote is refused, since it would pass for that simulator's measurements.
    So is text that cannot be decoded, except in a column that the caller drops.
    """
    table = _load(path, [*headers, (PREDICTED_MARK,)], is_dropped)
    if table is not None and table.has([PREDICTED_MARK]):
        raise table.fault(
            None,
            f"`latpred export` wrote it (it has the column {PREDICTED_MARK}): its times are "
            "predictions, and cannot pass as measurements.",
        )
    return table


def _load(path: Path, headers: Sequence[Collection[str]], is_dropped: IsDropped) -> Table | None:
    if files.first_bytes(path).startswith(files.PARQUET_MAGIC):
        return _parquet(path)
    head = files.head(path)
    json_start = json_text.START.search(head)
    header = delimited.find_header(head[: json_start.start()] if json_start else head, headers)
    if json_start and not header:
        try:
            table = _json(path, head, json_start.end())
            if any(map(table.has, headers)) or not (header := delimited.find_header(head, headers)):
                return table
        except DataError:
            # A profiled program may print what looks like JSON before the table.
            header = delimited.find_header(head, headers)
            if not header or any(mark in "".join(header.names) for mark in "{}:"):
                raise
    return _delimited(path, head, header, is_dropped) if header else None


def first_words(path: Path) -> tuple[int, str]:
    """The first line of text and its number, to show what a foreign file holds."""
    head = files.head(path)
    text = head.lstrip()
    return head.count("\n", 0, len(head) - len(text)) + 1, text.partition("\n")[0][:80]
