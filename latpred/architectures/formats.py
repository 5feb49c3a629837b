"""The size and the nearest kernels of each quantisation method's weights.

A method that is missing here gets a `Format` with no size, which can leave `fits` unknown.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from latpred.architectures.checkpoint import Format
from latpred.architectures.values import Config
from latpred.core.dtypes import DTYPES

UNQUANTISED = Format("16-bit", "bf16")
UNNAMED = "quantised"  # the method of settings that name none

_SCALE_BYTES = 2  # of each group of integer weights
_NVFP4_GROUP = 16  # values that share a scale; mxfp4 has 32
_MX_GROUP = 32
# bitsandbytes has an fp32 scale for each block. Double quantisation stores those in 8 bits, with
# an fp32 scale for each 256 of them.
_BNB_BLOCK, _BNB_SCALE_BYTES, _BNB_NESTED_SCALE_BYTES = 64, 4, 1 + 4 / 256
_HQQ_3_BITS = 3.2  # it packs ten values in 32 bits
# Each of AQLM's matrices has codebooks of its own. From 7B to 70B models, taking a matrix to have
# so many weights keeps the total within 4%.
_USUAL_MATRIX = 64e6
_SPQR_OUTLIER_BITS = 0.01 * 32  # about one weight in a hundred is kept apart, with its index
_WEIGHT_ONLY_NVFP4 = Format("w4a16_nvfp4", "int4", DTYPES["nvfp4"].element_bytes)

# The dtype whose kernels are nearest to each named method's.
_DTYPES = {
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "fp8_per_channel_per_token": "fp8",
    "fp8_pb_wo": "fp8_block",
    "mxfp8": "fp8_block",
    "nvfp4": "nvfp4",
    "nvfp4_awq": "nvfp4",
    "modelopt_fp4": "nvfp4",
    "mxfp4": "mxfp4",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_fp8": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
    "w4a16_awq": "int4",
    "w4a8_awq": "int4",
    "w4afp8": "int4",
    "int8": "int8",
    "w8a8_int8": "int8",
    "w8a8_sq_per_channel": "int8",
}
_INTEGER_METHODS = {"awq", "gptq", "gptq_marlin", "awq_marlin", "moe_wna16"}
_INTEGER_METHODS |= {"auto-round", "auto_round", "intel/auto-round", "marlin", "bitblas"}


def names_a_dtype(method: str) -> bool:
    return method in _DTYPES


def method_format(settings: Config, method: str) -> Format:
    if method == "fp8" and settings.get("weight_block_size"):
        return Format("fp8_block", "fp8_block")
    if method == "mxfp8":
        return Format(method, _DTYPES[method], 1 + 1 / _MX_GROUP)
    if method == _WEIGHT_ONLY_NVFP4.name:
        return _WEIGHT_ONLY_NVFP4
    if method in _INTEGER_METHODS:
        bits = settings.size("bits", "w_bit", "weight_bits", default=4)
        return _with_16_bit_inputs(_integers(settings, bits, method))
    if method in _READERS:
        return _READERS[method](settings)
    return Format(method, _DTYPES.get(method))


def group_format(group: Config) -> Format:
    """The format of one of compressed-tensors' `config_groups`."""
    kind = _group_weights(group)
    is_weights_only = group.values.get("input_activations", True) is None
    return _with_16_bit_inputs(kind) if is_weights_only else kind


def _with_16_bit_inputs(kind: Format) -> Format:
    traits = DTYPES[kind.dtype] if kind.dtype else None
    return kind._replace(weights_only=bool(traits and traits.quantised and not traits.weights_only))


def _group_weights(group: Config) -> Format:
    weights = group.part("weights")
    bits = weights.size("num_bits", default=16)
    if weights.get("type") != "float" or bits >= 16:
        return _integers(weights, bits, f"int{bits}")
    if bits == 8:
        name = "fp8_block" if weights.get("strategy") in ("block", "group") else "fp8"
    elif bits != 4:
        return Format(f"fp{bits}", None, bits / 8 + _per_group(weights, 1))
    elif weights.get("group_size", default=_NVFP4_GROUP) != _NVFP4_GROUP:
        inputs = group.part("input_activations")
        is_fp4 = (inputs.get("type"), inputs.get("num_bits")) == ("float", 4)
        name = "mxfp4_w4a4" if is_fp4 else "mxfp4"
    elif group.get("input_activations"):
        name = "nvfp4"
    else:
        return _WEIGHT_ONLY_NVFP4
    return Format(name, name)


