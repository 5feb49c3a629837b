"""From a traced step to its answer: price its schedule, play it, count its memory, and advise."""

from __future__ import annotations

from latpred.core.memory import TORCH_RESERVE, Fit, count_memory
from latpred.schedule.interval import TORCH_FACTOR
from latpred.schedule.launches import counted
from latpred.schedule.ops_table import ops_table
from latpred.schedule.pricing import Pricer
from latpred.schedule.simulate import is_host_bound, simulate
from latpred.schedule.timeline import Timeline
from latpred.workloads.doubts import doubts
from latpred.workloads.result import fields_of
from latpred.workloads.torch.advice import advise
from latpred.workloads.torch.prediction import StepPrediction
from latpred.workloads.torch.step import Choices, TorchStep
from latpred.workloads.torch.variants import Variants

_TIGHT_SHARE = 0.95  # of the usable memory, above which the peak's own error may decide


def summarise(
    step: TorchStep, choices: Choices, pricer: Pricer, variants: Variants | None = None
) -> StepPrediction:
    graph, gpu, launch_ms = step.graph, pricer.gpu, choices.launch_us / 1e3
    schedule = step.schedule(gpu, choices)
    prices = pricer.price(schedule)
    wall_ms = simulate(schedule, prices.time_ms, launch_ms).wall_ms
    host_bound = is_host_bound(schedule, prices.time_ms, wall_ms)
    host_cost = sum(times * launch.host_cost for launch, times in counted(schedule))
    peak = step.peak(choices)
    fit = count_memory(gpu, TORCH_RESERVE, [peak])
    advice = advise(
        step,
        choices,
        pricer,
        schedule,
        time_ms=prices.total_ms,
        wall_ms=wall_ms,
        host_bound=host_bound,
    )

    ops = ops_table(prices)
    ops.insert(0, "phase", [row.kernel.phase for row in prices.rows])
    ops.insert(2, "operator", [row.kernel.operator for row in prices.rows])
    return StepPrediction(
        **fields_of(prices, gpu, graph.tokens and graph.tokens * step.micro_batches, TORCH_FACTOR),
        model=graph.name,
        dtype=graph.dtype,
        ops=ops,
        wall_ms=wall_ms,
        host_ms=launch_ms * (1 if choices.cuda_graphs else host_cost),
        host_bound=host_bound,
        launches=sum(row.calls * row.kernel.launches for row in prices.rows),
        weights_gb=peak.weight_bytes / 1e9,
        kv_cache_gb=0.0,
        optimizer_gb=peak.optimizer_bytes / 1e9,
        peak_memory_gb=fit.needed_bytes / 1e9,
        fits=fit.fits,
        advice=advice,
        train=graph.train,
        autocast=graph.autocast,
        optimizer=choices.optimizer,
        compiled=choices.compiled,
        notes=[
            *_memory_notes(fit),
            *prices.own_shares.notes(),
            *doubts(ops, gpu.id),
            *graph.notes,
        ],
        timeline=Timeline(gpu.id, schedule, prices.time_ms, launch_ms),
    )


def _memory_notes(fit: Fit) -> list[str]:
    if fit.fits and fit.usable_bytes and fit.needed_bytes > _TIGHT_SHARE * fit.usable_bytes:
        return [
            f"It is a tight fit: the step's tensors take {fit.needed_bytes / 1e9:,.1f} of the "
            f"{fit.usable_bytes / 1e9:,.1f} GB that {fit.gpu.id} has for them."
        ]
    return fit.notes("the step's tensors")
