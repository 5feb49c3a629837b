"""What a trace's GPU and kernels are taken for. The traces are made up."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latpred
from import_samples import Trace, mm, save
from latpred import LatpredError
from latpred.core import catalog
from latpred.measurements.profiler import symbols

GIB = 2**30
A100 = "NVIDIA A100-SXM4-80GB"


def on_device(name, version, sms, memory_bytes):
    trace = json.loads(str(Trace(name).call(mm(dtype="c10::Half"))))
    figures = {"computeMajor": version[0], "computeMinor": version[1], "numSms": sms}
    trace["deviceProperties"][0] |= figures | {"totalGlobalMem": memory_bytes}
    return json.dumps(trace)


@pytest.mark.parametrize(
    ("device", "gpu"),
    [
        (("", (9, 4), 304, 206_000_000_000), "MI300X"),
        (("AMD Radeon Graphics", (9, 4), 304, 256 * GIB), "MI325X"),
        (("AMD Radeon(TM) Graphics", (9, 0), 120, 32 * GIB), "MI100"),
        (("Device 74a1", (9, 4), 304, 192 * GIB), "MI300X"),
        (("NVIDIA Graphics Device", (8, 9), 58, 22 * GIB), "L4"),
        (("NVIDIA GeForce RTX 4060 Ti", (8, 9), 34, 16_720_000_000), "RTX4060Ti-16GB"),
        (("NVIDIA GeForce RTX 4060 Ti", (8, 9), 34, 8_330_000_000), "RTX4060Ti"),
        (("NVIDIA GeForce RTX 3080", (8, 6), 70, 12_600_000_000), "RTX3080-12GB"),
        (("NVIDIA H100 80GB HBM3", (9, 0), 132, 85_018_279_936), "H100-SXM"),
    ],
)
def test_a_card_is_known_by_its_figures_in_replay_and_in_import(tmp_path, device, gpu):
    path = save(tmp_path, on_device(*device))
    assert latpred.replay(path, "B200").recorded_on == gpu
    found = latpred.read(path)
    assert found.rows["gpu"].tolist() == [gpu]
    assert not any("variant" in note for note in found.notes)


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        (("", (9, 0), 104, 64 * GIB), "fit MI210 and MI250 alike"),
        (("", (9, 4), 304, None), "fit MI300X and MI325X alike"),
        (("AMD Radeon Graphics", (9, 4), 80, 192 * GIB), "80 SMs or CUs, 192 GiB. fit no listed"),
        (("AMD Instinct MI300X", (9, 4), 38, 24 * GIB), "38 of that card's 304.*partition"),
        (("AMD Instinct MI399X", (9, 4), 304, 192 * GIB), "lacks its GPU"),
    ],
)
def test_figures_that_settle_nothing_are_refused_with_the_cause(tmp_path, device, cause):
    path = save(tmp_path, on_device(*device))
    with pytest.raises(LatpredError, match=f"{cause}.*--recorded-on"):
        latpred.replay(path, "H100")
    with pytest.raises(LatpredError, match=f"{cause}.*--gpu"):
        latpred.read(path)
    assert latpred.replay(path, "H100", recorded_on="MI210").recorded_on == "MI210"
    assert latpred.read(path, gpu="MI210").rows["gpu"].tolist() == ["MI210"]


def test_every_amd_card_is_found_or_named_among_its_twins(tmp_path):
    versions = {"gfx908": (9, 0), "gfx90a": (9, 0), "gfx942": (9, 4), "gfx950": (9, 5)}
    for spec in (x for x in catalog.listed_gpus().values() if x.vendor == "amd"):
        device = on_device("", versions[spec.compute_capability], spec.sms, spec.mem_gb * GIB)
        try:
            found = latpred.read(save(tmp_path, device)).rows["gpu"].tolist()
        except LatpredError as error:
            found = str(error).partition(" fit ")[2].partition(" alike")[0].split(" and ")
        assert spec.id in found


def test_the_users_word_stands_for_a_nameless_card_with_a_warning(tmp_path):
    path = save(tmp_path, on_device("", (9, 4), 304, 192 * GIB))
    r = latpred.replay(path, "H100", recorded_on="MI325X")
    assert r.recorded_on == "MI325X"
    assert "Check --recorded-on: the trace's figures are those of MI300X." in r.notes


@pytest.mark.parametrize(
    "name",
    [
        "void deep_ep::intranode::cached_notify_combine<8>(void**, int*)",
        "void deep_ep::internode::notify_dispatch<false, 4>(int const*)",
        "void deep_ep::internode_ll::combine<3, 10, 7168, 9>(void*, void*)",
        "_ZN7deep_ep9intranode8dispatchILi8ELi768EEEvP4int4Pf",
        "void (anonymous namespace)::dispatchKernel<10u, true, false>(int*, unsigned long)",
        "void a2a_combine_send_kernel<16ul>(unsigned long)",
        "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)",
        "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
        "mscclKernel_Sum_hip_bfloat16_Simple_false(ncclDevComm*, mscclAlgo*, mscclWork*)",
        "ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>) [clone .kd]",
        "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(void*)",
        "void c10d::symmetric_memory::barrier_kernel(unsigned int**, int)",
        "userbuffers_fp16_sum_inplace_gpu_rr_rs_oop",
        "EpDispatchIntraNodeKernel_bf16",
    ],
)
def test_kernels_that_communicate(tmp_path, name):
    r = latpred.replay(save(tmp_path, Trace().call(kernels=[(name, 50)])), "H100")
    assert r.communication_ms == 0.05


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        ("op", "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*, int*)"),
        ("op", "void flash::flash_fwd_splitkv_combine_kernel<Traits, 4>(Params)"),
        ("op", "triton_poi_fused_all_gather_into_tensor_0"),
        ("op", "small_gather_kernel"),
        ("fsdp::all_gather_copy_in", "void at::native::CatArrayBatchedCopy<float>(float*)"),
    ],
)
def test_kernels_that_only_sound_as_if_they_did(tmp_path, operator, name):
    trace = Trace().call((operator,), kernels=[(name, 50)])
    assert latpred.replay(save(tmp_path, trace), "H100").communication_ms == 0


def test_an_exchange_of_experts(tmp_path, cli):
    kernels = [
        ("void deep_ep::intranode::dispatch<8, 768>(int4*, float*)", 3000),
        ("void cutlass::device_kernel<my::GemmKernel>(my::Params)", 4000),
        ("void deep_ep::internode::combine<__nv_bfloat16, 8, 768>(int4*, float*)", 3000),
    ]
    path = save(tmp_path, Trace("NVIDIA H800").call(kernels=kernels))
    r = latpred.replay(path, "H800")
    assert (r.communication_ms, r.gpu_time_ms) == (6, 10)
    # An H100's NVLink is 450 GB/s for 200, and does nothing for what crosses the network.
    assert r.on("H100").communication_ms == pytest.approx(0.01 + 2.99 * 200 / 450 + 3)
    out = cli("replay", path, "--gpu", "H100")[1]
    assert "GemmKernel" in out and "device_kernel" not in out


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("void cutlass::Kernel2<cutlass_80_tensorop_gemm>(P)", "cutlass_80_tensorop_gemm"),
        (
            "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<2>>>",
            "FlashAttnFwdSm90",
        ),
        (
            "_ZN7cutlass13device_kernelIN5flash20enable_sm90_or_laterINS1_16FlashAttnFwdSm90ILi2EE",
            "FlashAttnFwdSm90",
        ),
        ("void ck_tile::kentry<256, 2, ck_tile::FmhaFwdKernel<P> >(Kargs)", "FmhaFwdKernel"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<"
            "c10::Half, float, at::native::binary_internal::MulFunctor<float> > >(int)",
            "MulFunctor",
        ),
        ("void vllm::rms_norm_kernel<Wrapped, 8>(float*)", "rms_norm_kernel"),
        ("kernel(Params)", "kernel"),
        ("nvjet_tst_256x128_64x4_TNT", "nvjet_tst_256x128_64x4_TNT"),
    ],
)
def test_a_wrapper_is_named_for_what_it_wraps(symbol, name):
    assert symbols.short_name(symbol) == name


@settings(max_examples=200)
@given(st.sampled_from(["", "_Z", "_ZN7cutlass6KernelI"]), st.text("<>():_ NSLEi019ab", min_size=1))
def test_any_symbol_has_a_name(start, rest):
    assert symbols.short_name(start + rest)


SHAPE = {"bs": 4, "seq": 4096, "n_heads": 32, "head_dim": 128}
QKV = [4, 32, 4096, 128]


def attention_ms(gpu, backend, backward):
    shape = SHAPE | {"backward": backward, "backend": backend, "dtype": "fp16"}
    return latpred.predict("attention", gpu=gpu, **shape).gpu_time_ms


def sdpa_call(backend, backward):
    """With dropout and is_causal at their places in each schema."""
    at = {"flash": (3, 10), "cudnn": (5, 13), "efficient": (5, 9)}[backend][backward]
    values = [""] * at + ["0.", *[""] * (backward and backend == "efficient"), "True"]
    tensors = 3 + backward
    name = f"aten::_scaled_dot_product_{backend}_attention" + "_backward" * backward
    return name, [QKV] * tensors, ["c10::Half"] * tensors, values


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("source", "ran", "target", "picked"),
    [
        (A100, "flash", "H100", "cudnn"),
        ("NVIDIA H200", "cudnn", A100, "flash"),
        ("Tesla T4", "efficient", "L4", "flash"),
        (A100, "flash", "T4", "efficient"),
        ("NVIDIA H200", "flash", "H200", "flash"),
        ("NVIDIA H200", "flash", "H100", "flash"),
    ],
)
def test_attention_takes_the_backend_that_torch_picks_on_another_gpu(
    tmp_path, source, ran, target, picked, backward
):
    kernels = [("fmha", 1e3 * attention_ms(source, ran, backward))]
    trace = Trace(source).call(sdpa_call(ran, backward), kernels=kernels)
    r = latpred.replay(save(tmp_path, trace), target)
    expected = pytest.approx(attention_ms(target, picked, backward))
    assert (r.gpu_time_ms, r.model_only_ms) == (expected, expected)
    assert not any("upgrading" in note for note in r.notes)


def test_a_gain_that_comes_from_a_newer_torch_is_named(tmp_path):
    trace = Trace(A100).call(sdpa_call("efficient", False), kernels=[("fmha", 5700)])
    notes = latpred.replay(save(tmp_path, trace), "H100").notes
    assert any(note.startswith("Attention ran on efficient, where torch") for note in notes)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("source", "on_h100"), [(A100, "cudnn"), ("NVIDIA H200", "flash")])
def test_attention_that_is_known_only_by_its_name_follows_too(tmp_path, source, on_h100, backward):
    name = f"void pytorch_flash::flash_{'bwd' if backward else 'fwd'}_kernel<cutlass::half_t>(P)"
    kernels = [(name, 1e3 * attention_ms(source, "flash", backward))]
    r = latpred.replay(save(tmp_path, Trace(source).call(kernels=kernels)), "H100")
    assert r.gpu_time_ms == pytest.approx(attention_ms("H100", on_h100, backward), rel=0.15)


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        ("void mooncake::dispatch<false, 3, 10, 7168>(void*)", True),
        ("tensorrt_llm::kernels::moe_comm::moeA2APrepareDispatchKernel(int*)", True),
        ("triton_tem_fused_all_gather_into_tensor_mm_0", False),
    ],
)
def test_a_kernel_that_inductor_names_after_a_collective_is_none(name, communicates):
    assert symbols.communicates(name) == communicates
