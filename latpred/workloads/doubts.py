"""What to distrust about a torch program's total, in a sentence or two.

Such a program has hundreds of distinct kernels. Their own notes stay in the `notes` column.
"""

from __future__ import annotations

import pandas as pd

NOTED_SHARE = 0.05  # of the time, below which a doubt changes no decision
_NAMED_OPS = 3


def share_and_ops(ops: pd.DataFrame) -> tuple[float, str]:
    """The share of the time that these rows take, and the ops that take the most of it."""
    shares = ops.groupby("op")["share"].sum().sort_values(ascending=False)
    more = f" and {len(shares) - _NAMED_OPS} more" if len(shares) > _NAMED_OPS else ""
    return float(shares.sum()), ", ".join(shares.index[:_NAMED_OPS]) + more


def doubts(ops: pd.DataFrame, gpu: str) -> list[str]:
    rough = ops["pricing"] == "bandwidth"
    modelled = ops[~rough & (ops["source"] != "measured")]
    unseen = modelled["support"] == "unseen"
    beyond = ~unseen & ~modelled["in_range"].astype(bool)
    clauses = []
    for rows, words in (
        (unseen, f"has no data on {gpu}"),
        (beyond, "is beyond the measured sizes"),
    ):
        share, names = share_and_ops(modelled[rows])
        if share >= NOTED_SHARE:
            clauses.append(f"{share:.0%} of the time {words} ({names})")
    notes = [f"{', and '.join(clauses)}. Allow for the whole interval."] if clauses else []
    share, names = share_and_ops(ops[rough])
    if share >= NOTED_SHARE:
        notes.append(
            f"{share:.0%} of the time is a bandwidth estimate, which can be several times too "
            f"fast, for ops that latpred does not model: {names}."
        )
    return notes
