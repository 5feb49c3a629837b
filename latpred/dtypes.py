"""The number formats, their sizes and their spellings."""

from __future__ import annotations

from typing import NamedTuple

from latpred.errors import QueryError, suggest


class Dtype(NamedTuple):
    element_bytes: float
    rate: str  # the GpuSpec field that holds its peak
    group: str  # dtypes of one group run the same kernels, and so share their training rows


DTYPES = {
    "fp32": Dtype(4.0, "fp32_tflops", "fp32"),
    "fp16": Dtype(2.0, "fp16_tflops", "16bit"),
    "bf16": Dtype(2.0, "bf16_tflops", "16bit"),
    "fp8": Dtype(1.0, "fp8_tflops", "fp8"),
    "fp8_block": Dtype(1.0, "fp8_tflops", "fp8_block"),
    # Four bits, and one 8-bit scale for each 16 values.
    "nvfp4": Dtype(0.5625, "fp4_tflops", "nvfp4"),
}

_SPELLINGS = {
    "fp32": "float32 float f32 single",
    "fp16": "float16 half f16",
    "bf16": "bfloat16",
    "fp8": "float8 f8 e4m3 e5m2 fp8_e4m3 fp8_e5m2 fp8_e4m3fn float8_e4m3 float8_e4m3fn "
    "float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz",
    "fp8_block": "fp8block block_fp8 fp8_blockwise",
    "nvfp4": "fp4 float4 float4_e2m1fn_x2",
}
_BY_SPELLING = {word: name for name, words in _SPELLINGS.items() for word in [name, *words.split()]}


def find_dtype(value: object) -> str | None:
    """The name of a spelling, a torch dtype or a numpy dtype; None if latpred has no such dtype."""
    text = str(getattr(value, "__name__", value)).strip().lower().replace("-", "_")
    return _BY_SPELLING.get(text.removeprefix("torch.").removeprefix("c10::"))


def resolve_dtype(value: object) -> str:
    """As `find_dtype`, but an unknown dtype is an error."""
    name = find_dtype(value)
    if name is None:
        raise QueryError(f"Unknown dtype {value!r}. {suggest(value, DTYPES)}")
    return name
