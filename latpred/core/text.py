"""Text that a person typed or saved: how its names compare, and which encoding it has."""

from __future__ import annotations

import math
import re
import unicodedata
from pathlib import Path

NOT_UNICODE = (
    "it is not UTF-8, and its bytes do not show which other encoding it has. "
    'Save the file as UTF-8; in Excel, as "CSV UTF-8".'
)

# Excel's plain "CSV" is in the code page of its Windows. A few words of one pass for another's.
_CANDIDATES = ["utf_8", "utf_16", "utf_32", "cp932", "gbk", "cp949", "cp950"]
_CANDIDATES += ["latin_1", *(f"cp{page}" for page in range(1250, 1258))]


def name_key(name: object) -> str:
    """A name without case, spacing or punctuation: "GPU Time (ms)" and gpu_time_ms are one."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).lower())


def encoding_of(sample: bytes) -> str:
    """Unicode or Windows-1252, if the bytes allow no other reading.

    charset-normalizer's own best guess garbles most short names. So where there is a doubt this
    returns UTF-8, which fails to decode, and the user is asked to save the file again.
    """
    import charset_normalizer

    readings = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=_CANDIDATES, preemptive_behaviour=False
    )
    for reading in readings:
        if reading.bom or "utf_8" in reading.could_be_from_charset:
            return "utf-8-sig" if "utf_8" in reading.could_be_from_charset else reading.encoding
    best = [each for each in readings if each.chaos == min(other.chaos for other in readings)]
    # A guess is trusted only for letters that these write alike. The Mac's and DOS's are not.
    certain = len(best) == 1 and {"cp1250", "cp1252", "latin_1"} <= {*best[0].could_be_from_charset}
    return "cp1252" if certain else "utf-8-sig"


def read_text(path: Path) -> str:
    """A small file's text. One that cannot be decoded is a ValueError that says why."""
    content = path.read_bytes()
    try:
        return content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        raise ValueError(NOT_UNICODE) from error
