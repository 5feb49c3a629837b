"""`latpred collect`."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import output
from latpred.cli.output import JsonFlag, say, warn
from latpred.errors import QueryError

if TYPE_CHECKING:
    from latpred.collectors.planning import Plan
    from latpred.gpu_spec import GpuSpec

_STAND_IN = "H100-SXM"  # what a dry run plans for on a machine without a GPU
_NAMED_FAILURES = 10
_INTERRUPTED = 130


def _text(help: str, *names: str, metavar: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def collect(
    gpu: Annotated[bool, _flag("--gpu", "Measure on a GPU of this machine.")] = False,
    device: Annotated[
        str | None, _text("cpu times real CPU kernels; cuda is --gpu.", metavar="cpu|cuda")
    ] = None,
    index: Annotated[
        str | None, _text("Which GPUs, a worker for each. Default: 0.", metavar="N|N,N|all")
    ] = None,
    sweep: Annotated[
        str | None, _text("smoke, default, full or a TOML file.", metavar="NAME|FILE")
    ] = None,
    misses: Annotated[bool, _flag("--misses", "Measure the queued misses, not a sweep.")] = False,
    cache: Annotated[
        str | None, _text("cold (default): weights come from DRAM.", metavar="cold|warm")
    ] = None,
    budget: Annotated[
        str | None, _text("Stop after this long, such as 5m.", metavar="TIME")
    ] = None,
    timeout: Annotated[
        str | None, _text("Give up on one shape after this long. Default: 2m.", metavar="TIME")
    ] = None,
    dry_run: Annotated[bool, _flag("--dry-run", "List the shapes and the duration.")] = False,
    like: Annotated[str | None, _text("Plan a dry run for this GPU.", metavar="GPU")] = None,
    again: Annotated[bool, _flag("--again", "Measure stored shapes once more.")] = False,
    retry_failed: Annotated[bool, _flag("--retry-failed", "Try failed shapes again.")] = False,
    shard: Annotated[str | None, _text("Do only part I of N of the work.", metavar="I/N")] = None,
    ray: Annotated[str | None, _text("Use a Ray cluster's devices.", metavar="ADDRESS")] = None,
    supported: Annotated[bool, _flag("--supported", "List what can be collected.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure real kernels and store their times. The same command resumes."""
    if supported:
        _show_supported(as_json)
        return
    from latpred.catalog import CPU, resolve_gpu
    from latpred.collectors import planning, runner, session, summary, sweeps
    from latpred.query import check_cache

    kind = _kind(gpu, device)
    for clash, message in (
        (misses and (sweep or cache), "--misses takes no --sweep or --cache: the queue has them."),
        (ray is not None and index, "--ray uses every device of the cluster. Drop --index."),
        (like and (not dry_run or kind == CPU), "--like only goes with --gpu --dry-run."),
    ):
        if clash:
            raise QueryError(message)
    ordinals = session.parse_index("0" if index is None else index)
    selection = planning.Selection(
        planning.Shard() if shard is None else planning.parse_shard(shard),
        math.inf if budget is None else planning.parse_duration_s(budget, "--budget"),
        again,
        retry_failed,
    )
    timeout_s = runner.DEFAULT_TIMEOUT_S
    if timeout is not None:
        timeout_s = planning.parse_duration_s(timeout, "--timeout")
    state = check_cache(cache)
    grids = None if misses else sweeps.load("default" if sweep is None else sweep)

    if dry_run:
        if ray is not None:
            warn("A dry run does not join the cluster, so this plan is for this machine.")
        devices = _dry_devices(kind, ordinals, like)
        _show_dry_run(session.plans(grids, devices, state, selection), selection.budget_s, as_json)
        return
    if grids:  # a mistake in the file should not have to wait for torch to load
        sweeps.expand(grids, None if kind == CPU else resolve_gpu(_STAND_IN))

    with _terminable(), session.workers(kind, ordinals, ray, warn) as groups:
        devices = {session.spec_of(name): len(workers) for name, workers in groups.items()}
        plans = session.plans(grids, devices, state, selection)
        for line in (line for plan in plans for line in _describe(plan)):
            (warn if as_json else say)(line)
        queries = {query: model for plan in plans for query, model in plan.queries.items()}
        with output.progress() as report:
            outcome = runner.run(
                groups, queries, budget_s=selection.budget_s, timeout_s=timeout_s, report=report
            )
    if misses:
        session.settle_queue()
    facts = summary.summarise(outcome.rows)
    facts |= {"left": len(outcome.left), "seconds": outcome.seconds, "lost": outcome.lost}
    facts |= {"interrupted": outcome.interrupted}
    (output.print_json if as_json else _show_summary)(facts)
    if outcome.interrupted:
        raise typer.Exit(_INTERRUPTED)
    if (outcome.lost and outcome.left) or (facts["failed"] and not facts["measured"]):
        raise typer.Exit(1)


