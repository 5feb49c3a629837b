"""What to distrust about a torch program's total, in a sentence or two.

Such a program has hundreds of distinct kernels. Their own notes stay in the `notes` column.
"""

from __future__ import annotations

import pandas as pd

from latpred.schedule.own_data import percent

NOTED_SHARE = 0.05  # of the time, below which a doubt changes no decision
_NAMED_OPS = 3
_NEGLIGIBLE_SHARE = 0.01  # of the time, for the upper end of an estimate


def share_and_ops(ops: pd.DataFrame) -> tuple[float, str]:
    """The share of the time that these rows take, and the ops that take the most of it."""
    shares = ops.groupby("op")["share"].sum().sort_values(ascending=False)
    more = f" and {len(shares) - _NAMED_OPS} more" if len(shares) > _NAMED_OPS else ""
    return float(shares.sum()), ", ".join(shares.index[:_NAMED_OPS]) + more


def doubts(ops: pd.DataFrame, gpu: str) -> list[str]:
    rough = ops["pricing"].isin(["bandwidth", "flops", "link"])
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
    return [f"{', and '.join(clauses)}. Allow for the whole interval."] if clauses else []


def unpriced(ops: pd.DataFrame) -> list[str]:
    """The note that comes first. It leaves out only torch's own operators that cannot matter."""
    rough = ops[ops["pricing"] == "bandwidth"]
    most_ms = rough.groupby("op")["high_ms"].sum().sort_values(ascending=False)
    least_ms = _NEGLIGIBLE_SHARE * ops["gpu_time_ms"].sum()
    names = [str(op) for op, ms in most_ms.items() if ms >= least_ms or not _is_torchs(str(op))]
    if not names:
        return []
    rough = rough[rough["op"].isin(names)]
    return [
        f"{', '.join(names)}: not modelled. {percent(rough['share'].sum()).capitalize()} of the "
        f"time is a bandwidth estimate of {rough['gpu_time_ms'].sum():,.3f} ms, which could be as "
        f"much as {rough['high_ms'].sum():,.3f} ms. Say what {'each' if names[1:] else 'it'} runs "
        "with stand_ins, or time it for latpred.learn."
    ]


def _is_torchs(operator: str) -> bool:
    return operator.startswith("aten::")
