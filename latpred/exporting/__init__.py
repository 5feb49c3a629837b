"""Profiles for serving simulators, predicted where their own profilers would need the GPU."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable
from typing import Any

from latpred.architectures.builtin import load_architecture
from latpred.core.catalog import resolve_gpu
from latpred.core.gpu_spec import GpuSpec
from latpred.core.version import PREDICTED_MARK, VERSION
from latpred.errors import QueryError, suggest
from latpred.exporting import aiconfigurator, folder, llmservingsim, vidur
from latpred.exporting.grids import TableLimits
from latpred.exporting.job import Job, Profile, check_name, file_name
from latpred.exporting.tally import Tally
from latpred.schedule.pricing import PredictorLike, Pricer
from latpred.workloads.serving.deployment import Layout, check_size, deploy, layout_notes
from latpred.workloads.serving.engine import USUAL_BATCH_TOKENS, EngineConfig

SIMULATORS: dict[str, Callable[[Job], Profile]] = {
    "vidur": vidur.profile,
    "llmservingsim": llmservingsim.profile,
    "aiconfigurator": aiconfigurator.profile,
}
RECORD = "latpred.json"
_USUAL_LIMITS = TableLimits()


@dataclasses.dataclass(frozen=True)
class Export:
    """What was written. The folder keeps the same in `RECORD`."""

    simulator: str
    model: str
    gpu: dict[str, Any]
    tp: list[int]
    dtype: str
    kv_dtype: str
    backend: str | None
    limits: dict[str, int]
    files: dict[str, int | None]  # each one's rows; None for what is not a table
    kernels: list[dict[str, Any]]  # how far each op's predictions can be trusted
    measured_share: float  # of the sum of their times, which the user's stored rows gave
    calibrated_share: float  # and which the user's calibration moved
    usage: str
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {PREDICTED_MARK: VERSION, **vars(self)}


def export(
    simulator: str,
    config: object,
    gpu: str | GpuSpec,
    out: str | os.PathLike[str],
    *,
    tp: Iterable[int] = (1,),
    dtype: str | None = None,
    kv_dtype: str | None = None,
    backend: str | None = None,
    link_gbs: float | None = None,
    limits: TableLimits = _USUAL_LIMITS,
    hardware_name: str | None = None,
    model_name: str | None = None,
    predictor: PredictorLike = None,
) -> Export:
    """Write one model's profile on one GPU to the new folder `out`.

    The arguments are the flags of `latpred export`, which docs/exporting.md explains.
    """
    if simulator not in SIMULATORS:
        raise QueryError(f"Unknown simulator {simulator!r:.60}. {suggest(simulator, SIMULATORS)}")
    if simulator == "vidur" and hardware_name:
        raise QueryError("Vidur's tables name no hardware. Leave out --hardware-name.")
    if simulator != "llmservingsim" and model_name:
        raise QueryError("Only LLMServingSim files a profile under a --model-name. Leave it out.")
    target = folder.check_free(out)
    model, spec = load_architecture(config), resolve_gpu(gpu)
    if not (model.causal and model.has_lm_head):
        raise QueryError(
            f"The simulators serve decoders that make tokens; {model.name} is not one."
        )
    limits = limits.checked()
    step_tokens = min(limits.max_batch_tokens, USUAL_BATCH_TOKENS)
    engine = EngineConfig.checked(dtype, kv_dtype, backend, link_gbs, max_batch_tokens=step_tokens)
    ranks = sorted({check_size("tp", size) for size in tp} or {1})
    widest = deploy(model, spec, engine, Layout(tp=ranks[-1]))
    precision = widest.precision
    job = Job(
        deployment=widest,
        gpu=spec,
        ranks=ranks,
        limits=limits,
        tally=Tally(Pricer(spec, engine.backend, predictor)),
        out=target,
        hardware_name=check_name(hardware_name or f"{file_name(spec.id)}_predicted".lower()),
        model_name=llmservingsim.model_name(model_name, config, model),
    )
    profile = SIMULATORS[simulator](job)
    own = job.tally.own_shares()
    notes = [*job.fit_notes(), *own.notes("the tables' time"), *profile.notes]
    notes += [*model.notes, *precision.notes, *layout_notes(widest, spec)]
    rows: dict[str, int | None] = {name: len(table) for name, table in profile.tables.items()}
    result = Export(
        simulator=simulator,
        model=model.name,
        gpu=spec.to_dict(),
        tp=ranks,
        dtype=precision.main,
        kv_dtype=precision.kv_dtype,
        backend=engine.backend,
        limits=limits._asdict(),
        files=rows | dict.fromkeys(profile.texts),
        kernels=job.tally.summary(),
        **own._asdict(),
        usage=profile.usage,
        notes=notes,
    )
    record = json.dumps(result.to_dict(), indent=2) + "\n"
    folder.write(target, profile.tables, profile.texts | {RECORD: record})
    return result
