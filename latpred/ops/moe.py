"""One rank's share of a mixture-of-experts layer: routing and experts.

The router's GEMM and the communication between ranks are separate ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from latpred.core.hardware import Hardware, Value
from latpred.ops import formula_parts
from latpred.ops.base import Constant, Constants, Cost, Field, FitHints, Op, Shape, Work
from latpred.ops.matmul import activation_bytes

_LEAST_TILE_ROWS = 16.0


def _expert_weights(s: Shape) -> Value:
    """Elements of the up, down and any gate projections that one rank holds of one expert."""
    return (2 + s.gated) * s.hidden * s.inter / s.tp


def _load_variation(xp: Any, s: Shape) -> Value:
    """The standard deviation over the mean of the experts' loads.

    Loads follow a power law of exponent `skew` between one token and nearly all of them.
    """
    log_range = xp.log(xp.maximum(0.8 * s.tokens, 4.0))

    def moment(order: int) -> Value:
        power = order + 1 - s.skew
        power = xp.where(power * power < 1e-8, 1e-4, power)
        return (xp.exp(power * log_range) - 1) / power

    variance = moment(2) * moment(0) / (moment(1) * moment(1)) - 1
    return xp.sqrt(xp.maximum(variance, 0.0)) * xp.minimum(s.skew, 1.0)


class Moe(Op):
    """FLOPs and bytes are those of an average rank under balanced routing."""

    name = "moe"
    kind = "moe"
    fields = (
        Field("tokens"),
        Field("hidden"),
        Field("inter"),
        Field("experts", maximum=2**20),
        Field("top_k", maximum=2**20),
        Field("tp", default=1, maximum=2**16),
        Field("ep", default=1, maximum=2**16),
        Field("skew", "real", 1.2, maximum=10),
        Field("gated", "flag", True),
    )
    family_fields = ("hidden", "inter", "top_k", "experts")
    variants = ("balanced routing", "skewed routing", "routing with a skew over 1.5")
    fit_hints = FitHints(hidden_from_trees=("hidden", "inter", "tp"), sparsely_measured=True)
    constants = {
        "floor_us": Constant(15.0, 2.0, 150.0, "Time of the smallest kernel"),
        "mma_efficiency": Constant(0.7, 0.05, 1.1, "Share of the peak rate in the main loop"),
        "pad_rows": Constant(30.0, 1.0, 300.0, "Rows of padding for a busy expert"),
        "least_pad_rows": Constant(8.0, 1.0, _LEAST_TILE_ROWS, "The same for an idle one"),
        "pad_growth": Constant(0.5, 0.05, 2.0, "Their growth with each of an expert's rows"),
        "depth_overhead": Constant(100.0, 1.0, 3000.0, "A tile's fixed cost, as extra width"),
        "hot_rank_gain": Constant(1.2, 0.05, 10.0, "Extra load of the busiest rank"),
        "hot_rank_exponent": Constant(0.5, 0.1, 1.2, "Its fall with a rank's experts"),
        "reach": Constant(0.8, 0.1, 4.0, "Experts that skewed routing reaches"),
        "reach_exponent": Constant(0.7, 0.2, 1.5, "Their growth with the load"),
        "even_randomness": Constant(0.05, 0.002, 1.0, "How far even routing is by chance", sd=3.0),
        "own_traffic": Constant(2.0, 0.05, 20.0, "Passes over this rank's routed tokens"),
        "all_traffic": Constant(1.0, 0.005, 20.0, "Passes over every rank's routed tokens"),
        "token_traffic": Constant(1.0, 0.02, 40.0, "Passes over the tokens"),
        "serial_clocks": Constant(3.0, 0.05, 50.0, "Latency for each step through an expert"),
        "overlap": Constant(2.0, 1.0, 12.0, "Sharpness of max(compute, memory)"),
        **formula_parts.MEMORY_CONSTANTS,
        **formula_parts.POWER_CONSTANTS,
    }

    def variant(self, s: Shape) -> Value:
        return 1 * (s.skew > 0) + 1 * (s.skew > 1.5)

    def violations(self, s: Shape) -> Iterator[tuple[Value, str]]:
        yield s.top_k > s.experts, "top_k={top_k} must be at most experts={experts}."
        yield s.experts % s.ep != 0, "ep={ep} must divide experts={experts}."
        yield s.tp > s.inter, "tp={tp} must be at most inter={inter}."

    def dtype_group(self, dtype: str, backend: object) -> str:
        """Each vendor's rows are in its own 4-bit format, and both run on the same units."""
        return super().dtype_group("nvfp4" if dtype == "mxfp4_w4a4" else dtype, backend)

    def work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        routed = s.tokens * s.top_k / s.ep
        active = xp.minimum(routed, s.experts / s.ep)
        activations = 2 * s.tokens * s.hidden * activation_bytes(xp, element_bytes)
        moved = active * _expert_weights(s) * element_bytes + activations
        return Work(2 * routed * _expert_weights(s), moved)

    def least_work(self, xp: Any, s: Shape, element_bytes: Value) -> Work:
        # Unless routing is balanced, every token may go to the same few experts.
        balanced = xp.minimum(s.tokens * s.top_k, s.experts)
        active = xp.maximum(xp.where(s.skew > 0, s.top_k, balanced) / s.ep, 1.0)
        return Work(
            self.work(xp, s, element_bytes).flops, active * _expert_weights(s) * element_bytes
        )

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        local = s.experts / s.ep
        width = s.inter / s.tp
        all_routed = s.tokens * s.top_k
        # The layer waits for its busiest rank, which gets more than an even share.
        unevenness = k.hot_rank_gain * _load_variation(xp, s) * xp.sqrt(xp.log(s.ep))
        hot = 1 + unevenness / xp.power(local, k.hot_rank_exponent)
        most = s.tokens * xp.minimum(s.top_k, local)
        routed = xp.minimum(xp.maximum(all_routed / s.ep * hot, 1.0), most)
        load = routed / local
        skewed = local * (1 - xp.exp(-k.reach * xp.power(load, k.reach_exponent)))
        skew_share = xp.minimum(s.skew, 1.0)
        balanced = xp.minimum(routed, local)
        # Some benchmarks deal the tokens out, and others draw each one's experts at random.
        even = balanced + k.even_randomness * (local * (1 - xp.exp(-load)) - balanced)
        active = even + skew_share * (xp.minimum(skewed, even) - even)
        active = xp.maximum(active, xp.maximum(routed / s.tokens, 1.0))

        weights = active * _expert_weights(s) * hw.element_bytes
        footprint = weights * formula_parts.weight_copies(xp, hw, k)
        cached = weights * formula_parts.l2_share(xp, footprint, hw, k)
        weights_us = formula_parts.memory_us(xp, weights, cached, hw, k)
        ideal_us = 2 * routed * _expert_weights(s) / hw.flops_per_us
        # Engines pick a tile to suit the load, so a few rows cost little arithmetic on any card.
        expert_rows = routed / active
        pad_rows = xp.minimum(k.least_pad_rows + k.pad_growth * expert_rows, k.pad_rows)
        padding = (1 + pad_rows / expert_rows) * (1 + k.depth_overhead / width)
        compute_us = ideal_us * padding * hw.flops_per_us / formula_parts.mma_rate(xp, hw, k)
        compute_us = compute_us * formula_parts.throttle(xp, compute_us, ideal_us, hw, k)

        # Permuting and summing touch buffers sized for every rank's tokens, not only this one's.
        rows = k.all_traffic * all_routed + k.token_traffic * s.tokens
        elements = rows * s.hidden + k.own_traffic * routed * (s.hidden + (2 + s.gated) * width)
        shuffled = elements * activation_bytes(xp, hw.element_bytes)
        shuffle_us = formula_parts.memory_us(
            xp, shuffled, shuffled * formula_parts.l2_share(xp, shuffled, hw, k), hw, k
        )
        serial_us = k.serial_clocks * (s.hidden + width) / (hw.clock_ghz * 1e3)
        experts_us = formula_parts.blend(xp, compute_us, weights_us, k.overlap)
        time_us = k.floor_us + shuffle_us + formula_parts.blend(xp, experts_us, serial_us, 2.0)
        tile_rows = xp.where(expert_rows > 32, 128.0, _LEAST_TILE_ROWS)
        waves = active * xp.ceil(expert_rows / tile_rows) * xp.ceil(width / 64) / hw.sms
        features = {
            "floor_share": k.floor_us / time_us,
            "compute_over_memory": compute_us / weights_us,
            "ideal_share": ideal_us / time_us,
            "shuffle_share": shuffle_us / time_us,
            "serial_share": serial_us / time_us,
            "load": all_routed / s.experts,
            "tokens_per_expert": s.tokens / s.experts,
            "local_experts": local,
            "active_experts": active,
            "tile_waves": waves,
            "width_alignment": formula_parts.power_of_two_part(xp, width, 128),
        }
        return Cost(time_us, tile_rows, 128.0, waves, features)