def _per_group(settings: Config, group_bytes: float, usual_size: int = -1) -> float:
    """Each weight's share of its group's scales. Those of a whole row count for nothing."""
    size = settings.get("group_size", "q_group_size", default=usual_size)
    if size == -1:
        return 0.0
    return group_bytes / settings.size("group_size", "q_group_size", default=usual_size)


def _integers(settings: Config, bits: int, name: str) -> Format:
    if bits >= 16:
        return UNQUANTISED
    dtype = {4: "int4", 8: "int8"}.get(bits)
    return Format(name, dtype, bits / 8 + _per_group(settings, _SCALE_BYTES))


def _stated_bits(settings: Config, *keys: str) -> float:
    """Bits for each weight, which may be a mean; 0 where the settings do not say."""
    bits = settings.get(*keys, default=0)
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 <= bits <= 16:
        settings.fail(f"{keys[0]}={bits!r:.40} must be a number of bits, up to 16.")
    return bits


def _with_offsets(settings: Config, name: str, bits: float, usual_group: int) -> Format:
    """Integers with a 16-bit scale and a 16-bit offset for each group."""
    if not bits:
        return Format(name, None)
    return Format(name, None, bits / 8 + _per_group(settings, 2 * _SCALE_BYTES, usual_group))


def _bitsandbytes(settings: Config) -> Format:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        return Format("bitsandbytes int8", None, 1.0)
    nested = settings.get("bnb_4bit_use_double_quant")
    scale_bytes = _BNB_NESTED_SCALE_BYTES if nested else _BNB_SCALE_BYTES
    kind = str(settings.get("bnb_4bit_quant_type", default="fp4"))[:10]
    return Format(f"bitsandbytes {kind}", None, 0.5 + scale_bytes / _BNB_BLOCK)


def _hqq(settings: Config) -> Format:
    """Settings for each module lie under other keys, and so give no size."""
    weights = settings.part("quant_config").part("weight_quant_params")
    weights = weights if weights.values else settings
    bits = _stated_bits(weights, "nbits")
    # It packs whole values into bytes, so 5 and 6 bits take 8, and 1.58 take 2.
    packed = _HQQ_3_BITS if bits == 3 else next((n for n in (0, 1, 2, 4, 8) if bits <= n), 0)
    return _with_offsets(weights, "hqq", packed, usual_group=64)


def _quanto(settings: Config) -> Format:
    kind = str(settings.get("weights", default="int8"))[:10]
    if kind in ("int8", "float8"):
        return Format(f"quanto {kind}", None, 1.0)
    return _with_offsets(settings, f"quanto {kind}", {"int4": 4, "int2": 2}.get(kind, 0), 128)


def _torchao(settings: Config) -> Format:
    """It names a recipe, as `int4_weight_only` or as `Float8DynamicActivationInt4WeightConfig`."""
    recipe, options = settings.get("quant_type", default=""), settings.part("quant_type_kwargs")
    if not isinstance(recipe, str):
        stated = settings.part("quant_type").part("default")
        recipe, options = str(stated.get("_type")), stated.part("_data")
    name, words = f"torchao {recipe[:60]}", recipe[:100].lower().replace("_", "")
    # The last type that it names is the weights'.
    *_, kind = "", *re.findall(r"nvfp4|float8|int8|int4", words)
    if "sparse" in words or not kind:
        return Format(name, None)
    if kind == "int4":
        # With int8 activations, each 4-bit value is kept in a byte of its own.
        return _with_offsets(options, name, 8 if words.startswith("int8") else 4, usual_group=128)
    if kind == "int8":
        return Format(name, "int8" if "activation" in words else None, 1.0)
    dtype = "fp8" if kind == "float8" else kind
    return Format(name, None if "weightonly" in words else dtype, DTYPES[dtype].element_bytes)


