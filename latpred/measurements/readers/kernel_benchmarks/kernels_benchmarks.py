"""Hugging Face's kernels-benchmarks: host time round one synchronised call, output checked."""

from __future__ import annotations

import math
import re
from typing import Any

import pandas as pd

from latpred.core.catalog import CPU
from latpred.core.dtypes import find_dtype
from latpred.measurements.readers import shape_labels
from latpred.measurements.readers.found import Found, Options
from latpred.measurements.readers.gpu_names import on_gpus, run_gpu
from latpred.measurements.readers.kernel_benchmarks import looped_calls, named_benchmarks
from latpred.measurements.readers.kernel_benchmarks.named_benchmarks import as_text
from latpred.measurements.runs import Run, is_time
from latpred.measurements.tables.numbers import number
from latpred.measurements.tables.table import Table
from latpred.ops import OPS

FORMAT = "kernels_benchmark"
HEADER = ("impl", "wl", "lat_ms")

# No field names the op in every record, so the reference, the tags and the names are tried in turn.
_OPS = {
    "": r"rotary|rope|conv1d|moe|deform",
    "rms_norm": r"rms_?norm",
    "layer_norm": r"layer_?norm|^ln_",
    "silu_mul": r"swiglu|silu_?(and_)?mul",
    "attention": r"sdpa|attn|attention|flash",
    "log_softmax": r"log_?softmax",
    "softmax": r"softmax",
    "relu": r"(?<![a-z])relu",
    "gelu": r"^gelu(?!_(and|tanh_and|mul))",
}

# Words in any of those that make it another problem than the plain forward op.
_VARIANT = re.compile(r"bwd|backward|grad|fused_?add|add_(rms|layer)|residual|varlen|paged|window")
_WORKLOAD = {"name", "dtype", "device", "seed", "causal", "batch", "seq_len", "num_tokens"}
_WORKLOAD |= {"hidden_dim", "heads", "head_dim"}
_TORCH_WORDS = {"eager", "native", "sdpa", "swiglu", "compile", "compiled", "default"}
_TORCH_WORDS |= {"max", "autotune"}
_SDPA = {"mem_eff": "efficient", "flash": "flash", "cudnn": "cudnn"}


def _part(record: dict[str, Any], name: str) -> dict[str, Any]:
    part = record.get(name)
    return part if isinstance(part, dict) else {}


def _hints(record: dict[str, Any]) -> list[str]:
    ref, tag = _part(record, "corr").get("ref"), _part(record, "tags").get("op")
    hints = (tag, ref, record.get("impl"), _part(record, "wl").get("name"))
    return [as_text(hint).lower() for hint in hints]


def _op(record: dict[str, Any]) -> str | None:
    for hint in _hints(record):
        for op, pattern in _OPS.items():
            if re.search(pattern, hint):
                return op
    return None


def _shape(op: str, workload: dict[str, Any]) -> dict[str, Any]:
    size = {name: number(value) for name, value in workload.items()}
    batch, seq, hidden = (size.get(name, math.nan) for name in ("batch", "seq_len", "hidden_dim"))
    if op == "attention":
        heads = {"n_heads": size.get("heads", math.nan), "head_dim": size.get("head_dim", math.nan)}
        # The harness's reference is unmasked.
        return {"bs": batch, "seq": seq, **heads, "causal": workload.get("causal") is True}
    rows = size.get("num_tokens", batch * seq)
    if "rows" in OPS[op].field_names:
        return {"rows": rows, "hidden": hidden}
    return {"numel": rows * hidden}


def _backend(record: dict[str, Any], op: str) -> str:
    """Only torch's own choice of kernel is `torch`. Any other goes by its implementation's name."""
    impl, tags = as_text(record.get("impl")).lower(), _part(record, "tags")
    if not impl.startswith("torch"):
        return impl or "unnamed"
    if op == "attention" and (forced := [name for word, name in _SDPA.items() if word in impl]):
        return forced[0]
    label = shape_labels.of_benchmark(impl, shape_labels.Label(op, (), None))
    if label and not set(label.unexplained) <= _TORCH_WORDS:
        return impl
    compiled = as_text(tags.get("compile")).lower() not in ("", "none", "false")
    return "inductor" if compiled or "compile" in impl else "torch"


def _run(record: dict[str, Any], options: Options, found: Found) -> Run | None:
    """The record as a run, if it says more of its problem than a row would."""
    workload, time_ms = _part(record, "wl"), number(_part(record, "lat_ms").get("p50"))
    if not (_VARIANT.search(" ".join(_hints(record))) or workload.keys() - _WORKLOAD):
        return None
    found.notes.append("A variant of an op, or a workload with further sizes, is kept as a run.")
    gpu = run_gpu(as_text(_part(record, "env").get("gpu")), options, found.notes)
    settings = {
        as_text(name): named_benchmarks.axis_value(value) for name, value in workload.items()
    }
    return Run(FORMAT, as_text(record.get("impl")), gpu, settings, [time_ms])


def _row(record: dict[str, Any]) -> dict[str, Any] | str:
    """The record as a row, or why it is skipped."""
    workload, timing = _part(record, "wl"), _part(record, "lat_ms")
    time_ms = number(timing.get("p50"))
    if not is_time(time_ms):
        error = as_text(_part(record, "err").get("type"))
        return f"the benchmark raised {error}" if error else "no time was recorded"
    if not (op := _op(record)):
        return f"{as_text(record.get('impl'))} is not an op that latpred models"
    shape = _shape(op, workload)
    if any(math.isnan(size) for size in shape.values()):
        return "its shape is unknown"
    if not (dtype := find_dtype(workload.get("dtype"))):
        return f"dtype {as_text(workload.get('dtype')) or 'unrecorded'}"
    on_cpu = as_text(workload.get("device")).lower() == CPU
    verdicts = (record.get("ok"), _part(record, "corr").get("ok"))
    return {
        "op": op,
        "gpu": CPU if on_cpu else as_text(_part(record, "env").get("gpu")),
        "dtype": dtype,
        **shape,
        "gpu_time_ms": time_ms,
        "backend": _backend(record, op),
        "kernel": as_text(record.get("impl")),
        "correct": not any(
            as_text(verdict).lower() in ("false", "0", "0.0") for verdict in verdicts
        ),
    }


def read(table: Table, options: Options) -> Found:
    cells = table.named((*HEADER, "tags", "env", "ok", "corr", "err")).cells
    found = Found()
    rows, lines = [], []
    for line, record in zip(cells.index, cells.to_dict("records"), strict=True):
        if not _part(record, "wl"):
            raise table.fault(line, "the record has no workload (wl), so it is not this format's.")
        row = _row(record)
        if isinstance(row, str):
            found.skipped[row] += 1
        elif run := _run(record, options, found):
            found.runs.append(run)
        else:
            rows.append(row)
            lines.append(line)
    frame = on_gpus(table.path, pd.DataFrame(rows, lines), options, found).assign(timer="host")
    found.rows = looped_calls.separate_host_time(frame, list(frame.get("gpu", ())), FORMAT, found)
    return found
