"""Write a benchmark's generated tables into a Markdown page."""

import re
from pathlib import Path

import latpred


def markdown(headers, rows, text_columns=1):
    """The columns after the first `text_columns` hold numbers, and are aligned to the right."""
    rule = ["---"] * text_columns + ["--:"] * (len(headers) - text_columns)
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in (headers, *rows))
    return "\n".join([head, f"|{'|'.join(rule)}|", *body])


def replace_section(path: Path, marker: str, text: str) -> None:
    """Put `text` between `<!-- marker -->` and `<!-- /marker -->`."""
    start, end = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    page = path.read_text(encoding="utf-8")
    # A function as the replacement keeps any backslash in the text as it is.
    page, found = re.subn(f"(?s){start}.*{end}", lambda _: f"{start}\n{text}\n{end}", page)
    if not found:
        raise latpred.LatpredError(f"{path} lacks the markers {start} and {end}.")
    path.write_text(page, encoding="utf-8")
