"""The one place that decodes files as people save them, and writes tables back."""

from latpred.measurements.tables.reading import read_table
from latpred.measurements.tables.writing import check_suffix, write_table

__all__ = ["check_suffix", "read_table", "write_table"]
