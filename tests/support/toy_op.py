"""An op that latpred does not have. Importing this registers it and its collector."""

from latpred import ops
from latpred.collectors import benchmarks
from latpred.ops import formula_parts
from latpred.ops.base import Constant, Cost, Field, Op, Work


class Repeat(Op):
    """A vector, written out several times, each time multiplied by a factor of its own."""

    name = "repeat"
    kind = "elementwise"
    fields = (Field("numel"), Field("repeats", default=2))
    family_fields = ("numel",)
    constants = formula_parts.MEMORY_CONSTANTS | {
        "floor_us": Constant(2.0, 1.0, 30.0, "Time of the smallest kernel")
    }

    def work(self, xp, s, element_bytes):
        written = s.repeats * s.numel
        return Work(flops=written, bytes=(s.numel + s.repeats + written) * element_bytes)

    def cost(self, xp, s, hw, k):
        moved = self.work(xp, s, hw.element_bytes).bytes
        time_us = k.floor_us + formula_parts.memory_us(xp, moved, 0.0, hw, k)
        features = {"floor_share": k.floor_us / time_us}
        return Cost(time_us, tile_m=1.0, tile_n=1.0, waves=1.0, features=features)


ops.register(Repeat())
benchmarks.register("repeat", benchmarks.Collector("toy_benchmark", {"torch": benchmarks.FLOATS}))
