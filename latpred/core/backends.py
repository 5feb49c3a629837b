"""The implementations that a timing can belong to."""

from __future__ import annotations

# Tuned libraries, whose kernels take about the same time. They answer a query with no backend.
TUNED = ("vllm", "sglang", "trtllm", "torch", "inductor")

# The kernels behind torch's scaled_dot_product_attention.
SDPA = ("flash", "cudnn", "efficient")

# Torch on the libraries of 2023. Its rows stand in for "torch" on a GPU with few current ones.
OLD_TORCH = "torch2023"
ANY_TORCH = ("torch", OLD_TORCH)

# AMD's tuned kernels. Its rows are too few for kernel models of their own, so they share others'.
AITER = "aiter"

# These can be several times slower, so each is modelled apart. One answers only when it is named,
# or when `Op.dispatch` finds that it is what runs. So does any name that is not listed here.
APART = ("triton", "sarathi", "nccl", *SDPA, "miopen", AITER, "fmha", OLD_TORCH)

KNOWN = TUNED + APART

_SPELLINGS = {
    "pytorch": "torch",
    "eager": "torch",
    **dict.fromkeys(["cublas", "cublaslt", "rocblas", "hipblas", "hipblaslt"], "torch"),
    "compile": "inductor",
    "torch.compile": "inductor",
    "torch_compile": "inductor",
    "flash_attention": "flash",
    "cudnn_attention": "cudnn",
    "efficient_attention": "efficient",
    "mem_efficient": "efficient",
    "trt_llm": "trtllm",
    "tensorrt_llm": "trtllm",
}


def backend_name(value: object) -> str:
    """The canonical spelling. A table may name backends of its own, so none is refused here."""
    text = str(value).strip().lower()
    return _SPELLINGS.get(text.replace("-", "_"), text)


def own_backend_name(value: object) -> str:
    """A backend named after a user's kernel, which must not pass for a library of that name."""
    name = backend_name(value)
    return f"{name}_kernel" if name in KNOWN else name
