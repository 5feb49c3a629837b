"""`latpred data`: what there is to learn from, and getting it in and out."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from latpred.cli.importing import Json, counts, show_quarantine
from latpred.cli.output import JsonFlag, format_ms, print_json, print_table, progress, say, warn
from latpred.core import paths
from latpred.errors import DataError


def fetch(
    source: Annotated[
        list[str] | None,
        typer.Option(
            help="Only this one, repeatable: aiconfigurator, aiter, cudnn-frontend, deepbench, "
            "hipkittens, iree, llmservingsim, miopen, neusight, pipeweave, vidur."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download the public measurements, pinned and checksummed, into the cache.

    Files come from the folder LATPRED_MIRROR if they are there, else from LATPRED_BASE_URL
    (default: GitHub), and AIConfigurator's wheel through pip. A host that is silent for
    LATPRED_TIMEOUT_S (default: 5) is reported, and the other sources go on.
    """
    from latpred.measurements.sources import downloads

    with progress() as report:
        fetched = downloads.fetch(report, only=source or ())
    pinned = downloads.manifest()
    rows: list[Json] = []
    for name in dict.fromkeys([file.source for file in fetched.files] + [*fetched.unreachable]):
        here = [file.local for file in fetched.files if file.source == name]
        listed = [file for file in pinned if file.source == name]
        rows.append(
            {
                "source": name,
                "files": len(here),
                "expected_files": len(listed),
                "bytes": sum(path.stat().st_size for path in here),
                "licence": ", ".join(sorted({file.licence for file in listed})),
            }
        )
    for sentence in fetched.unreachable.values() or fetched.notes:
        warn(sentence)
    if not fetched.files:
        raise DataError("No source could be fetched. Check the network, or set LATPRED_MIRROR.")
    if as_json:
        folder = str(paths.downloads())
        print_json({"folder": folder, "sources": rows, "unreachable": fetched.unreachable})
        return
    print_table(
        ["Source", "Files", "MB", "Licence"],
        [
            (name, f"{files} of {expected}", f"{size / 1e6:.1f}", licence)
            for name, files, expected, size, licence in map(dict.values, rows)
        ],
    )
    say(f"Checksummed and kept in {paths.downloads()}")


def _public() -> Json:
    from latpred.measurements.importing.summary import coverage
    from latpred.measurements.sources import corpus

    with progress() as report:
        public = corpus.load_public(report)
    return {
        "rows": sum(map(len, public.rows.values())),
        "coverage": [cell for op in sorted(public.rows) for cell in coverage(public.rows[op])],
        "set_aside": dict(public.set_aside.most_common()),
        "skipped": dict(public.skipped.most_common()),
        "notes": public.notes,
    }


def _show_coverage(cells: list[Json]) -> None:
    dtypes = sorted({cell["dtype"] for cell in cells})
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for cell in cells:
        rows.setdefault((cell["op"], cell["gpu"]), {})[cell["dtype"]] = f"{cell['rows']:,}"
    if rows:
        lines = [[*key, *(row.get(dtype, "-") for dtype in dtypes)] for key, row in rows.items()]
        print_table(["op", "gpu", *dtypes], lines)


def _show_counts(title: str, by_reason: dict[str, int]) -> None:
    if by_reason:
        say(f"\n{title}: {sum(by_reason.values()):,} rows")
        for reason, count in by_reason.items():
            say(f"  {count:>9,}  {reason}")


def _show_public(public: Json) -> None:
    if not public["rows"]:
        say("Public sources: none is downloaded. `latpred data fetch` gets them.\n")
        return
    say(f"Public sources: {public['rows']:,} usable rows")
    _show_coverage(public["coverage"])
    _show_counts("Set aside by the audit", public["set_aside"])
    _show_counts("Skipped, as not modelled", public["skipped"])
    for note in public["notes"]:
        say(note)
    say()


def _ms(time_ms: float | None) -> str:
    return "-" if time_ms is None else format_ms(time_ms)


