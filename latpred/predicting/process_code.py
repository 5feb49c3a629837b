"""`GaussianProcess.many`'s sums over the measurements, compiled for one query.

In numpy they take seven calls, which cost several times what the arithmetic does.
"""

from __future__ import annotations

import functools
import struct

import numpy as np

from latpred.models import jit
from latpred.models.codegen import for_python
from latpred.models.llvm_text import Carried, constants, each, exactly, load, loop, splat, store
from latpred.predicting.derived import OnFloats
from latpred.predicting.gaussian_process import COORDINATE_LENGTH_SCALE, ROUNDING, GaussianProcess

_LANES = 4  # measurements in each instruction
_VECTOR, _SUFFIX = f"<{_LANES} x double>", f"v{_LANES}f64"


def _all(number: float) -> str:
    return constants("double", _LANES, exactly(number))


def _squared_distance(name: str, columns: range) -> str:
    """`%name`, from the query to each of a block's measurements, over some of their features."""
    lines, total = [], _all(ROUNDING)
    for at in columns:
        lines += [
            load(f"measured{at}", _VECTOR, "%cells", at),
            f"%gap{at} = fsub {_VECTOR} %query{at}, %measured{at}",
            f"%square{at} = fmul {_VECTOR} %gap{at}, %gap{at}",
            f"%total{at} = fadd {_VECTOR} {total}, %square{at}",
        ]
        total = f"%total{at}"
    return "\n".join([*lines, f"%{name} = fadd {_VECTOR} {total}, zeroinitializer"])


def _source(coordinates: int, width: int) -> str:
    """The context holds the number of blocks, and then the blocks."""
    block = f"""
  %cells = getelementptr [{width + 1} x {_VECTOR}], ptr %data, i64 %block
  {_squared_distance("apart", range(coordinates))}
  {_squared_distance("unlike", range(coordinates, width))}
  %scaled = fmul {_VECTOR} %apart, {_all(COORDINATE_LENGTH_SCALE**-2)}
  %both = fadd {_VECTOR} %scaled, %unlike
  %distance = call {_VECTOR} @llvm.sqrt.{_SUFFIX}({_VECTOR} %both)
  %exponent = fneg {_VECTOR} %distance
  %local = call {_VECTOR} @llvm.exp.{_SUFFIX}({_VECTOR} %exponent)
  {load("weight", _VECTOR, "%cells", width)}
  %term = fmul {_VECTOR} %local, %weight
  %sum.next = fadd {_VECTOR} %sum, %term
  %greater = fcmp ogt {_VECTOR} %local, %greatest
  %greatest.next = select <{_LANES} x i1> %greater, {_VECTOR} %local, {_VECTOR} %greatest
  %less = fcmp olt {_VECTOR} %apart, %least
  %least.next = select <{_LANES} x i1> %less, {_VECTOR} %apart, {_VECTOR} %least"""
    carried = (
        Carried("sum", _VECTOR, _all(0.0)),
        Carried("greatest", _VECTOR, _all(0.0)),
        Carried("least", _VECTOR, _all(np.inf)),
    )
    return f"""
declare {_VECTOR} @llvm.sqrt.{_SUFFIX}({_VECTOR})
declare {_VECTOR} @llvm.exp.{_SUFFIX}({_VECTOR})
declare double @llvm.vector.reduce.fadd.{_SUFFIX}(double, {_VECTOR})
declare double @llvm.vector.reduce.fmax.{_SUFFIX}({_VECTOR})
declare double @llvm.vector.reduce.fmin.{_SUFFIX}({_VECTOR})
define void @one(ptr %features, ptr %context, ptr %answer) {{
  {load("blocks", "i64", "%context", 0)}
  %data = getelementptr i64, ptr %context, i64 1
  {each(load("feature#", "double", "%features", "#"), width)}
  {each(splat("query#", "double", _LANES, "%feature#"), width)}
  {loop("block", "%blocks", block, *carried)}
  %out0 = call double @llvm.vector.reduce.fadd.{_SUFFIX}(double 0.0, {_VECTOR} %sum)
  %out1 = call nnan double @llvm.vector.reduce.fmax.{_SUFFIX}({_VECTOR} %greatest)
  %out2 = call nnan double @llvm.vector.reduce.fmin.{_SUFFIX}({_VECTOR} %least)
  {each(store("%out#", "double", "%answer", "#", "slot#"), 3)}
  ret void
}}{for_python(width, 3)}"""


def compiled_sums(process: GaussianProcess) -> OnFloats:
    """From a query's coordinates and traits to the figures of its `Sums`."""
    rows = np.column_stack([*process.features, process.weights])
    # The last block is filled with copies of a measurement that have no weight.
    filling = np.tile([*rows[-1, :-1], 0.0], (-len(rows) % _LANES, 1))
    blocks = np.vstack([rows, filling]).reshape(-1, _LANES, rows.shape[1]).swapaxes(1, 2)
    widths = process.features.coordinates.shape[1], rows.shape[1] - 1
    module = jit.cached((__name__, widths), functools.partial(_source, *widths))
    assert module, "the caller checks that code can be compiled"
    return module.builtin("figures", (struct.pack("q", len(blocks)) + blocks.tobytes(),))
