"""`latpred collect`."""

from __future__ import annotations

import contextlib
import math
import re
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from latpred.cli import collect_output, output
from latpred.cli.output import JsonFlag, say, warn
from latpred.core.catalog import CPU, resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.errors import QueryError

if TYPE_CHECKING:
    from latpred.collectors.sweeps import Grid
    from latpred.collectors.sweeps.planning import SweepOptions, SweepPlan

_MAX_LOCAL_WORKERS = 64
_STAND_IN = "H100-SXM"  # what a dry run plans for on a machine without a GPU
_INTERRUPTED = 130  # the exit status that shells give after Ctrl-C


def _text(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def collect(
    context: typer.Context,
    gpu: Annotated[bool, _flag("--gpu", "Measure on a GPU of this machine.")] = False,
    device: Annotated[
        str | None, _text("cpu times real CPU kernels; cuda is --gpu.", "cpu|cuda")
    ] = None,
    index: Annotated[
        str | None, _text("Which GPUs, a worker for each. Default: 0.", "N|N,N|all")
    ] = None,
    sweep: Annotated[
        str | None, _text("smoke, default, full, random or a TOML file.", "NAME|FILE")
    ] = None,
    seed: Annotated[str | None, _text("Draw other random shapes. Default: 0.", "N")] = None,
    misses: Annotated[bool, _flag("--misses", "Measure the queued misses, not a sweep.")] = False,
    batch: Annotated[bool, _flag("--batch", "Time many shapes in one profiler session.")] = False,
    processes: Annotated[
        str | None, _text("With --batch: how many share each device.", "N")
    ] = None,
    cache: Annotated[
        str | None, _text("cold (default): weights come from DRAM.", "cold|warm")
    ] = None,
    budget: Annotated[str | None, _text("Stop after this long, such as 5m.", "TIME")] = None,
    timeout: Annotated[
        str | None, _text("Give up on one shape after this long. Default: 2m.", "TIME")
    ] = None,
    dry_run: Annotated[bool, _flag("--dry-run", "List the shapes and the duration.")] = False,
    like: Annotated[str | None, _text("Plan a dry run for this GPU.", "GPU")] = None,
    again: Annotated[bool, _flag("--again", "Measure stored shapes once more.")] = False,
    retry_failed: Annotated[bool, _flag("--retry-failed", "Try failed shapes again.")] = False,
    shard: Annotated[str | None, _text("Do only part I of N of the work.", "I/N")] = None,
    ray: Annotated[str | None, _text("Use a Ray cluster's devices.", "ADDRESS")] = None,
    supported: Annotated[bool, _flag("--supported", "List what can be collected.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure real kernels and store their times. The same command resumes."""
    if context.args:
        raise QueryError(
            f"Unexpected {context.args[0]!r}: here --gpu takes no name. --index N picks one of "
            "this machine's GPUs, and --dry-run --like NAME plans for another."
        )
    if supported:
        collect_output.show_supported(as_json)
        return
    from latpred.cli import collect_summary as summary
    from latpred.collectors import misses as queue
    from latpred.collectors import sweeps
    from latpred.collectors.sweeps import planning
    from latpred.collectors.workers import backlog, runner
    from latpred.ops.query import check_cache

    kind = _kind(gpu, device)
    for clash, message in (
        (misses and (sweep or cache), "--misses takes no --sweep or --cache: the queue has them."),
        (misses and seed is not None, "--misses takes no --seed: the queue has its shapes."),
        (ray is not None and index, "--ray uses every device of the cluster. Drop --index."),
        (processes is not None and not batch, "--processes only goes with --batch."),
        (like and (not dry_run or kind == CPU), "--like only goes with --gpu --dry-run."),
    ):
        if clash:
            raise QueryError(message)
    ordinals = _parse_index("0" if index is None else index)
    options = planning.SweepOptions(
        shard=planning.Shard() if shard is None else planning.parse_shard(shard),
        budget_s=math.inf if budget is None else planning.parse_duration_s(budget, "--budget"),
        again=again,
        retry_failed=retry_failed,
        batched=batch,
    )
    process_count = None
    if processes is not None:
        process_count = _parse_whole(processes, "--processes", 1, backlog.MAX_PROCESSES)
    timeout_s = runner.DEFAULT_TIMEOUT_S
    if timeout is not None:
        timeout_s = planning.parse_duration_s(timeout, "--timeout")
    state = check_cache(cache)
    grids = None if misses else sweeps.load("default" if sweep is None else sweep)
    if grids and seed is not None:
        grids = sweeps.reseeded(grids, _parse_whole(seed, "--seed", 0, sweeps.MAX_SEED))

    if dry_run:
        if ray is not None:
            warn("A dry run does not join the cluster, so this plan is for this machine.")
        devices = _dry_devices(kind, ordinals, like)
        plans = _plans(grids, devices, state, options)
        collect_output.show_dry_run(plans, options.budget_s, as_json)
        return
    if grids:  # a mistake in the file should not have to wait for torch to load
        sweeps.expand(grids, None if kind == CPU else resolve_gpu(_STAND_IN))

    # Ray prints its own notices to standard output, which with --json is for the JSON alone.
    chatter = contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)
    with _stopped_by_sigterm(), chatter, runner.started_on(kind, ordinals, ray, warn) as groups:
        devices = {
            None if gpu_id == CPU else resolve_gpu(gpu_id): len(workers)
            for gpu_id, workers in groups.items()
        }
        plans = _plans(grids, devices, state, options)
        for line in (line for plan in plans for line in collect_output.describe(plan)):
            say(line)
        queries = {query: model for plan in plans for query, model in plan.queries.items()}
        seconds = {query: cost_s for plan in plans for query, cost_s in plan.seconds.items()}
        with output.progress() as report:
            outcome = runner.run(
                groups,
                queries,
                budget_s=options.budget_s,
                timeout_s=timeout_s,
                batching=backlog.Batching(seconds, process_count) if batch else None,
                report=report,
            )
    if misses:
        queue.remove_measured()
    facts = summary.summarise(outcome.rows)
    facts |= {"left": len(outcome.left), "seconds": outcome.seconds, "lost": outcome.lost}
    facts |= {"interrupted": outcome.interrupted}
    if as_json:
        output.print_json(facts)
    else:
        collect_output.show_summary(facts, outcome.lost_hosts, again, batch)
    if outcome.interrupted:
        raise typer.Exit(_INTERRUPTED)
    if (outcome.lost and outcome.left) or (facts["failed"] and not facts["measured"]):
        raise typer.Exit(1)


def _parse_index(text: str) -> list[int] | None:
    """The ordinals that --index names; None for all."""
    if text.strip().lower() == "all":
        return None
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > _MAX_LOCAL_WORKERS or not all(re.fullmatch("[0-9]{1,4}", p) for p in parts):
        raise QueryError(f"--index {text!r} must be a device's number, a list such as 0,2, or all.")
    return list(dict.fromkeys(map(int, parts)))


def _parse_whole(text: str, option: str, least: int, most: int) -> int:
    if not re.fullmatch("[0-9]{1,20}", text.strip()) or not least <= int(text) <= most:
        raise QueryError(f"{option} {text!r} must be a whole number from {least} to {most:,}.")
    return int(text)


def _kind(gpu: bool, device: str | None) -> str:
    kind = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}.get((device or "").strip().lower())
    if device is None and gpu:
        return "cuda"
    if kind is None or (gpu and kind == "cpu"):
        raise QueryError("Say where to measure: either --gpu (with --index N) or --device cpu.")
    return kind


@contextlib.contextmanager
def _stopped_by_sigterm() -> Iterator[None]:
    """Schedulers stop a job with SIGTERM; it should end as cleanly as on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _plans(
    grids: list[Grid] | None, devices: dict[GpuSpec | None, int], cache: str, options: SweepOptions
) -> list[SweepPlan]:
    """A plan for each kind of device, given its number of workers. No `grids` means the queue."""
    from latpred.collectors import misses, recorder, sweeps
    from latpred.collectors.sweeps import planning

    stored = recorder.stored()
    in_use = {spec.id if spec else CPU for spec in devices}
    plans = []
    for spec, workers in devices.items():
        shapes = sweeps.expand(grids, spec, cache) if grids else misses.queued_for(spec, in_use)
        plans.append(planning.plan(shapes, spec, workers, stored, options))
    return plans


def _dry_devices(
    kind: str, ordinals: list[int] | None, like: str | None
) -> dict[GpuSpec | None, int]:
    from latpred.collectors.messages import DeviceError
    from latpred.collectors.workers import identity, process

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


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_extra_args": True})(collect)