def _set_aside(run: Json) -> str:
    parts = [f"warm-up {_ms(time_ms)}" for time_ms in run["warmup_ms"]]
    parts += [f"outlier {_ms(time_ms)}" for time_ms in run["outliers_ms"]]
    if run["failures"]:
        parts.append(f"{run['failures']} failed")
    return "; ".join(parts) or "-"


def _run_cells(run: Json) -> dict[str, str]:
    spread = f"{_ms(run['min_ms'])} to {_ms(run['max_ms'])}" if run["repeats"] > 1 else "-"
    return {
        "run": run["name"],
        "gpu": run["gpu"] or "-",
        "settings": " ".join(f"{name}={value}" for name, value in run["settings"].items()) or "-",
        "repeats": str(run["repeats"]),
        "median ms": _ms(run["median_ms"]) if run["status"] == "ok" else run["status"],
        "spread ms": spread,
        "eager ms": _ms(run["eager_ms"]),
        "speedup": f"{run['speedup']:.2f}x" if run["speedup"] else "-",
        "ms per token": _ms(run["ms_per_token"]),
        "set aside": _set_aside(run),
    }


def _show_runs(runs: list[Json]) -> None:
    for name in dict.fromkeys(run["format"] for run in runs):
        these = [run for run in runs if run["format"] == name]
        failed = sum(run["status"] == "failed" for run in these)
        cells = [_run_cells(run) for run in these]
        headers = [header for header in cells[0] if any(row[header] != "-" for row in cells)]
        title = f"\nRuns from {name}: {len(these):,}"
        if failed:
            title += f", of which {failed} failed"
        print_table(headers, [[row[header] for header in headers] for row in cells], title)


def summary(
    as_json: JsonFlag = False,
    public: Annotated[
        bool, typer.Option(help="Also read the downloaded public sources, which takes a while.")
    ] = True,
) -> None:
    """Coverage by op, GPU and dtype; rows set aside and why; and your runs and imports."""
    from latpred.measurements.importing.summary import of_store

    own, sources = of_store(), _public() if public else None
    if as_json:
        print_json({"public": sources, **own})
        return
    if sources:
        _show_public(sources)
    held_out = f", of which {own['held_out']:,} are held out of training" if own["held_out"] else ""
    say(f"Your kernel rows: {own['rows']:,} usable{held_out}")
    if not (own["rows"] or own["quarantined"] or own["runs"]):
        say("`latpred import FILE` and `latpred collect` add some.")
    _show_coverage(own["coverage"])
    if own["quarantine"]:
        _show_counts("Quarantined or failed", own["reasons"])
        say()
        show_quarantine(own["quarantine"])
    _show_runs(own["runs"])
    if own["imports"]:
        rows = [
            [record["id"], record["time"], file["path"], counts(file)]
            for record in own["imports"]
            for file in record["files"]
        ]
        print_table(["id", "time", "file", "added"], rows, "\nImports")


def export(
    out: Annotated[Path, typer.Option(help="A .csv, .tsv, .jsonl or .parquet file.")],
    configs: Annotated[
        bool,
        typer.Option("--configs", help="A row for each Triton configuration tried, for `learn`."),
    ] = False,
) -> None:
    """Write your usable kernel rows, cpu ones too, as the plain table that `import` reads.

    The names of your hosts and the ids of your devices are left out.
    """
    from latpred.measurements import schema, tables
    from latpred.measurements.store import sharing, store, trials

    tables.check_suffix(out)
    rows = sharing.anonymous(store.load())
    table = (
        trials.as_rows(rows) if configs else schema.plain(rows.drop(columns=["batch", "status"]))
    )
    if configs and table.empty:
        raise DataError("No stored row has any. `latpred collect --gpu --sweep tiles` times some.")
    tables.write_table(table, out)
    say(f"Wrote {len(table):,} rows to {out}.")


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Fetch, summarise and export measurements.")
    for command in (fetch, summary, export):
        group.command()(command)
    app.add_typer(group, name="data")
