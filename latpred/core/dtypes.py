"""The number formats, their sizes and their spellings."""

from __future__ import annotations

from typing import NamedTuple

from latpred.errors import QueryError, suggest


class Dtype(NamedTuple):
    """What the rest of latpred may ask of a number format."""

    element_bytes: float
    rate: str  # the GpuSpec field that holds its peak
    group: str  # dtypes of one group run the same kernels, and so share their training rows
    borrows_from: tuple[str, ...]  # groups to use where its own has no rows, the most alike first
    spellings: str  # its other names, with spaces between them
    torch_name: str | None = None  # of the torch dtype that holds its values, if there is one
    tensor_cores: bool = True
    quantised: bool = False  # a format for a GEMM's operands; the activations around it are 16-bit
    weights_only: bool = False  # quantised, but multiplied in 16 bits with 16-bit inputs
    without_units: str | None = None  # the weights-only dtype that runs it on other GPUs
    accumulates_in_half: bool = False  # may do so, which doubles a GeForce's rate
    first_capability: float = 0.0  # the oldest NVIDIA compute capability with kernels for it

    @property
    def activation_bytes(self) -> float:
        return 2.0 if self.quantised else self.element_bytes

    @property
    def alignment(self) -> float:
        """The multiple of values that makes 16 bytes, which the tensor cores' kernels need."""
        return 16 / self.activation_bytes if self.tensor_cores else 1.0


DTYPES = {
    "fp32": Dtype(
        element_bytes=4.0,
        rate="fp32_tflops",
        group="fp32",
        borrows_from=("16bit", "fp8", "fp8_block", "nvfp4"),
        spellings="float32 float f32 single",
        torch_name="float32",
        tensor_cores=False,
    ),
    "fp16": Dtype(
        element_bytes=2.0,
        rate="fp16_tflops",
        group="16bit",
        borrows_from=("fp8", "fp8_block", "fp32", "nvfp4"),
        spellings="float16 half f16",
        torch_name="float16",
        accumulates_in_half=True,
    ),
    "bf16": Dtype(
        element_bytes=2.0,
        rate="bf16_tflops",
        group="16bit",
        borrows_from=("fp8", "fp8_block", "fp32", "nvfp4"),
        spellings="bfloat16",
        torch_name="bfloat16",
        first_capability=8.0,
    ),
    "fp8": Dtype(
        element_bytes=1.0,
        rate="fp8_tflops",
        group="fp8",
        borrows_from=("fp8_block", "16bit", "nvfp4", "fp32"),
        spellings="float8 f8 e4m3 e5m2 fp8_e4m3 fp8_e5m2 fp8_e4m3fn float8_e4m3 float8_e4m3fn "
        "float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz",
        torch_name="float8_e4m3fn",
        quantised=True,
        accumulates_in_half=True,
        first_capability=8.9,
    ),
    "fp8_block": Dtype(
        element_bytes=1.0,
        rate="fp8_tflops",
        group="fp8_block",
        borrows_from=("fp8", "16bit", "nvfp4", "fp32"),
        spellings="fp8block block_fp8 fp8_blockwise",
        quantised=True,
        first_capability=8.9,
    ),
    "nvfp4": Dtype(
        element_bytes=0.5625,  # four bits, and one 8-bit scale for each 16 values
        rate="fp4_tflops",
        group="nvfp4",
        borrows_from=("fp8", "fp8_block", "16bit", "fp32"),
        spellings="fp4 float4 float4_e2m1fn_x2",
        quantised=True,
        without_units="int4",
        first_capability=10.0,
    ),
    "tf32": Dtype(
        element_bytes=4.0,
        rate="tf32_tflops",
        group="tf32",
        borrows_from=("16bit", "fp32"),
        spellings="tensorfloat32 tfloat32",
        torch_name="float32",
        first_capability=8.0,
    ),
    "int8": Dtype(
        element_bytes=1.0,
        rate="int8_tops",
        group="int8",
        borrows_from=("fp8", "fp8_block", "16bit"),
        spellings="w8a8_int8",
        quantised=True,
        first_capability=7.5,
    ),
    "int4": Dtype(
        element_bytes=0.51953125,  # and a 16-bit scale and a 4-bit zero for each 128 values
        rate="fp16_tflops",
        group="int4",
        borrows_from=("mxfp4", "16bit"),
        spellings="int4_wo w4a16",
        quantised=True,
        weights_only=True,
    ),
    "mxfp4": Dtype(
        element_bytes=0.53125,  # and an 8-bit scale for each 32 values
        rate="fp16_tflops",
        group="mxfp4",
        borrows_from=("int4", "16bit"),
        spellings="w4a16_mxfp4",
        quantised=True,
        weights_only=True,
    ),
    "mxfp4_w4a4": Dtype(
        element_bytes=0.53125,  # as mxfp4, but the inputs are 4-bit too
        rate="fp4_tflops",
        group="mxfp4_w4a4",
        borrows_from=("nvfp4", "fp8", "fp8_block", "16bit", "fp32"),
        spellings="w4a4_mxfp4",
        quantised=True,
        without_units="mxfp4",
        first_capability=10.0,
    ),
}

_BY_SPELLING = {
    word: name for name, dtype in DTYPES.items() for word in [name, *dtype.spellings.split()]
}


def find_dtype(value: object) -> str | None:
    """The name of a spelling, a torch dtype or a numpy dtype; None if latpred has no such dtype."""
    text = str(getattr(value, "__name__", value)).strip().lower().replace("-", "_")
    return _BY_SPELLING.get(text.removeprefix("torch.").removeprefix("c10::"))


def dtype_of_width(element_bytes: float, likeliest: str) -> str:
    """A dtype of that size. Formulas know a dtype field by its size alone.

    Of several with one size, it is `likeliest`, or else the first that is listed.
    """
    for name in (likeliest, *DTYPES):
        if DTYPES[name].element_bytes == element_bytes:
            return name
    raise QueryError(f"No dtype has {element_bytes} bytes.")


def resolve_dtype(value: object) -> str:
    """As `find_dtype`, but an unknown dtype is an error."""
    name = find_dtype(value)
    if name is None:
        raise QueryError(f"Unknown dtype {value!r}. {suggest(value, DTYPES)}")
    return name
