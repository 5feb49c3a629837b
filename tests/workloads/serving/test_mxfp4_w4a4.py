"""MXFP4 weights with MXFP4 inputs, on cards with 4-bit units and without."""

import pytest

from latpred import LatpredError, predict, predict_model, predict_serving
from latpred.core.dtypes import DTYPES, dtype_of_width
from latpred.measurements.profiler import kernel_names
from served_steps import TINY, TINY_MOE

W4A4 = "mxfp4_w4a4"
FP4 = {"dtype": "fp4", "group_size": 32}
FLOAT4 = {"num_bits": 4, "type": "float", "group_size": 32}


def quark(inputs):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": FP4, "input_tensors": inputs},
    }


def compressed(inputs):
    group = {"weights": FLOAT4, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


def step(settings, gpu, config=TINY, **options):
    return predict_model(config | {"quantization_config": settings}, gpu, **options)


@pytest.mark.parametrize("config", [TINY, TINY_MOE])
@pytest.mark.parametrize(
    "settings",
    [quark(FP4), compressed(FLOAT4), {"quant_method": "fp_quant", "forward_dtype": "mxfp4"}],
)
def test_a_checkpoint_uses_4_bit_units_where_there_are_some(settings, config):
    amd, blackwell, hopper = (step(settings, gpu, config) for gpu in ("MI355X", "B200", "H100"))
    assert set(amd.ops["dtype"]) == set(blackwell.ops["dtype"]) == {"bf16", W4A4}
    assert set(hopper.ops["dtype"]) == {"bf16", "mxfp4"}
    assert any("weight-only mxfp4: H100-SXM has no units" in note for note in hopper.notes)
    assert amd.weights_gb == hopper.weights_gb and amd.kv_dtype == "bf16"


@pytest.mark.parametrize(
    "settings",
    [
        quark(None),
        quark({"dtype": "fp8_e4m3"}),
        compressed(None),
        compressed(FLOAT4 | {"num_bits": 8}),
    ],
)
def test_wider_inputs_leave_it_weight_only(settings):
    assert step(settings, "MI355X").dtype == "mxfp4"


@pytest.mark.parametrize(("gpu", "runs_as"), [("MI355X", W4A4), ("H100", "mxfp4")])
@pytest.mark.parametrize("asked", ["mxfp4", W4A4])
def test_either_name_means_the_checkpoints_own_format(asked, gpu, runs_as):
    settings = quark(FP4) | {"exclude": ["*self_attn*"]}
    named = step(settings, gpu, dtype=asked)
    assert named.dtype == runs_as and named.weights_gb == step(settings, gpu).weights_gb


def test_asking_for_it_needs_4_bit_units():
    with pytest.raises(LatpredError, match=W4A4):
        predict_model("llama70b", "MI300X", dtype=W4A4)


def test_it_serves_long_prompts_faster_than_fp8_on_an_mi355x():
    load = {
        "gpu": "MI355X",
        "kv_dtype": "fp8",
        "bs": 64,
        "input_tokens": 8192,
        "output_tokens": 1024,
    }
    narrow, fp8 = (predict_serving("llama70b", dtype=dtype, **load) for dtype in (W4A4, "fp8"))
    assert narrow.dtype == W4A4 and narrow.ttft_ms < fp8.ttft_ms and narrow.tpot_ms < fp8.tpot_ms


def test_a_large_gemm_beats_the_weight_only_one():
    shape = {"gpu": "B200", "M": 8192, "N": 8192, "K": 8192}
    narrow, wide = (predict("gemm", dtype=dtype, **shape) for dtype in (W4A4, "mxfp4"))
    assert narrow.gpu_time_ms < wide.gpu_time_ms / 2


def test_its_width_means_mxfp4_unless_it_is_the_likeliest():
    width = DTYPES[W4A4].element_bytes
    assert [dtype_of_width(width, likeliest) for likeliest in ("bf16", W4A4)] == ["mxfp4", W4A4]


@pytest.mark.parametrize(
    "name", ["aiter::f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128", "_gemm_afp4wfp4_kernel"]
)
def test_aiters_kernels_show_it_in_their_names(name):
    assert kernel_names.dtype(name) == W4A4