def quark_format(scheme: Config) -> Format:
    """The format of Quark's `global_quant_config`, or of one of its `layer_quant_config`."""
    if not isinstance(scheme.get("weight"), dict):  # there is a list for two stages
        return Format("quark", None)
    weights = scheme.part("weight")
    kind = str(weights.get("dtype"))[:20]
    if kind.startswith("fp8"):
        return Format("fp8", "fp8")
    if kind == "fp4" and weights.get("group_size") == _NVFP4_GROUP:
        return Format("nvfp4", "nvfp4")
    if kind == "fp4":
        inputs = scheme.get("input_tensors")
        name = "mxfp4_w4a4" if isinstance(inputs, dict) and inputs.get("dtype") == kind else "mxfp4"
        return Format(name, name)
    if kind.startswith("fp6"):
        return Format("mxfp6", None, 6 / 8 + 1 / _MX_GROUP)
    if integer := re.fullmatch(r"u?int([2348])", kind):
        return _integers(weights, int(integer[1]), kind)
    return Format(f"quark {kind}", None)


def _fp_quant(settings: Config) -> Format:
    """Its `forward_dtype` is that of the weights and of their inputs."""
    kind = str(settings.get("forward_dtype", default="nvfp4"))
    is_packed = not (settings.get("pseudoquantization") or settings.get("store_master_weights"))
    dtype = {"nvfp4": "nvfp4", "mxfp4": "mxfp4_w4a4"}.get(kind)
    return Format("fp_quant", dtype if is_packed else None)


def _aqlm(settings: Config) -> Format:
    """A group of weights is the sum of one 16-bit vector from each codebook."""
    group = settings.size("in_group_size", default=8) * settings.size("out_group_size", default=1)
    books = settings.size("num_codebooks", default=1)
    index_bits = _stated_bits(settings, "nbits_per_codebook") or 16
    book_bytes = 2**index_bits * group * 2
    return Format("aqlm", None, books * (index_bits / 8 / group + book_bytes / _USUAL_MATRIX))


def _higgs(settings: Config) -> Format:
    bits = settings.size("bits", default=4)
    return Format("higgs", None, bits / 8 + _per_group(settings, _SCALE_BYTES, usual_size=256))


def _spqr(settings: Config) -> Format:
    """A group's scale and zero are quantised too, with four 16-bit values for each tile."""
    bits = settings.size("bits", default=3)
    group, groups = (settings.size(key, default=16) for key in ("beta1", "beta2"))
    total_bits = bits + 2 * bits / group + 64 / (group * groups) + _SPQR_OUTLIER_BITS
    return Format("spqr", None, total_bits / 8)


def _bitnet(settings: Config) -> Format:
    """It packs four ternary values in a byte. `autobitlinear` unpacks them as it loads."""
    is_packed = settings.get("linear_class") != "autobitlinear"
    return Format("bitnet", None, 0.25 if is_packed else 2.0)


def _mean_bits(name: str) -> Callable[[Config], Format]:
    """For a method whose `bits` count its scales too."""
    return lambda settings: Format(name, None, _stated_bits(settings, "bits") / 8)


def _affine(name: str) -> Callable[[Config], Format]:
    return lambda settings: _with_offsets(
        settings, name, _stated_bits(settings, "bits", "nbits"), usual_group=64
    )


_READERS: dict[str, Callable[[Config], Format]] = {
    "bitsandbytes": _bitsandbytes,
    "bitsandbytes_4bit": _bitsandbytes,
    "bitsandbytes_8bit": lambda _: Format("bitsandbytes int8", None, 1.0),
    "eetq": lambda _: Format("eetq", None, 1.0),
    "hqq": _hqq,
    "quanto": _quanto,
    "torchao": _torchao,
    "quark": lambda settings: quark_format(settings.part("global_quant_config")),
    "fp_quant": _fp_quant,
    "aqlm": _aqlm,
    "higgs": _higgs,
    "spqr": _spqr,
    "bitnet": _bitnet,
    "exl2": _mean_bits("exl2"),
    "exl3": _mean_bits("exl3"),
    "sinq": _affine("sinq"),
    "metal": _affine("metal"),
    UNNAMED: _affine(UNNAMED),  # as MLX writes it
}
