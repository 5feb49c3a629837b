"""The analytic time of a learned op, before its trees: a borrowed formula, or a sum of power laws.

Training fits positive constants in log space, so an exponent is the log of its constant.
"""

from __future__ import annotations

import itertools
import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from latpred.core.backends import KNOWN
from latpred.core.gpu_spec import GpuSpec
from latpred.core.hardware import Hardware, Value
from latpred.core.text import name_key
from latpred.ops import OPS, formula_parts
from latpred.ops.base import Constant, Constants, Cost, CostModel, Field, Shape
from latpred.ops.formula_parts import BASELINE_FLOOR_US
from latpred.ops.query import Context
from latpred.predicting.configs import unmeasured
from latpred.predicting.learned.own_op import OwnOp
from latpred.predicting.model.forest import Array
from latpred.predicting.selector import bundled_selector

SCALE = "scale"
_SCALE = Constant(1.0, 1e-9, 1e9, "Factor on the whole time", sd=10.0)
_EXPONENT = Constant(1.0, math.exp(-6), math.exp(6), "e to the power of a term's exponent")
# Work is a sum of products of some of the sizes, as M x N x K and N x K are. So the laws start from
# the one that fits best alone: steeper, flatter, and steeper without each size in turn.
_STEEP, _FLAT = 1.4, 0.4
_MOST_LEFT_OUT = 4
_ALIGNMENT = 8.0  # a size that this does not divide often gets narrower loads
_RIDGE = 1e-4
_LARGEST_DIVISOR = 256
_MOST_PAIRED = 10  # numeric columns of a configuration, whose ratios the trees are given
_BLOCK = re.compile(r"(?:block|tile|blk|b)(?:size)?(\w+)")


def _log(xp: Any, field: Field, value: Value) -> Value:
    return xp.log(value if field.kind == "size" else 1 + value)


def _terms(xp: Any, fields: list[Field], s: Shape) -> Iterator[Value]:
    """What log time may be linear in: each number's log, each flag, and each word but the first."""
    for field in fields:
        value = getattr(s, field.name)
        if field.choices:
            yield from (xp.where(value == at, 1.0, 0.0) for at in range(1, len(field.choices)))
        else:
            yield value if field.kind == "flag" else _log(xp, field, value)


def _dtype_terms(xp: Any, hw: Hardware) -> tuple[Value, ...]:
    return xp.log(hw.element_bytes), hw.tensor_cores


def _blocked_sizes(op: OwnOp) -> list[tuple[str, str]]:
    """Each size with the column that is named as its block, as BLOCK_M is for M."""
    sizes = {name_key(f.name): f.name for f in op.fields if f.kind == "size" and f.name in op.sizes}
    blocks = (f.name for f in op.fields if f.kind == "size" and f.name in op.config)
    matches = ((_BLOCK.fullmatch(name_key(block)), block) for block in blocks)
    return [(sizes[match[1]], block) for match, block in matches if match and match[1] in sizes]


class LearnedFormula(CostModel):
    """`shapes` and `hw` are of the table's rows. No time is read here, so folds can share one."""

    def __init__(self, op: OwnOp, shapes: Array, hw: Hardware) -> None:
        self.op = op
        columns = list(self.terms(np, op.named(shapes.T), hw))
        self._centres = [float(np.mean(column)) for column in columns]

    @abstractmethod
    def terms(self, xp: Any, s: Shape, hw: Hardware) -> Iterator[Value]: ...

    @abstractmethod
    def prior(self, s: Shape, hw: Hardware, log_us: Array) -> dict[str, float]:
        """Where the fit to these rows starts, and what it stays near."""

    def _centred(self, xp: Any, s: Shape, hw: Hardware) -> list[Value]:
        pairs = zip(self.terms(xp, s, hw), self._centres, strict=True)
        return [term - centre for term, centre in pairs]

    def _exponents(self, law: object) -> list[str]:
        return [f"law_{law}_term_{at}" for at in range(len(self._centres))]

    def _power_law(self, xp: Any, law: object, terms: list[Value], k: Constants) -> Value:
        pairs = zip(self._exponents(law), terms, strict=True)
        return xp.exp(sum((xp.log(getattr(k, name)) * term for name, term in pairs), 0.0))

    def _best_exponents(self, s: Shape, hw: Hardware, log_us: Array, guess: Any = 0.0) -> Array:
        """Of the one power law that fits best. Where the rows cannot tell, they are the guess."""
        terms = np.column_stack(np.broadcast_arrays(log_us, *self._centred(np, s, hw)))[:, 1:]
        terms = terms - terms.mean(axis=0)
        left = log_us - log_us.mean() - terms @ np.broadcast_to(guess, terms.shape[1])
        ridge = _RIDGE * len(log_us) * np.eye(terms.shape[1])
        exponents: Array = guess + np.linalg.solve(terms.T @ terms + ridge, terms.T @ left)
        return exponents.clip(-5, 5)

    def _common_features(self, xp: Any, s: Shape, hw: Hardware) -> dict[str, Value]:
        features = {"tensor_cores": hw.tensor_cores}
        whole = [field.name for field in self.op.fields if field.kind == "size"]
        for name in (name for name in whole if name in self.op.sizes):
            divides = formula_parts.power_of_two_part(xp, getattr(s, name), _LARGEST_DIVISOR)
            features[f"twos in {name}"] = divides
        for size, block in _blocked_sizes(self.op):
            features[f"{size} over {block}"] = getattr(s, size) / getattr(s, block)
            features[f"{block} filled"] = formula_parts.fill(
                xp, getattr(s, size), getattr(s, block)
            )
        # What a thread or a warp does is a ratio of a configuration's numbers, or a product.
        paired = [name for name in whole if name in self.op.config][:_MOST_PAIRED]
        for a, b in [] if self.op.tile_columns else itertools.combinations(paired, 2):
            features[f"{a} over {b}"] = getattr(s, a) / getattr(s, b)
            features[f"{a} times {b}"] = getattr(s, a) * getattr(s, b)
        return features


