"""The YAML file that describes a GPU and its node to AIConfigurator."""

from __future__ import annotations

from latpred.core.gpu_spec import GpuSpec
from latpred.core.version import PREDICTED_MARK, VERSION
from latpred.exporting.job import Job
from latpred.schedule.network import NODE_GPUS, Network

NCCL_VERSION = "2.27.3"  # only names the folder of the collectives' table

# The figures that are not the GPU's own are the allowances of AIConfigurator's own systems.
_TEMPLATE = """\
# Predicted by latpred. Nothing under data_dir was measured.
{mark}: "{version}"
data_dir: data/{name}
gpu:
  mem_bw: {mem_bw:.0f}
  mem_bw_empirical_scaling_factor: 0.8
  mem_empirical_constant_latency: 0.000003
  mem_capacity: {mem_capacity:.0f}
{rates}
  power: {power:.0f}
  sm_version: {sm_version}
node:
  num_gpus_per_node: {node_gpus}
  inter_node_bw: {network_bw:.0f}
  intra_node_bw: {link_bw:.0f}
  pcie_bw: 64000000000
  p2p_latency: 0.00001
misc:
  nccl_mem: {{1: 0, 2: 358612992, 4: 411041792, 8: 411041792}}
  other_mem: 3758096384
  nccl_version: "{nccl_version}"
"""


def _stated_sm_version(gpu: GpuSpec) -> int | None:
    major, _, minor = gpu.compute_capability.partition(".")
    return int(major) * 10 + int(minor or 0) if major.isdigit() else None


def _sm_version(gpu: GpuSpec) -> int:
    """Its compute capability, or else the first data-centre one that has its units."""
    return _stated_sm_version(gpu) or (100 if gpu.fp4_tflops else 90 if gpu.fp8_tflops else 80)


def system_yaml(job: Job) -> str:
    gpu = job.gpu
    rates_tflops = {
        "bfloat16": gpu.peak_tflops(job.activations),
        "int8": gpu.int8_tops,
        "fp8": gpu.fp8_tflops,
        "fp4": gpu.fp4_tflops,
    }
    rates = [f"  {name}_tc_flops: {rate * 1e12:.0f}" for name, rate in rates_tflops.items() if rate]
    return _TEMPLATE.format(
        mark=PREDICTED_MARK,
        version=VERSION,
        name=job.hardware_name,
        mem_bw=gpu.mem_bw_gbs * 1e9,
        mem_capacity=job.mem_gib * 2**30,
        rates="\n".join(rates),
        power=gpu.tdp_w or 0,
        sm_version=_sm_version(gpu),
        node_gpus=max(NODE_GPUS, *job.ranks),
        network_bw=Network.of(gpu).gbs * 1e9,
        link_bw=job.link_gbs * 1e9,
        nccl_version=NCCL_VERSION,
    )


def system_notes(job: Job) -> list[str]:
    notes = list(job.memory_notes)
    if not _stated_sm_version(job.gpu):
        notes.append(
            f"{job.gpu.id} has no NVIDIA compute capability, so sm_version is "
            f"{_sm_version(job.gpu)}, the first with its units."
        )
    if job.activations != "bf16":
        notes.append(f"AIConfigurator knows no {job.activations}: those rows say bfloat16.")
    return notes
