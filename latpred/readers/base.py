"""What a reader of a public source's format returns."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import pandas as pd


class Rows(NamedTuple):
    """Checked measurements, and how many of the file's rows were left out for each reason."""

    frame: pd.DataFrame
    skipped: Counter[str]