class BorrowedFormula(LearnedFormula):
    """The formula of the op that it is like, times a power law of the columns which that lacks."""

    def __init__(self, op: OwnOp, shapes: Array, hw: Hardware, spec: GpuSpec, dtype: str) -> None:
        self._like = like = OPS[str(op.like)]
        read = {*like.field_names, *op.tile_columns.values()}
        self._unread = [field for field in op.fields if field.name not in read]
        super().__init__(op, shapes, hw)
        # An op's variants may have several cost models. The first keeps its constants' own names.
        self._models: list[CostModel] = []
        self._model_of_variant: list[int] = []
        self._starts = dict.fromkeys([SCALE, *self._exponents("own")], 1.0)
        limits = {SCALE: _SCALE} | dict.fromkeys(self._exponents("own"), _EXPONENT._replace(sd=3.0))
        for variant in range(len(like.variants)):
            model, fitted = self._cost_model(spec, dtype, variant)
            kinds = [(type(each), each.tag) for each in (*self._models, model)]
            self._model_of_variant.append(at := kinds.index(kinds[-1]))
            if at == len(self._models):
                self._models.append(model)
                for name, constant in model.constants.items():
                    limits[self._name(at, name)] = constant
                    self._starts[self._name(at, name)] = fitted.get(name, constant.start)
        self.constants = limits

    def _cost_model(self, spec: GpuSpec, dtype: str, variant: int) -> tuple[CostModel, Any]:
        """With the constants that the bundled model has for it on that card."""
        like = self._like
        if self.op.triton:
            return self.op.triton, unmeasured.constants(self.op.triton, spec)
        stated = next((f.default for f in self.op.fields if f.name == "backend"), None)
        backend = str(stated) if stated in KNOWN else None
        estimator = bundled_selector().estimator(
            Context(like, spec, dtype, backend, "cold", variant)
        )
        model = like.cost_model(like.dispatch(backend, variant, dtype, spec), variant)
        return model, estimator.parameters.k

    @staticmethod
    def _name(model: int, constant: str) -> str:
        return f"model_{model}_{constant}" if model else constant

    def terms(self, xp: Any, s: Shape, hw: Hardware) -> Iterator[Value]:
        yield from _terms(xp, self._unread, s)
        yield from _dtype_terms(xp, hw)

    def prior(self, s: Shape, hw: Hardware, log_us: Array) -> dict[str, float]:
        plain_us = self.cost(np, s, hw, SimpleNamespace(**self._starts)).time_us
        exponents = self._best_exponents(s, hw, log_us - np.log(plain_us))
        return self._starts | dict(zip(self._exponents("own"), np.exp(exponents), strict=True))

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        like_shape, costs = self.op.as_like(s), []
        for at, model in enumerate(self._models):
            own = {name: getattr(k, self._name(at, name)) for name in model.constants}
            costs.append(model.cost(xp, like_shape, hw, SimpleNamespace(**own)))
        chosen: Value = 0.0
        if len(costs) > 1:
            chosen = formula_parts.pick(xp, self._like.variant(like_shape), self._model_of_variant)

        def pick(values: Any) -> Value:
            return formula_parts.pick(xp, chosen, list(values))

        names = dict.fromkeys(name for cost in costs for name in cost.features)
        features = {name: pick(cost.features.get(name, 0.0) for cost in costs) for name in names}
        time_us, tile_m, tile_n, waves = (pick(cost[at] for cost in costs) for at in range(4))
        factor = self._power_law(xp, "own", self._centred(xp, s, hw), k)
        features |= {"own_factor": factor} | self._common_features(xp, s, hw)
        return Cost(time_us * factor * getattr(k, SCALE), tile_m, tile_n, waves, features)


