"""The `latpred` command. Each subcommand's module imports its heavy dependencies when it runs."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import latpred
from latpred.cli import (
    calibrate,
    collect,
    data,
    export,
    gpus,
    importing,
    job,
    learn,
    model,
    plan,
    plot,
    predict,
    rank,
    replay,
    step,
    train,
)
from latpred.cli.output import warn
from latpred.errors import LatpredError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for _module in (
    predict,
    rank,
    learn,
    model,
    plan,
    step,
    job,
    replay,
    gpus,
    collect,
    importing,
    calibrate,
    data,
    export,
    train,
    plot,
):
    _module.register(app)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"latpred {latpred.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Say how long a GPU kernel takes, without running it."""


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="latpred")
    except LatpredError as error:
        warn(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        warn(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
        sys.exit(1)
