"""What a kernel's name gives away: its kind, its library, its dtype and its tile."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from latpred.core.backends import own_backend_name
from latpred.measurements.profiler import symbols
from latpred.ops import OPS

TF32 = "tf32"
LOST_KERNEL = "a call whose main kernel, or another that it launched, was not recorded"
# Values of `Op.kind`: those whose main kernel's name shows the kind and the dtype, and those that
# run kernels of several kinds, so that neither a name nor a counter can contradict them.
LIBRARY_KINDS = ("matmul", "attention")
MIXED_KINDS = ("moe", "collective", "convolution")

_MOST_JOINED = 8  # kernels of one call whose names are stored

# The first match wins, because a name also lists its accumulator's type.
_DTYPES = {
    TF32: r"tf32|tfloat32|tensorop_s1688gemm_\d|nvjet_(sm\d+_)?sss|^cijk_\w+?_s_mx_",
    "mxfp4_w4a4": r"afp4_?wfp4|f4gemm_\w*per1x32",
    "mxfp4": r"mxe2m1|mxfp4",
    "nvfp4": r"e2m1|nvf4",
    "fp8": r"e4m3|e5m2|nvjet_(sm\d+_)?[qr]",
    "bf16": r"bf16|bfloat16|nvjet_(sm\d+_)?t|^cijk_\w+?_b[bs]s_",
    "fp16": r"fp16|(?<![a-z])f16|half|_h\d+gemm|hgemm|nvjet_(sm\d+_)?h|^cijk_\w+?_h[hs]s_",
    "fp32": r"sgemm|_scudnn_|^cijk_[a-z]+_[a-z]+_sb?_|gemm_(indexed_)?f32f32|"
    r"functor\w*<float>|grad\w*_engine\w*<float",
}
# These may show anywhere in a name, template arguments included.
_ROLES = {
    # Finishes the kernel before it, and belongs to the same op.
    "reduction": r"splitk_?reduce|splitkv_combine|flashattnfwdcombine|flashinfer::\w*mergestates",
    # Makes a benchmark's inputs, or flushes the cache.
    "setup": r"distribution_\w*kernel|fillfunctor|philox_?kernel|curand_kernel",
    "elementwise": r"elementwise_kernel|^triton_(poi|red|per)_",
}
# The function's own name decides. Its namespace may be that of a library of attention or of GEMMs,
# and counts, with its template arguments, only where the name itself is as plain as `Kernel`.
_KINDS = {
    "attention": r"flash(?!infer|_kernel)|fmha|attn|attention|sdpa|(prefill|decode)with\w*kvcache",
    "convolution": r"(?<![a-z])conv(?!ert)|fprop|[dw]grad|cudnn_(winograd_)?\d+x\d+|^igemm_",
    "matmul": r"gemm|gemv|matmul|nvjet|^cijk_|^(triton_(tem_fused_\w*)?)?b?mm(_|$)|^marlin",
    "elementwise": r"norm|softmax|act_and_mul|silu|gelu|rope|rotary|cache|quant|cast",
}
# Kernels that run before or after a library's main one, and never do an op's work alone.
_FINISHING = (
    r"nhwctonchw|converttensor|epilogue::impl|convert_d(q|kv)|postprocess|_reduce\b|"
    r"winograd\w*output|fft\w*_(clip|c2r)"
)
_PREPARING = (
    r"nchwtonhwc|addpadding|tensortransform|scalepackedtensor|scal_kernel|memset|computeoffsets|"
    r"init_device_workspace|dot_do_o|preprocess|batched_transpose|subtensorop|"
    r"winograd\w*(data|delta|filter|tiles)|fft\w*_(pad|r2c)"
)
_GRADIENTS = {"input": r"dgrad|igemm_bwd|2d_backward_", "weight": r"wgrad|igemm_wrw|grad_weight"}
# Whose kernel it is, by its function with its namespace, which ncu may leave out. The first match
# wins. "" is the typical one: the vendors' libraries, and those of the serving engines.
_LIBRARIES = {
    "efficient": r"^fmha_cutlass",
    "nccl": r"^[nr]ccl",
    "aiter": r"^aiter::",
    "": r"^(ampere|turing|volta|maxwell)_\w*(gemm|cudnn)_|^sm\d+_xmma|^nvjet_|"
    r"^cijk_|^tensortransform|^miopen|^igemm_|"
    r"^cutlass_[5-9]\d_(wmma|tensorop|simt)|^cutlass3x_sm1|^_*(cublas|cudnn)|(cublas\w*|cudnn)::|"
    r"^(internal::)?gemv(x::|2[nt]_|nsp_|k1_)|^gemm(sn|k1)_|^magma_|^sgemm_largek|^splitkreduce|"
    r"^(dse|xmma\w*)::|convolve_(sgemm|common)|^[dw]grad(2d_|_alg|_engine)|^conv2d_c\d+_k\d|"
    r"^triton_(poi|red|per|tem)_|^(pytorch_)?flash::|^flash_(fwd|bwd)_\w*kernel|^marlin|"
    r"^(vllm|flashinfer|sglang|sgl_kernel|tensorrt_llm|deep_gemm)\w*::",
    "torch": r"^at::|^native::|^at_cuda_detail::|^cunn_|^softmax_warp_|^vectorized_layer_norm|"
    r"^(vectorized|unrolled)_elementwise_kernel$|^multi_tensor_apply_kernel$",
    "cutlass": r"^cutlass",
    "ck": r"^ck(_tile)?::",
}
_TORCH_PRIMITIVE = r"elementwise_kernel|reduce_kernel"
_FILL = r"fillfunctor|__amd_rocclr_fillbuffer"
_BACKWARD = r"backward|bwd|bprop|[dw]grad|grad_(input|weight)|_bw_|_bwtr_|_wrw|fmha_cutlassb"
_FORWARD = r"forward|fwd|fprop|_fw_|_fwtr_|fmha_cutlassf|^vectorized_layer_norm"
_FUSED_ADD = r"fused_?add|add_?rms|residual"
# cuBLAS and CUTLASS name a tensor core's instruction after its accumulator: h16816 or s16816.
_OTHER_PRODUCTS = {
    "a product that accumulates in fp16": r"_h\d+(gemm|fprop|[dw]grad)|xmma_\w*_f16f16_f16f16_f16",
    "a sparse product": r"spgemm|sparse_?gemm|sptensorop",
}
_ACTIVATION = r"gelu|silu|relu|clamp|sigmoid|tanh|softmax|norm"
# cuBLAS's own kernels up to Ada launch exactly one block for each tile and slice of K.
_EXACT_TILE = r"^(?:ampere|turing|volta|maxwell)_\w*?gemm_(?:[a-z]+\d+_)?(\d+)x(\d+)_"
# CUTLASS 2 rounds its grid up to a swizzle. Persistent kernels (nvjet, xmma) say nothing by theirs.
_PADDED_TILE = r"cutlass_[78]\d_\w*?gemm_(?:[a-z]+\d*_)*(\d+)x(\d+)_"


class Tile(NamedTuple):
    """The name does not say which side lies along M."""

    first: int
    second: int
    exact: bool


class Backend(NamedTuple):
    name: str | None  # None is the typical one
    is_own: bool = False  # the user's, and no library's


def joined(names: list[str]) -> str:
    """The `kernel` column of a call."""
    return " + ".join(names[:_MOST_JOINED])


def _first_match(patterns: dict[str, str], name: str) -> str | None:
    lower = name[:2000].lower()
    return next((word for word, pattern in patterns.items() if re.search(pattern, lower)), None)


@functools.lru_cache(4096)
def dtype(name: str) -> str | None:
    return _first_match(_DTYPES, name)


@functools.lru_cache(4096)
def kind(name: str) -> str | None:
    if symbols.communicates(name):
        return "collective"
    found = _first_match(_ROLES, name) or _first_match(_KINDS, function(name))
    whole = _first_match(_KINDS, name)
    return found or (whole if whole != "elementwise" else None)


def function(name: str) -> str:
    """The name without its return type, namespace, template arguments and parameters."""
    return symbols.split(name)[0].rpartition("::")[2]


def is_fill(name: str) -> bool:
    return bool(re.search(_FILL, name[:2000].lower()))


@functools.lru_cache(4096)
def is_setup(name: str) -> bool:
    return kind(name) == "setup" or is_fill(name)


@functools.lru_cache(4096)
def _library(name: str) -> str | None:
    # A wrapper may be one library's and what it launches another's, as when cuBLAS uses CUTLASS.
    name = name.replace("<unnamed>::", "")
    functions = (symbols.qualified_name(name), symbols.split(name)[0])
    found = {_first_match(_LIBRARIES, function) for function in functions}
    return next((library for library in _LIBRARIES if library in found), None)


@functools.lru_cache(4096)
def backend(op: str, names: tuple[str, ...]) -> Backend:
    """Whose call these kernels make. One that is in no library lends the call its own name."""
    mains = [name for name in names if not (prepares(name) or _finishes(name))] or list(names)
    libraries = [_library(name) for name in mains]
    if None in libraries:
        own = own_backend_name(symbols.short_name(mains[libraries.index(None)]))
        return Backend(own or "unnamed", is_own=True)
    if particular := [library for library in libraries if library not in ("", "torch")]:
        return Backend(particular[0])
    primitives = [name for name in mains if re.search(_TORCH_PRIMITIVE, name[:2000])]
    if len(primitives) == len(mains) and len(set(primitives)) > 1 and OPS[op].kind == "elementwise":
        return Backend("unfused", is_own=True)  # an op written out in torch's arithmetic
    return Backend(None if "" in libraries else "torch")


def other_variant(shape: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """A direction or a fusion that the kernels' names show, and the shape lacks."""
    # torch's elementwise kernels say what they do in their template arguments.
    told = " ".join(
        name[:2000] if re.search(_TORCH_PRIMITIVE, name[:2000]) else symbols.qualified_name(name)
        for name in dict.fromkeys(names)
    ).lower()
    grad = shape.get("grad", "none")
    if re.search(_BACKWARD, told) and not shape.get("backward") and grad == "none":
        return "a backward pass"
    # cuDNN computes some gradients with a forward kernel, so a convolution's is not judged by one.
    if re.search(_FORWARD, told) and shape.get("backward"):
        return "a forward pass"
    if grad == "input" and re.search(_GRADIENTS["weight"], told):
        return "the weight's gradient"
    if re.search(_FUSED_ADD, told) and "hidden" in shape and not shape.get("residual"):
        return "a fused add"
    return None