class PowerLaws(LearnedFormula):
    """A floor, and a few power laws of all the fields, since a kernel has more than one limit."""

    def __init__(self, op: OwnOp, shapes: Array, hw: Hardware, usual: Hardware) -> None:
        """`usual` is the hardware of most of the rows. Other hardware scales its times."""
        super().__init__(op, shapes, hw)
        self._usual = usual
        first_terms = np.cumsum([0, *(len(f.choices) - 1 if f.choices else 1 for f in op.fields)])
        spans = np.ptp(np.log1p(shapes), axis=0)[: len(op.sizes)]
        sizes = [at for at in np.argsort(-spans) if op.fields[at].kind == "size"]
        # The positions of the sizes' terms, from the size that varies most.
        self._size_terms = first_terms[sizes]
        self._fixed_terms = first_terms[[at for at in sizes if spans[at] == 0]]
        varying = len(sizes) - len(self._fixed_terms)
        self._left_out = self._size_terms[: min(varying, _MOST_LEFT_OUT)]
        self._laws = laws = range(len(op.work_graph.outputs) + 2 + len(self._left_out))
        self.constants = {
            SCALE: _SCALE,
            "floor_us": Constant(BASELINE_FLOOR_US, 1e-3, 1e6, "Time of the smallest kernel", sd=2),
            **{
                f"law_{law}_us": Constant(1.0, 1e-9, 1e12, "At middling sizes", sd=5)
                for law in laws
            },
            **{name: _EXPONENT for law in laws for name in self._exponents(law)},
        }

    def terms(self, xp: Any, s: Shape, hw: Hardware) -> Iterator[Value]:
        yield from _terms(xp, list(self.op.fields), s)
        for size, block in _blocked_sizes(self.op):
            yield -xp.log(formula_parts.fill(xp, getattr(s, size), getattr(s, block)))
        for field in self.op.fields[: len(self.op.sizes)]:
            if field.kind == "size":
                yield xp.where(getattr(s, field.name) % _ALIGNMENT != 0, 1.0, 0.0)
        yield from _dtype_terms(xp, hw)
        # For values of one byte: another dtype scales the whole time.
        stated = self.op.work(xp, s, 1.0)._asdict()
        yield from (xp.log(stated[name]) for name in self.op.work_graph.outputs)

    def prior(self, s: Shape, hw: Hardware, log_us: Array) -> dict[str, float]:
        log_us = log_us - np.log(self._slowness(np, s, hw))
        terms = len(self._centres)
        stated = range(terms - len(self.op.work_graph.outputs), terms)
        # Time is in proportion to the stated work, or failing that to each size.
        guess = np.zeros(terms)
        guess[[*stated] or self._size_terms] = 1 / max(len(stated), 1)
        best = self._best_exponents(s, hw, log_us, guess)
        prior = {SCALE: 1.0, "floor_us": min(BASELINE_FLOOR_US, math.exp(log_us.min()) / 2)}

        def start(steepness: float, at: Any = (), exponent: float = 0.0) -> Array:
            exponents = best.copy()
            exponents[[*self._size_terms, *stated]] *= steepness
            exponents[self._fixed_terms] = 0.0 if stated else 1.0
            exponents[[*at]] = exponent
            return exponents.clip(-5, 5)

        starts = [start(_STEEP), start(_FLAT), *(start(_STEEP, [at]) for at in self._left_out)]
        starts += [start(0.0, [at], 1.0) for at in stated]  # in proportion to FLOPs, or to bytes
        for law, exponents in zip(self._laws, starts, strict=True):
            prior |= dict(zip(self._exponents(law), np.exp(exponents), strict=True))
            prior[f"law_{law}_us"] = math.exp(log_us.mean()) / len(starts)
        return prior

    def _slowness(self, xp: Any, s: Shape, hw: Hardware) -> Value:
        """How much longer the work takes on this hardware than on the usual one."""
        usual, stated = self._usual, self.op.work_graph.outputs
        if self.op.has_work:
            return self.op.roofline_us(xp, s, hw) / self.op.roofline_us(xp, s, usual)
        compute = usual.flops_per_us / hw.flops_per_us
        memory = usual.dram_bytes_per_us / hw.dram_bytes_per_us
        memory = memory * hw.element_bytes / usual.element_bytes
        if stated:
            return compute if "flops" in stated else memory
        return xp.sqrt(compute * memory)

    def cost(self, xp: Any, s: Shape, hw: Hardware, k: Constants) -> Cost:
        terms = self._centred(xp, s, hw)
        laws_us = [
            getattr(k, f"law_{law}_us") * self._power_law(xp, law, terms, k) for law in self._laws
        ]
        usual_us = sum(laws_us)
        time_us = k.floor_us + usual_us * self._slowness(xp, s, hw)
        features = {
            "floor_share": k.floor_us / time_us,
            "usual_us": usual_us,
            **{f"law {law} share": law_us / usual_us for law, law_us in enumerate(laws_us)},
            **self._common_features(xp, s, hw),
        }
        return Cost(time_us * getattr(k, SCALE), 0.0, 0.0, 0.0, features)
