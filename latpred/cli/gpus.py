"""`latpred gpus`."""

from __future__ import annotations

from typing import Annotated

import typer

from latpred.cli.output import JsonFlag, print_json, print_table

_FIGURES = {"SMs": "sms", "GB": "mem_gb", "GB/s": "mem_bw_gbs", "L2 MB": "l2_mb", "W": "tdp_w"}
_FIGURES |= {name: f"{name}_tflops" for name in ("fp32", "fp16", "fp8", "fp4")}


def gpus(
    name: Annotated[
        str | None, typer.Argument(help="Show only the GPU that this name or spec file means.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the known GPUs, and which ops the model has seen on each."""
    from latpred.core import catalog
    from latpred.predicting.predictor import default_predictor, selector_of

    known = catalog.listed_gpus() | catalog.user_gpus()
    specs = [catalog.resolve_gpu(name)] if name else list(known.values())
    trained = selector_of(default_predictor()).model.kernel_models.values()
    seen = {spec.id: sorted({m.op for m in trained if spec.id in m.gpus}) for spec in specs}
    if as_json:
        print_json([{**spec.to_dict(), "ops_with_data": seen[spec.id]} for spec in specs])
        return
    rows = [
        [
            spec.id,
            spec.compute_capability or "-",
            *(f"{x:g}" if (x := getattr(spec, field)) else "-" for field in _FIGURES.values()),
            ", ".join(seen[spec.id]) if name else len(seen[spec.id]) or "-",
        ]
        for spec in specs
    ]
    print_table(["GPU", "CC", *_FIGURES, "ops with data"], rows, "Rates are dense TFLOP/s.")


def register(app: typer.Typer) -> None:
    app.command()(gpus)