def _kind(gpu: bool, device: str | None) -> str:
    kind = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}.get((device or "").strip().lower())
    if device is None and gpu:
        return "cuda"
    if kind is None or (gpu and kind == "cpu"):
        raise QueryError("Say where to measure: either --gpu (with --index N) or --device cpu.")
    return kind


@contextlib.contextmanager
def _terminable() -> Iterator[None]:
    """Schedulers stop a job with SIGTERM; it should end as cleanly as on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _dry_devices(
    kind: str, ordinals: list[int] | None, like: str | None
) -> dict[GpuSpec | None, int]:
    from collections import Counter

    from latpred.catalog import CPU, resolve_gpu
    from latpred.collectors import identity, process
    from latpred.collectors.protocol import DeviceError

    count = len(ordinals or [0])
    if kind == CPU or like:
        return {resolve_gpu(like) if like else None: count}
    try:
        chosen = [d for d in process.visible_gpus() if ordinals is None or d.ordinal in ordinals]
        specs = [identity.known_spec(device) for device in chosen]
        if specs and all(specs):
            return dict(Counter(specs))
        why = "The GPU has no spec until its first sweep." if specs else "No GPU has that --index."
    except DeviceError as error:
        why = str(error).splitlines()[0]
    warn(f"{why} This plan is for an {_STAND_IN}; --like GPU chooses another.")
    return {resolve_gpu(_STAND_IN): count}


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _describe(plan: Plan) -> Iterator[str]:
    name = plan.spec.id if plan.spec else "cpu"
    if plan.queries:
        yield (
            f"{name}: {_count(len(plan.queries), 'shape')} to measure on "
            f"{_count(plan.workers, 'worker')}. Predicted duration: about "
            f"{_duration(plan.duration_s)} (an analytic estimate)."
        )
    else:
        yield f"{name}: nothing to measure."
    if plan.measured_before:
        yield f"  {plan.measured_before:,} already measured; --again repeats them."
    if plan.failed_before:
        yield f"  {plan.failed_before:,} failed before; --retry-failed tries them again."
    for reason, count in plan.skipped.most_common():
        yield f"  {count:,} skipped: {reason}."


def _show_dry_run(plans: list[Plan], budget_s: float, as_json: bool) -> None:
    from latpred.collectors.planning import kernel_ms

    documents = []
    for plan in plans:
        fitting = plan.within(budget_s)
        shapes = [(query, kernel_ms(query, plan.spec)) for query in fitting]
        documents.append(
            {
                "gpu": plan.spec.id if plan.spec else "cpu",
                "predicted_duration_s": min(plan.duration_s, budget_s),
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
            for line in _describe(plan):
                say(line)
            if len(fitting) < len(plan.queries):
                say(f"  The {len(fitting):,} listed should fit the {_duration(budget_s)} budget.")
    if as_json:
        output.print_json({"plans": documents})


def _show_summary(facts: dict[str, Any]) -> None:
    from latpred import store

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
    elif facts["measured"]:
        say("cpu rows have no model, and so no error.")
    if events := facts["timers"].get("events"):
        say(f"The profiler saw no kernels for {_count(events, 'shape')}; CUDA events timed them.")
    for failure in facts["failures"][:_NAMED_FAILURES]:
        say(f"Failed: {failure['query']}. {failure['reason']}")
    if facts["failed"] > _NAMED_FAILURES:
        say(f"{facts['failed'] - _NAMED_FAILURES:,} more failed; each stored row has its reason.")
    for sentence in facts["lost"]:
        warn(sentence)
    say(
        f"Measured {_count(facts['measured'], 'shape')} in {_duration(facts['seconds'])}; "
        f"{facts['failed']:,} failed. The store is {store.folder()}."
    )
    if facts["left"]:
        cause = "Interrupted" if facts["interrupted"] else "Stopped"
        say(f"{cause} with {facts['left']:,} left. The same command resumes.")


def _show_supported(as_json: bool) -> None:
    from latpred.collectors.benchmarks import BACKENDS, REGISTRY, UNREGISTERED
    from latpred.dtypes import DTYPES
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
    rows = [[op, *(" ".join(cell) or "-" for cell in row.values())] for op, row in table.items()]
    output.print_table(["op", *BACKENDS, "cannot be collected"], rows)
    for op, why in UNREGISTERED.items():
        say(f"{op}: {why}.")


def register(app: typer.Typer) -> None:
    app.command()(collect)