def other_work(op: str, shape: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """What the kernels do besides the op, or in place of it."""
    own_kind = OPS[op].kind
    if own_kind not in (*LIBRARY_KINDS, "convolution"):
        return None
    distinct = list(dict.fromkeys(names))
    mains = [name for name in distinct if kind(name) == own_kind and not is_helper(name)]
    if len(mains) > 1 and own_kind in LIBRARY_KINDS and "groups" not in shape:
        return "several different main kernels"
    besides = [name[:2000].lower() for name in distinct if mains and kind(name) == "elementwise"]
    if own_kind != "attention" and any(re.search(_ACTIVATION, name) for name in besides):
        return "an activation or a norm"
    return next(filter(None, map(other_product, mains)), None)


def other_product(name: str) -> str | None:
    """How a library's kernel differs from the dense product that accumulates in fp32."""
    return _first_match(_OTHER_PRODUCTS, name)


@functools.lru_cache(4096)
def prepares(name: str) -> bool:
    return bool(re.search(_PREPARING, function(name).lower()))


def _finishes(name: str) -> bool:
    return kind(name) == "reduction" or bool(re.search(_FINISHING, name[:2000].lower()))


@functools.lru_cache(4096)
def is_helper(name: str) -> bool:
    """Whether the kernel can only assist a GEMM, a convolution or an attention."""
    moves_data = kind(name) in ("setup", "elementwise")
    return moves_data or prepares(name) or _finishes(name)


def only_helpers(op: str, names: Sequence[str]) -> bool:
    """Whether a call of `op` that shows only these kernels must have had another."""
    has_main_kernel = OPS[op].kind in (*LIBRARY_KINDS, "convolution")
    return has_main_kernel and bool(names) and all(map(is_helper, names))


def start_of_weight_gradient(names: Sequence[str]) -> int | None:
    """Where a convolution's backward pass turns from the input's gradient to the weight's."""
    mains = [at for at, name in enumerate(names) if not is_helper(name)]
    gradients = [_first_match(_GRADIENTS, names[at]) for at in mains]
    if len(mains) == 2:  # a 1 x 1 convolution runs as two plain GEMMs
        gradients = [gradients[0] or "input", gradients[1] or "weight"]
    inputs = gradients.count("input")
    if not 0 < inputs < len(mains) or gradients[inputs:] != ["weight"] * (len(mains) - inputs):
        return None
    after_input = range(mains[inputs - 1] + 1, mains[inputs])
    return next((at for at in after_input if not _finishes(names[at])), mains[inputs])


@functools.lru_cache(4096)
def tile(name: str) -> Tile | None:
    for pattern in (_EXACT_TILE, _PADDED_TILE):
        match = re.search(pattern, name[:500].removeprefix("void "))
        if match and "streamk" not in name.lower() and all(map(int, match.groups())):
            return Tile(int(match[1]), int(match[2]), pattern == _EXACT_TILE)
    return None


def narrowest_side(name: str) -> int | None:
    """The shorter side of the tile in a GEMM's name. A matrix times a vector has one row."""
    if "gemv" in name:
        return 1
    sides = re.search(r"(?<![\dx])(\d{2,3}|8)x(\d{2,3}|8)(?!\d)", name[:2000])
    return min(map(int, sides.groups())) if sides else None


def query_rows(name: str) -> int | None:
    """How many queries one block of FlashAttention 2's plain forward kernel takes."""
    match = re.search(r"flash_fwd_kernel<.{0,40}?traits<(?:\(int\))?\d+, (?:\(int\))?(\d+)", name)
    return int(match[1]) or None if match else None


def vector_width(name: str) -> int | None:
    """The fewest elements that a thread of torch's contiguous elementwise kernel handles."""
    match = re.search(r"vectorized_elementwise_kernel<(?:\(int\))?(\d+)", name)
    return int(match[1]) or None if match else None
