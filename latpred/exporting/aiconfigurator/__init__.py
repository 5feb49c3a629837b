"""A systems folder for AIConfigurator: the GPU's figures, and Parquet tables in ms."""

from __future__ import annotations

import shlex

import pandas as pd

from latpred.architectures.architecture import RecurrentHeads
from latpred.errors import QueryError
from latpred.exporting.aiconfigurator import attention, layers
from latpred.exporting.aiconfigurator.system import NCCL_VERSION, system_notes, system_yaml
from latpred.exporting.job import Job, Profile

# The only version of each engine that AIConfigurator 0.12 answers for.
_VERSIONS = {"vllm": "0.24.0", "sglang": "0.5.14", "trtllm": "1.3.0rc20"}
_DEFAULT_ENGINE = "vllm"
_KERNEL_SOURCE = "latpred_predicted"
_WRITERS = (
    layers.gemm_rows,
    layers.moe_rows,
    layers.collectives_rows,
    attention.attention_rows,
    attention.delta_net_rows,
)


def profile(job: Job) -> Profile:
    _check_layers(job)
    backend = job.deployment.engine.backend
    engine = backend if backend in _VERSIONS else _DEFAULT_ENGINE
    parts: dict[str, list[pd.DataFrame]] = {}
    mla = attention.mla_module_rows if engine == "vllm" else attention.mla_rows
    for writer in (*_WRITERS, mla):
        for name, rows in writer(job):
            parts.setdefault(name, []).append(rows)
    tables, texts = {}, {f"{job.hardware_name}.yaml": system_yaml(job)}
    listed: dict[str, list[str]] = {}
    for name, pieces in parts.items():
        family, table = name.split("/")
        library, version = (
            ("nccl", NCCL_VERSION) if table == "nccl" else (engine, _VERSIONS[engine])
        )
        folder = f"data/{job.hardware_name}/{family}/{library}/{version}"
        rows = pd.concat(pieces, ignore_index=True).drop_duplicates()
        labels = {"framework": engine.upper(), "version": version, "device": job.gpu.id}
        labels |= {} if "kernel_source" in rows else {"kernel_source": _KERNEL_SOURCE}
        tables[f"{folder}/{table}_perf.parquet"] = rows.assign(**labels)
        listed.setdefault(folder, []).append(table)
    texts |= {f"{folder}/collection_meta.yaml": _meta(folder, listed[folder]) for folder in listed}
    usage = (
        f"aiconfigurator cli estimate --systems-paths {shlex.quote(str(job.out))} \\\n"
        f"  --system {job.hardware_name} --backend {engine} --backend-version {_VERSIONS[engine]} "
        f"--tp-size {job.ranks[0]} --model-path ..."
    )
    note = "AIConfigurator calls these tables silicon data. They are predictions."
    notes = [note, *system_notes(job)]
    if any(weights.upcast for layer in job.deployment.precision.layers for _, weights in layer):
        notes.append(
            "This checkpoint's GEMMs are the int8_wo rows: choose that GEMM quant mode. Every "
            "other row, those of experts included, is of the dtype that labels it."
        )
    return Profile(tables, usage, texts, notes)


def _check_layers(job: Job) -> None:
    lacking: str
    for heads in {layer.heads for layer in job.model.layers if layer.heads}:
        if isinstance(heads, RecurrentHeads):
            lacking = heads.kind if heads.kind == "Mamba2" else ""
        else:
            lacking = "sparse attention" if heads.top_k else ""
        if lacking:
            raise QueryError(
                f"{job.model.name} has {lacking}, whose tables latpred cannot write for "
                "AIConfigurator. `latpred plan` prices it."
            )


def _meta(folder: str, tables: list[str]) -> str:
    *_, library, version = folder.split("/")
    lines = [
        "# Predicted by latpred. Nothing here was measured.",
        "schema_version: 1",
        "provenance: predicted",
        f'runtime: {{framework: {library}, version: "{version}"}}',
        "tables:",
        *(f"  {table}_perf: {{status: complete}}" for table in tables),
    ]
    return "\n".join(lines) + "\n"
