"""What `latpred collect` prints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from latpred.cli import output
from latpred.cli.output import say, warn

if TYPE_CHECKING:
    from latpred.collectors.sweeps.planning import SweepPlan

_NAMED_REASONS = 10
_IN_BATCHES = "They run in batches, whose duration is not predicted."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe(plan: SweepPlan) -> Iterator[str]:
    name = plan.spec.id if plan.spec else "cpu"
    if plan.queries:
        estimate = f"Predicted duration: about {_duration(plan.duration_s)} (an analytic estimate)."
        yield (
            f"{name}: {_count(len(plan.queries), 'shape')} to measure on "
            f"{_count(plan.workers, 'worker')}. {_IN_BATCHES if plan.batched else estimate}"
        )
    else:
        yield f"{name}: nothing to measure."
    if plan.measured_before:
        yield f"  {plan.measured_before:,} already measured; --again repeats them."
    if plan.failed_before:
        yield f"  {plan.failed_before:,} failed before; --retry-failed tries them again."
    for reason, count in plan.skipped.most_common():
        yield f"  {count:,} skipped: {reason}."


def show_dry_run(plans: list[SweepPlan], budget_s: float, as_json: bool) -> None:
    from latpred.collectors.sweeps.planning import kernel_ms

    documents = []
    for plan in plans:
        fitting = list(plan.queries) if plan.batched else plan.within(budget_s)
        shapes = [(query, kernel_ms(query, plan.spec)) for query in fitting]
        documents.append(
            {
                "gpu": plan.spec.id if plan.spec else "cpu",
                "predicted_duration_s": None if plan.batched else min(plan.duration_s, budget_s),
                "shapes": [query.to_row() | {"analytic_ms": ms} for query, ms in shapes],
                "beyond_budget": len(plan.queries) - len(fitting),
                "measured_before": plan.measured_before,
                "failed_before": plan.failed_before,
                "skipped": dict(plan.skipped),
            }
        )
        if not as_json:
            # Plain lines: a table of thousands of rows takes seconds to lay out.
            for query, time_ms in shapes:
                say(f"{query} ({query.backend}, {query.cache}): ~{output.format_ms(time_ms)} ms")
            for line in describe(plan):
                say(line)
            if len(fitting) < len(plan.queries):
                say(f"  The {len(fitting):,} listed should fit the {_duration(budget_s)} budget.")
    if as_json:
        output.print_json({"plans": documents})


def _failure_lines(failures: list[dict[str, str]]) -> Iterator[str]:
    """A line for each reason, since a library refuses many shapes in the same words."""
    queries: dict[str, list[str]] = {}
    for failure in failures:
        queries.setdefault(failure["reason"], []).append(failure["query"])
    by_count = sorted(queries.items(), key=lambda item: -len(item[1]))
    for reason, (first, *others) in by_count[:_NAMED_REASONS]:
        yield f"Failed: {first}{f' and {len(others):,} more' if others else ''}. {reason}"
    if rest := sum(len(alike) for _, alike in by_count[_NAMED_REASONS:]):
        yield f"{rest:,} more failed; each stored row has its reason."


def show_summary(facts: dict[str, Any], lost_hosts: list[str], again: bool, batch: bool) -> None:
    from latpred.measurements.store import store

    names = ("gpu", "op", "measured", "failed", "noisy", "throttled")
    if facts["groups"]:
        rows = [
            [group[name] for name in names]
            + ["-" if group["mape_percent"] is None else f"{group['mape_percent']:.1f}%"]
            for group in facts["groups"]
        ]
        output.print_table([*names, "mean error"], rows)
    if facts["predictor"]:
        say(f"The error on the new rows is that of {facts['predictor']}.")
    if events := facts["timers"].get("events"):
        say(f"The profiler saw no kernels for {_count(events, 'shape')}; CUDA events timed them.")
    if batch and (alone := facts["measured"] - facts["batched"]):
        say(f"{_count(alone, 'shape')} could not be timed in a batch, and ran alone.")
    if facts["shared"]:
        warn(f"Another process was on the GPU for {_count(facts['shared'], 'shape')}.")
    for line in _failure_lines(facts["failures"]):
        say(line)
    for host, sentence in zip(lost_hosts, facts["lost"], strict=True):
        warn(sentence.replace("<host>", host, 1))
    say(
        f"Measured {_count(facts['measured'], 'shape')} in {_duration(facts['seconds'])}; "
        f"{facts['failed']:,} failed. The store is {store.folder()}."
    )
    if facts["left"]:
        cause = "Interrupted" if facts["interrupted"] else "Stopped"
        rerun = "--again starts over each time." if again else "The same command resumes."
        say(f"{cause} with {facts['left']:,} left. {rerun}")


def show_supported(as_json: bool) -> None:
    from latpred.collectors.benchmarks import BACKENDS, REGISTRY, UNREGISTERED
    from latpred.core.dtypes import DTYPES
    from latpred.ops import OPS

    table = {}
    for op in OPS:
        dtypes = REGISTRY[op].dtypes if op in REGISTRY else {}
        missing = [name for name in DTYPES if not any(name in have for have in dtypes.values())]
        table[op] = {backend: dtypes.get(backend, ()) for backend in BACKENDS}
        table[op]["cannot be collected"] = tuple(missing)
    if as_json:
        output.print_json(table)
        return
    rows = []
    for op in (op for op in OPS if op in REGISTRY):
        backends: dict[tuple[str, ...], list[str]] = {}
        for backend, names in REGISTRY[op].dtypes.items():
            backends.setdefault(names, []).append(backend)
        rows += [[op, " ".join(alike), " ".join(names)] for names, alike in backends.items()]
    output.print_table(["op", "backends", "dtypes"], rows)
    say("No other dtype can be collected, and nor can these ops.")
    for op, why in UNREGISTERED.items():
        say(f"{op}: {why}.")
