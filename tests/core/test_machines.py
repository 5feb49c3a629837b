"""The cards that people have, the names that drivers give them, and specs that came first."""

import csv
import dataclasses
import hashlib
import json
import re
from pathlib import Path

import pandas as pd
import pytest

import latpred
from latpred import GpuSpec
from latpred.core import catalog, paths
from latpred.core.catalog import listed_gpus, resolve_gpu
from latpred.errors import DataError, QueryError
from latpred.measurements.store import store

INPUTS = Path(__file__).parent / "inputs"  # their times are made up
GEMM = {"op": "gemm", "M": 4096, "N": 4096, "K": 4096}
OWN = {"sms": 76, "mem_bw_gbs": 650, "l2_mb": 64, "fp32_tflops": 45, "bf16_tflops": 90}


def store_as_0_1_did(home, name, **figures):
    """It named the file after the id, less brand, case and spacing, and stated no edition."""
    key = re.sub(r"nvidia|geforce|amd|instinct|\W", "", name.lower())
    (home / "gpus").mkdir(parents=True, exist_ok=True)
    path = home / "gpus" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    path.write_text(json.dumps({"id": name, **OWN, **figures}))
    return GpuSpec.from_file(path)


@pytest.mark.parametrize(
    ("name", "gpu", "sms", "mem_gb", "mem_bw_gbs", "bf16_tflops"),
    [
        ("NVIDIA GeForce RTX 3060", "RTX3060", 28, 12, 360, 25.5),
        ("rtx 3060 8gb", "RTX3060-8GB", 28, 8, 240, 25.5),
        ("3080", "RTX3080", 68, 10, 760, 59.5),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX4070Ti-SUPER", 66, 16, 672, 88.2),
        ("4070 Ti", "RTX4070Ti", 60, 12, 504, 80.2),
        ("RTX 4080", "RTX4080", 76, 16, 717, 97.5),
        ("NVIDIA GeForce RTX 5080", "RTX5080", 84, 16, 960, 112.6),
        ("A4000", "RTX-A4000", 48, 16, 448, 76.7),
        ("NVIDIA RTX A5000", "RTX-A5000", 64, 24, 768, 111.1),
        ("NVIDIA RTX 5000 Ada Generation", "RTX-5000-Ada", 100, 32, 576, 261.1),
        ("DGX Spark", "GB10", 48, 128, 273, 118.8),
        ("AMD Instinct Mi325X VF", "MI325X", 304, 256, 6000, 1307.4),
        ("AMD Instinct MI355X", "MI355X", 256, 288, 8000, 2516.6),
        ("AMD Instinct MI300X VF", "MI300X", 304, 192, 5300, 1307.4),
        ("NVIDIA A10-24Q", "A10", 72, 24, 600, 125),
        ("NVIDIA L40S-12Q", "L40S-12Q", 142, 12, 864, 362),
        ("H100 MIG 3g.40gb", "NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60, 40, 1676, 449.7),
        (
            "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb+me",
            "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
            14,
            5,
            1555 / 8,
            40.4,
        ),
    ],
)
def test_names_and_figures(name, gpu, sms, mem_gb, mem_bw_gbs, bf16_tflops):
    spec = resolve_gpu(name)
    assert (spec.id, spec.sms, spec.mem_gb) == (gpu, sms, mem_gb)
    assert (spec.mem_bw_gbs, spec.bf16_tflops) == (mem_bw_gbs, bf16_tflops)
    assert resolve_gpu(spec.id) == spec


def test_every_later_card_says_what_it_was_checked_against():
    with (paths.packaged("_data") / "gpus.csv").open(encoding="utf-8") as table:
        later = [row for row in csv.DictReader(table) if row["edition"] != "1"]
    assert later and all(row["checked_against"] for row in later)


def test_dgx_spark_runs_the_kernels_of_the_rtx_blackwells():
    assert resolve_gpu("GB10").family == resolve_gpu("RTX5090").family


def test_a_driver_name_that_fits_two_boards_offers_the_other():
    assert catalog.other_variants("NVIDIA GeForce RTX 3080") == ["RTX3080-12GB"]
    assert catalog.other_variants("RTX3080-12GB") == catalog.other_variants("RTX 3070") == []


def test_a_trace_from_a_virtual_function_is_of_its_card():
    assert latpred.read(INPUTS / "mi300x-vf.json").rows["gpu"].tolist() == ["MI300X"]


def test_a_mig_slice_is_slower_than_its_board_and_keeps_its_own_rows():
    name = "NVIDIA A100-SXM4-80GB MIG 1g.10gb"
    board, part = (latpred.predict(**GEMM, gpu=gpu) for gpu in ("A100-80GB", name))
    assert part.gpu_time_ms / board.gpu_time_ms == pytest.approx(108 / 14, rel=0.25)
    assert part.support == "unseen"
    store.append(pd.DataFrame([GEMM | {"gpu": name, "gpu_time_ms": 4.5}]))
    assert latpred.predict(**GEMM, gpu="A100-80GB MIG 1g.10gb").gpu_time_ms == 4.5
    assert latpred.predict(**GEMM, gpu="A100-80GB") == board


def test_the_error_for_an_unknown_card_is_a_spec_to_fill_in(tmp_path):
    with pytest.raises(QueryError) as caught:
        resolve_gpu('Radeon "X"')
    blank = json.loads(str(caught.value).partition("that path: ")[2])
    (path := tmp_path / "card.json").write_text(json.dumps(blank))
    with pytest.raises(QueryError, match="sms=0"):
        resolve_gpu(path)
    path.write_text(json.dumps(blank | OWN | {"mem_gb": 16, "boost_mhz": 2500, "tdp_w": 300}))
    assert latpred.predict(**GEMM, gpu=path).gpu == 'Radeon "X"'


@pytest.mark.parametrize(
    ("name", "driver_name"),
    [
        ("RTX4080", None),
        ("NVIDIA GeForce RTX 4080", None),
        ("mine", "NVIDIA GeForce RTX 4080"),
        ("AMD Instinct MI300X VF", None),
        ("NVIDIA A30 MIG 1g.6gb", None),
    ],
)
def test_a_spec_stored_before_its_card_was_listed_keeps_all_that_it_had(
    cli, home, monkeypatch, name, driver_name
):
    asked = driver_name or name
    # The predictor must not remember what the name meant before.
    monkeypatch.setenv("LATPRED_HOME", str(home.parent / "other"))
    latpred.predict(**GEMM, gpu=asked)
    monkeypatch.setenv("LATPRED_HOME", str(home))
    own = store_as_0_1_did(home, name, device_names=driver_name)
    assert resolve_gpu(asked) == own
    assert not any(asked in spec.device_names for spec in listed_gpus().values())

    store.append(pd.DataFrame([GEMM | {"gpu": name, "gpu_time_ms": 9.0}]))
    assert cli("calibrate", "--gpu", asked, "--force")[0] == 0
    catalog.save_gpu(own)
    measured = latpred.predict(**GEMM, gpu=asked)
    assert (measured.gpu, measured.gpu_time_ms, measured.source) == (name, 9.0, "measured")
    assert latpred.predict(**GEMM | {"M": 4000}, gpu=asked).support == "calibrated"
    listed = [row for row in json.loads(cli("gpus", "--json")[1]) if row["id"] == name]
    assert [row["mem_bw_gbs"] for row in listed] == [650]


def test_a_spec_stored_since_does_not_take_a_listed_cards_name():
    names = ("NVIDIA GeForce RTX 3080",)
    catalog.save_gpu(GpuSpec(id="NVIDIA GeForce RTX 3080 70SM", **OWN, device_names=names))
    assert resolve_gpu(names[0]).id == resolve_gpu("RTX3080").id == "RTX3080"
    with pytest.raises(QueryError, match="already names the listed RTX3080"):
        catalog.save_gpu(GpuSpec(id="RTX 3080", **OWN))


def test_a_damaged_spec_does_not_stop_queries_of_other_cards(home):
    (home / "gpus").mkdir(parents=True)
    (home / "gpus" / "cut.json").write_text("{")
    assert latpred.predict(**GEMM, gpu="H100").gpu == "H100-SXM"
    with pytest.raises(QueryError, match=r"cut\.json"):
        resolve_gpu("mine")


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_two_cards_cannot_share_an_id_while_one_has_rows(cli, options):
    v1, v2 = INPUTS / "proto-v1.json", INPUTS / "proto-v2.json"
    assert cli("import", INPUTS / "proto-rows1.csv", "--gpu", v1)[0] == 0
    for rows in ("proto-rows2.csv", "proto-rows1.csv"):
        code, _, err = cli("import", INPUTS / rows, "--gpu", v2, *options)
        assert code == 1 and "Another card already has the id 'proto'" in err
        assert "mem_bw_gbs is 1000.0 there and 8000.0 here" in err
    with pytest.raises(DataError, match="Another card"):
        store.append(pd.DataFrame([GEMM | {"gpu": GpuSpec.from_file(v2), "gpu_time_ms": 1.0}]))
    shape = {"op": "gemm", "M": 8192, "N": 8192, "K": 8192}
    assert [latpred.predict(**shape, gpu=gpu).source for gpu in (v1, v2)] == ["measured", "model"]

    assert cli("import", "--undo")[0] == 0
    assert cli("import", INPUTS / "proto-rows2.csv", "--gpu", v2)[0] == 0
    assert resolve_gpu("proto") == GpuSpec.from_file(v2)


def test_a_copy_of_a_later_card_follows_that_card():
    card = resolve_gpu("RTX4070")
    same = latpred.predict(**GEMM, gpu=dataclasses.replace(card, mem_gb=24))
    assert same.gpu_time_ms == pytest.approx(latpred.predict(**GEMM, gpu=card).gpu_time_ms)
