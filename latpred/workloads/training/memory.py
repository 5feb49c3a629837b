"""What the fullest GPU of a job holds at its peak."""

from __future__ import annotations

import math
import operator
from collections import Counter
from typing import NamedTuple

from latpred.core.gpu_spec import GpuSpec
from latpred.core.memory import Fit, Live, count_memory, training_reserve
from latpred.workloads.training.data_parallel import gradient_bytes
from latpred.workloads.training.pipeline import StepSchedule, under_way
from latpred.workloads.training.stages import Chunk
from latpred.workloads.training.tape import FULL_BYTES, HALF_BYTES, Piece, Weight

_WORKSPACE_BYTES = 64 << 20  # cuBLAS's, for the forward and the backward thread
_GATHERED_PIECES = 2  # under ZeRO-3: the one that runs, and the next


class Held(NamedTuple):
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float  # with its fp32 copy of the weights
    activations: float  # with the temporaries of the passes
    buffers: float  # gathered weights, gradients on their way, and the optimizer's temporaries

    def fit(self, gpu: GpuSpec, gpus: int) -> Fit:
        temporary = self.gradients + self.activations + self.buffers
        live = Live(self.weights, activation_bytes=temporary, optimizer_bytes=self.optimizer)
        return count_memory(gpu, training_reserve(gpu, gpus), [live])


def fullest(step: StepSchedule) -> Held:
    """Of stages with the same layers, the first has the most micro-batches under way."""
    stages = {tuple(step.stages.chunks_of(x)): x for x in reversed(range(step.layout.pp))}
    return max((peak_of(step, stage) for stage in stages.values()), key=sum)


def peak_of(step: StepSchedule, stage: int) -> Held:
    """It comes in a backward pass, or while the optimizer runs."""
    recipe, layout, replicas = step.recipe, step.layout, step.replicas
    framework, update, weights = (
        recipe.framework,
        step.update(stage),
        step.stages.weights_of(stage),
    )

    def gradients_of(held: Counter[Weight]) -> float:
        return sum(
            count * gradient_bytes(recipe, x) / (replicas.count(x) if layout.zero > 1 else 1)
            for x, count in held.items()
        )

    master_bytes = FULL_BYTES * update.updated_values * framework.master_weights
    weight_bytes = 0.0
    for weight, count in weights.items():
        is_master = layout.zero == 3 and framework.casts_master_shard and weight.trained
        own_bytes = FULL_BYTES * weight.numel if is_master else weight.bytes
        if layout.zero == 3:
            own_bytes /= replicas.count(weight)
        elif weight.in_fp8 and not (layout.zero and weight.trained and replicas.count(weight) > 1):
            # A byte each, and again transposed. With a sharded optimizer these are all.
            own_bytes += 2 * weight.numel
        weight_bytes += count * own_bytes
    if layout.zero == 3 and framework.casts_master_shard:
        master_bytes = 0
    at_rest = Held(weight_bytes, gradients_of(weights), master_bytes + update.state_bytes, 0, 0)

    # With one micro-batch, gradients that are not kept come as the activations go.
    comes_late = layout.grad_accum == 1 and not framework.keeps_gradients
    late_bytes = {
        piece: gradients_of(Counter(piece.weights)) if comes_late else 0.0
        for piece in step.stages.piece_counts[stage]
    }
    activation_bytes, absent_bytes = _fullest_pass(step, stage, late_bytes)
    passing = at_rest._replace(
        gradients=at_rest.gradients - absent_bytes,
        activations=activation_bytes,
        buffers=_WORKSPACE_BYTES + _buffer_bytes(step, stage, weights),
    )
    updating = at_rest._replace(buffers=_WORKSPACE_BYTES + update.scratch_bytes)
    return max(passing, updating, key=sum)


def _fullest_pass(
    step: StepSchedule, stage: int, late_bytes: dict[Piece, float]
) -> tuple[float, float]:
    """The activations at the peak, and the gradients that do not exist by then."""
    layout, chunks = step.layout, step.stages.chunks_of(stage)
    saved_bytes = [sum(piece.saved_bytes for piece in chunk) for chunk in chunks]
    peaks = [_fullest_piece(chunk, late_bytes) for chunk in chunks]
    moments = (
        (sum(map(operator.mul, waiting, saved_bytes)) + peaks[turn][0], peaks[turn][1])
        for turn, waiting in under_way(layout.pp, layout.virtual_stages, layout.grad_accum, stage)
    )
    return max(moments, key=lambda moment: moment[0] - moment[1])


def _fullest_piece(chunk: Chunk, late_bytes: dict[Piece, float]) -> tuple[float, float]:
    """The same within one backward pass, at whose every piece those before it are yet to run."""
    saved_bytes = absent_bytes = 0.0
    moments = [(0.0, 0.0)]
    for piece in chunk:
        moments.append((saved_bytes + piece.peak_bytes, absent_bytes + late_bytes[piece]))
        saved_bytes += piece.saved_bytes
        absent_bytes += late_bytes[piece]
    return max(moments, key=lambda moment: moment[0] - moment[1])


def _buffer_bytes(step: StepSchedule, stage: int, weights: Counter[Weight]) -> float:
    recipe, zero, pieces = step.recipe, step.layout.zero, step.stages.piece_counts[stage]
    trained = [weight for weight in weights if weight.trained]
    buffer_bytes = 0.0
    if recipe.framework.keeps_gradients:
        # Autograd wants a 16-bit gradient of each shape, though the sums are elsewhere.
        buffer_bytes += sum(HALF_BYTES * math.prod(x.sizes[-2:]) for x in trained)

    def travelling(piece: Piece) -> list[Weight]:
        return [weight for weight in piece.weights if step.replicas.count(weight) > 1]

    if zero > 1:
        sizes = [sum(gradient_bytes(recipe, x) for x in travelling(each)) for each in pieces]
        buffer_bytes += max(sizes, default=0.0)
    if zero == 3:
        sizes = sorted(sum(x.bytes for x in travelling(each)) for each in pieces.elements())
        buffer_bytes += sum(sizes[-_GATHERED_PIECES:])
    return buffer_bytes
