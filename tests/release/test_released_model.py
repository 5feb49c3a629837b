"""The models that were released keep their answers, as any folder that a user trained must."""

import io
import subprocess
import zipfile

import pytest

import latpred
from release_answers import RELEASE, assert_same_answers


def released(commit, tmp_path_factory):
    command = ["git", "archive", "--format=zip", "-0", commit, "models"]
    try:
        archive = subprocess.run(command, cwd=RELEASE.parents[2], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has {commit}")
    root = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(root)
    return root / "models"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return released("eecdfb3", tmp_path_factory)


def test_a_model_of_version_2_keeps_its_one_factor_for_amds_cards(tmp_path_factory):
    predictor = latpred.load(released("1ba9456", tmp_path_factory))
    for gpu, dtype, released_ms in (
        ("MI300X", "fp16", (0.54903, 1.09806, 2.19612)),
        ("MI210", "fp16", (2.37291, 4.04849, 8.09698)),
        ("MI355X", "fp8_block", (0.263436, 0.395761, 0.455125)),
    ):
        p = predictor.predict("gemm", M=4000, N=8192, K=8192, gpu=gpu, dtype=dtype)
        assert (p.low_ms, p.gpu_time_ms, p.high_ms) == pytest.approx(released_ms, rel=1e-5)


def test_the_full_model_keeps_its_answers(folder):
    assert_same_answers(latpred.load(folder), RELEASE / "bundled_answers.jsonl", rel=1e-3)


@pytest.mark.parametrize(
    ("op", "shape", "released_ms"),
    [
        ("gemm", {"M": 4000, "N": 8192, "K": 8192}, (2.56811, 3.57502, 7.07007)),
        (
            "attention",
            {"bs": 4, "seq": 2048, "n_heads": 32, "head_dim": 128},
            (0.993049, 1.38920, 2.19663),
        ),
    ],
)
def test_so_does_a_card_whose_fp16_rate_is_not_its_bf16_rate(folder, op, shape, released_ms):
    p = latpred.load(folder).predict(op, gpu="MI100", dtype="fp16", **shape)
    assert (p.low_ms, p.gpu_time_ms, p.high_ms) == pytest.approx(released_ms, rel=1e-5)
    assert not any("interval is wide" in note for note in p.notes)
