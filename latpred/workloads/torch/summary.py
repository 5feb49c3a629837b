"""From a traced step to its answer: price its schedule, play it, count its memory, and advise."""

from __future__ import annotations

from collections import defaultdict

from latpred.core.dtypes import DTYPES
from latpred.core.gpu_spec import GpuSpec
from latpred.core.memory import TORCH_RESERVE, count_memory
from latpred.ops import OPS
from latpred.schedule.interval import TORCH_FACTOR
from latpred.schedule.launches import counted
from latpred.schedule.ops_table import ops_table
from latpred.schedule.pricing import Pricer, Prices
from latpred.schedule.simulate import is_host_bound
from latpred.workloads.doubts import doubts, unpriced
from latpred.workloads.garbage import without_full_collections
from latpred.workloads.result import fields_of
from latpred.workloads.torch.advice import advise
from latpred.workloads.torch.fit_advice import advise_to_fit
from latpred.workloads.torch.graph import FORWARD, OPTIMIZER
from latpred.workloads.torch.prediction import StepPrediction
from latpred.workloads.torch.step import Choices, TorchStep
from latpred.workloads.torch.variants import Variants

_NO_PRODUCTS = ("elementwise", "collective")
_LEAST_DTYPE_SHARE = 0.01


@without_full_collections()
def summarise(
    step: TorchStep, choices: Choices, pricer: Pricer, variants: Variants | None = None
) -> StepPrediction:
    graph, gpu, launch_ms = step.graph, pricer.gpu, choices.launch_us / 1e3
    schedule = step.schedule(gpu, choices)
    prices = pricer.price(schedule)
    timeline = step.timeline(gpu, choices, schedule, prices)
    wall_ms = timeline.wall_ms
    host_bound = is_host_bound(schedule, timeline.time_ms, wall_ms)
    host_cost = sum(times * launch.host_cost for launch, times in counted(schedule))
    peak = step.peak(choices)
    fit = count_memory(gpu, TORCH_RESERVE, [peak])
    times = {"time_ms": prices.total_ms, "wall_ms": wall_ms}
    advice = advise(step, choices, pricer, schedule, **times, host_bound=host_bound)
    if variants and fit.fits is False:
        advice[:0] = advise_to_fit(step, choices, pricer, variants, **times)
    gradient_bytes = min(step.gradient_bytes(choices), peak.activation_bytes)
    tokens = graph.tokens and graph.tokens * step.micro_batches
    fields = fields_of(prices, gpu, tokens, TORCH_FACTOR)
    fields["tokens_per_s"] = tokens / wall_ms * 1e3 if tokens and wall_ms else None

    ops = ops_table(prices)
    ops.insert(0, "phase", [row.kernel.phase for row in prices.rows])
    ops.insert(2, "operator", [row.kernel.operator for row in prices.rows])
    return StepPrediction(
        **fields,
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
        gradients_gb=gradient_bytes / 1e9,
        activations_gb=(peak.activation_bytes - gradient_bytes) / 1e9,
        parameters=graph.parameter_count,
        mfu=_mfu(prices, gpu, wall_ms),
        peak_memory_gb=fit.needed_bytes / 1e9,
        fits=fit.fits,
        advice=advice,
        train=graph.train,
        autocast=graph.autocast,
        optimizer=choices.optimizer,
        compiled=choices.compiled,
        notes=[
            *unpriced(ops),
            *fit.peak_notes("the step's tensors"),
            *prices.own_shares.notes(),
            *doubts(ops, gpu.id),
            *graph.notes,
        ],
        timeline=timeline,
    )


def _mfu(prices: Prices, gpu: GpuSpec, wall_ms: float) -> float | None:
    """Against the rate of the fastest dtype that does a real share of the products."""
    by_phase: dict[str, float] = defaultdict(float)
    by_dtype: dict[str, float] = defaultdict(float)
    for kernel, calls, answer in prices.rows:
        is_product = kernel.op not in OPS or OPS[kernel.op].kind not in _NO_PRODUCTS
        if is_product and kernel.phase != OPTIMIZER and kernel.dtype in DTYPES:
            by_phase[kernel.phase] += calls * answer.flops
            by_dtype[kernel.dtype] += calls * answer.flops
    total = sum(by_phase.values())
    dtypes = [name for name, flops in by_dtype.items() if flops > _LEAST_DTYPE_SHARE * total]
    rates = [gpu.peak_tflops(name) for name in dtypes if gpu.supports(name)]
    if not rates or not wall_ms:
        return None
    # A product has two gradients. Any more is computed again, which is no work of the model's.
    return min(total, 3 * by_phase[FORWARD]) / (max(rates) * 1e9 * wall_ms)
