"""A kernel's C++ symbol, demangled or not: what to call it, and whether it communicates."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

_MOST_CHARS = 2000  # of a symbol that are read
_QUALIFIED_NAME = re.compile(r"(?<!\w)[A-Za-z_][\w.]*(?:::[A-Za-z_]\w*)*")
# In a mangled symbol: a reference to an earlier name, a literal, or the length of a name.
_MANGLED_PART = re.compile(r"[ST][0-9A-Z]?_|L[a-z]n?\d+E|(\d{1,4})")
# Templates that launch whatever they are given: CUTLASS's, Composable Kernel's and torch's.
_WRAPPER = re.compile(
    r"device_kernel|[Kk]ernel2?|kentry|enable_sm\w+|\w*elementwise_kernel\w*|reduce_kernel|"
    r"multi_tensor_apply_kernel|gpu_kernel_impl\w*|([AB]?Unary|Binary)Functor|ReduceOp|"
    r"func_wrapper_t|TensorList\w*Metadata"
)
_PLAIN_TYPE = re.compile(
    r"(c10|std)::.*|__\w+|.*_t|true|false|void|bool|char|short|int|long|float|double|(un)?signed|"
    r"const|lambda"
)

# Searched for in the lower-case name with its namespace, of a kernel or of an operator.
_COMMUNICATION = re.compile(
    "|".join(
        [
            r"[nr]ccl|msccl|c10d::|c10d_functional|record_param_comms|symm_mem::",
            r"(?<!sm)all_?(reduce|gather|to_?all)|reduce_?scatter",
            r"cross_device_reduce|quickreduce|userbuffers",  # vLLM, SGLang, AITER, TensorRT-LLM
            r"nvshmem|rocshmem|_on_stream_kernel",
            r"deep_?ep::|mooncake::|hybrid_ep::|(^|::)(intranode|internode(_ll)?)::",
            r"^(dispatch|combine)kernel$|a2a_?(prepare)?(dispatch|combine)",  # pplx, TensorRT-LLM
            r"ep(dispatch|combine)\w*kernel",  # MoRI
        ]
    )
)
# What those libraries run beside an exchange, within one GPU.
_LOCAL = re.compile(r"dispatch_layout|permute|copy_(in|out)|^triton_(poi|red|per|tem)_")
_BETWEEN_NODES = re.compile(r"internode|rdma|ibgda")


def split(symbol: str) -> tuple[str, str]:
    """A demangled symbol's function with its namespace, and its arguments and parameters."""
    bare = symbol[:_MOST_CHARS].replace("(anonymous namespace)::", "").rpartition(">::type ")[2]
    function = re.split(r"[<(]", bare)[0]
    return function.removeprefix("void "), bare[len(function) :]


def _mangled_names(symbol: str) -> Iterator[str]:
    """Names that follow each other directly are a namespace and its member."""
    parts: list[str] = []
    at = 0
    while found := _MANGLED_PART.search(symbol, at):
        if parts and (found.start() > at or not found[1]):
            yield "::".join(parts)
            parts = []
        at = found.end()
        if found[1]:
            at += int(found[1])
            parts += [name for name in [symbol[found.end() : at]] if "_GLOBAL__N" not in name]
    if parts:
        yield "::".join(parts)


@functools.lru_cache(4096)
def qualified_name(symbol: str) -> str:
    """The function with its namespace, or what it wraps if it only launches another."""
    symbol = symbol[:_MOST_CHARS]
    if symbol.startswith("_Z"):
        outer, *inner = [*_mangled_names(symbol)] or [symbol]
    else:
        outer, arguments = split(symbol)
        inner = _QUALIFIED_NAME.findall(arguments) if arguments.startswith("<") else []
        outer = outer.strip()
    telling = (
        name
        for name in (outer, *(name for name in inner if not _PLAIN_TYPE.fullmatch(name)))
        if not _WRAPPER.fullmatch(name.rpartition("::")[2])
    )
    return next(telling, outer)


def short_name(symbol: str) -> str:
    """What a person would call the kernel."""
    return qualified_name(symbol).rpartition("::")[2] or symbol


@functools.lru_cache(4096)
def communicates(symbol: str) -> bool:
    """Whether a kernel or an operator exchanges data with other GPUs, or waits for them."""
    name = qualified_name(symbol).lower()
    return bool(_COMMUNICATION.search(name)) and not _LOCAL.search(name)


def crosses_nodes(symbol: str) -> bool:
    """Whether a kernel that communicates says that it does so over the network."""
    return bool(_BETWEEN_NODES.search(qualified_name(symbol).lower()))
