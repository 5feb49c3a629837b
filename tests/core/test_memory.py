import dataclasses

import pytest

import latpred
from latpred.core.catalog import listed_gpus, resolve_gpu
from latpred.core.memory import (
    TORCH_RESERVE,
    Live,
    count_memory,
    device_bytes,
    engine_reserve,
    usable_bytes,
)

# The totals in public torch and vLLM logs, in GiB.
REPORTED_GIB = {
    "V100": 15.77,
    "V100-PCIE-32GB": 31.75,
    "T4": 14.56,
    "A10G": 22.06,
    "L4": 22.07,
    "L40S": 44.3,
    "RTX3090": 23.58,
    "RTX4090": 23.55,
    "RTX4080": 15.67,
    "RTX5090": 31.36,
    "RTX-A6000": 47.54,
    "RTX-PRO-6000": 94.97,
    "A100": 39.38,
    "A100-80GB": 79.14,
    "H100": 79.18,
    "H100-NVL": 93.11,
    "H20": 95.0,
    "H200": 139.8,
    "B200": 178.35,
    "B300": 267.69,
    "GB200": 184.31,
    "GB300": 276.5,
    "GB10": 119.7,
    "MI300X": 191.98,
    "H200 MIG 1g.18gb": 16.0,
    "NVIDIA A100 80GB PCIe MIG 1g.10gb": 9.5,
}


@pytest.mark.parametrize(("gpu", "gib"), REPORTED_GIB.items())
def test_a_card_has_the_memory_that_cuda_reports(gpu, gib):
    assert device_bytes(resolve_gpu(gpu)) / 2**30 == pytest.approx(gib, rel=0.01)


def test_a_vgpu_loses_the_hypervisors_share_too():
    assert device_bytes(resolve_gpu("NVIDIA A10-8Q")) == 7 * 2**30


def test_memory_that_was_read_from_a_device_is_not_reduced_again():
    collected = dataclasses.replace(resolve_gpu("L4"), id="mine", mem_gb=22.1)
    assert device_bytes(collected) == 22.1 * 2**30
    a_slice = dataclasses.replace(resolve_gpu("H200 MIG 1g.18gb"), mem_gb=16.0)
    assert device_bytes(a_slice) == 16 * 2**30


def test_no_rule_gives_more_than_the_card_has():
    for gpu in listed_gpus().values():
        shared, alone = (usable_bytes(gpu, engine_reserve(gpu, gpus)) for gpus in (2, 1))
        assert 0 < shared < alone < device_bytes(gpu) <= gpu.mem_gb * 2**30
        assert 0 < usable_bytes(gpu, TORCH_RESERVE) < device_bytes(gpu)


def test_unknown_memory_gives_no_verdict():
    card = dataclasses.replace(resolve_gpu("L4"), id="mine", mem_gb=None)
    for reserve in (TORCH_RESERVE, engine_reserve(card)):
        fit = count_memory(card, reserve, [Live(1)])
        assert fit.fits is None
        assert "no mem_gb" in fit.notes("its tensors")[0]


def test_operands_within_the_datasheet_but_beyond_the_device_do_not_fit():
    def notes(gb):
        return " ".join(latpred.predict("gemm", M=1, N=gb * 5000, K=100_000, gpu="L4").notes)

    assert "does not fit" in notes(24)
    assert "does not fit" not in notes(21)
