"""An op and its shape written as text, in a range, after --shape or in a benchmark's name."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from latpred.core.backends import backend_name
from latpred.core.dtypes import find_dtype, resolve_dtype
from latpred.errors import QueryError
from latpred.ops import OPS, resolve_op
from latpred.ops.query import check_cache, check_shape

_OP_NAMES = "|".join(name.replace("_", "_?") for name in sorted(OPS, key=len, reverse=True))
# An op's name with a size after it. A range that is merely called "attention" is no label.
_LABEL = re.compile(
    rf"(?<![a-z0-9])(?:{_OP_NAMES})(?=[ ,:(\[]+(?:\w+[ ,]+)?\w+ ?=|_[a-z_]+?=?\d)[^\"/)\]]*",
    re.IGNORECASE,
)
# ncu writes a range's payload, colour and message after its name.
_RANGE_DETAILS = re.compile(r":(?:none|[A-Z]\w*):.*")
# ncu quotes each range and starts it with its domain. Nested ranges may be joined by slashes.
_RANGE_START = re.compile(r'.*(?:"[^":]*:|<default domain>:|["/])', re.DOTALL)

# What the other words of a name can mean. Any that is not here may change what was timed.
_HARMLESS_WORD = re.compile(
    r"\d+|latpred|(nv|micro)?bench(marks?)?|tests?|perf(ormance)?|report|results?|kernel|vector|"
    r"fwd|forward|(layer|block|iter|step|call|rank)\d*"
)
_BACKWARD_WORDS = {"backward", "bwd"}
_LIBRARY_WORDS = dict.fromkeys(("cublas", "cublaslt", "torch", "pytorch", "aten"), "torch")
_LIBRARY_WORDS |= {name: name for name in ("cutlass", "cudnn", "triton", "vllm", "sglang")}
# Each gives a field its value, in an op that has the field.
_FIELD_WORDS: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(_BACKWARD_WORDS, ("backward", True)),
    **dict.fromkeys(("residual", "add"), ("residual", True)),
    "bias": ("bias", True),
    "causal": ("causal", True),
    "noncausal": ("causal", False),
    "fprop": ("grad", "none"),
    "dgrad": ("grad", "input"),
    "wgrad": ("grad", "weight"),
}
_OTHER_OP_WORDS = {"batched", "bmm", "grouped", "sparse", "grad", "gradient", "masked", "varlen"}
_OP_WORDS = {"matmul": "gemm", "sgemm": "gemm_fp32", "hgemm": "gemm_fp16", "attn": "attention"}


class Label(NamedTuple):
    """What a user has said that a kernel ran."""

    op: str
    fields: tuple[tuple[str, Any], ...]
    dtype: str | None
    backend: str | None = None
    cache: str | None = None
    unexplained: tuple[str, ...] = ()  # words of its name that may change what was timed

    @property
    def name(self) -> str:
        return " ".join([*self.unexplained, self.op])

    @property
    def doubt(self) -> str:
        """Why a call with this label is kept as a run; empty if it can be a row."""
        words = " ".join(self.unexplained)[:80]
        return f"a name that says more than {self.op}: {words!r}" if words else ""


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def changes_the_op(word: str) -> bool:
    """Whether a word names a direction, a fusion or a batch, and is not merely someone's name."""
    return word in _OTHER_OP_WORDS or (word in _FIELD_WORDS and word not in OPS)


def _with_words_of(label: Label, name: str) -> Label:
    """The label with what the words of `name` add to it. Fields that it has already are kept."""
    op, fields, unexplained = OPS[label.op], dict[str, Any](), []
    dtype, backend = label.dtype, label.backend
    for word in _words(name):
        field, value = _FIELD_WORDS.get(word, ("", None))
        if field in op.field_names:
            fields[field] = value
        elif find_dtype(word):
            dtype = dtype or find_dtype(word)
        elif word in _LIBRARY_WORDS:
            backend = backend or _LIBRARY_WORDS[word]
        elif not _HARMLESS_WORD.fullmatch(word):
            unexplained.append(word)
    if fields.get("residual"):
        unexplained = [word for word in unexplained if word != "fused"]
    given = tuple((fields | dict(label.fields)).items())
    return Label(op.name, given, dtype, backend, label.cache, tuple(unexplained))


def of_benchmark(name: str, stated: Label | None) -> Label | None:
    """What a benchmark's name says, of the `stated` op or else of the longest that it names."""
    pairs = dict(re.findall(r"([A-Za-z]+)=([A-Za-z0-9]+)", name))
    words = _words(re.sub(r"[A-Za-z]+=[A-Za-z0-9]+", " ", name))
    text = "_".join(_OP_WORDS.get(word, word) for word in words)
    if re.search(r"(^|_)gemm(_|$)", text) and "batched" in words:
        text = re.sub(r"strided|batched", "", text).replace("gemm", "bmm")
    for op in [stated.op] if stated else sorted(OPS, key=len, reverse=True):
        rest, count = re.subn(rf"(?<![^_]){op.replace('_', '_?')}(?![^_])", "", text, count=1)
        if count or stated:
            own = {k: v for k, v in pairs.items() if k in OPS[op].field_names}
            label = stated or Label(op, (), None)
            label = label._replace(fields=tuple((own | dict(label.fields)).items()))
            return _with_words_of(label, " ".join([rest, *(k for k in pairs if k not in own)]))
    return None


def parse(text: str, *, whole: bool = True, in_range: bool = False) -> Label:
    """The label in `text`. Words are separated by spaces, commas or colons.

    Unless it must be `whole`, it may leave fields for the file to give, and is checked with those.
    Only a range's name may have other words, such as `bwd`.
    """
    text = re.sub(r"\s*=\s*", "=", text.strip())
    if compact := re.fullmatch(rf"({_OP_NAMES})_(\S+)", text, re.IGNORECASE):
        # gemm_M1_N2_K3_bf16, for tools that allow no spaces in a name.
        names = "|".join(resolve_op(compact[1]).field_names)
        rest = re.sub(rf"(?i)(?:^|_)({names})=?(\d+|true|false)(?=_|$)", r" \1=\2", compact[2])
        text = f"{compact[1]} " + re.sub(r"(=[^\s_]+)_", r"\1 ", rest)
    words = re.findall(r"[^\s,:;(\[]+", text)
    named = [word for word in words if "=" not in word and not find_dtype(word)]
    pairs = [word.partition("=")[::2] for word in words if "=" in word]
    named += [value for name, value in pairs if name.lower() == "op"]
    if len(named) != 1 and not (named and in_range):
        raise QueryError(f"{text!r} must be an op and its sizes, as in 'gemm M=1 N=4096 K=4096'.")
    op = resolve_op(named[0])
    spelling = {name.lower(): name for name in (*op.field_names, "dtype", "op", "backend", "cache")}
    given = {spelling.get(name.lower(), name): value for name, value in pairs}
    if len(given) != len(pairs):
        raise QueryError(f"{text!r} gives a field twice.")
    given.pop("op", None)
    stated = given.pop("dtype", next(filter(find_dtype, words), None))
    backend, cache = given.pop("backend", None), given.pop("cache", None)
    fields = tuple(given.items())
    if whole:
        values = dict(zip(op.field_names, check_shape(op, given, "bf16"), strict=True))
        fields = tuple((name, values[name]) for name in op.field_names if name in given)
    label = Label(
        op.name,
        fields,
        resolve_dtype(stated) if stated else None,
        backend_name(backend) if backend else None,
        check_cache(cache) if cache else None,
    )
    return _with_words_of(label, " ".join(named[1:]))


@functools.lru_cache(4096)
def of_ranges(ranges: str) -> Label | str | None:
    """The label of the innermost range that has one, or what is wrong with it."""
    ranges = ranges[-10_000:]
    matches = list(_LABEL.finditer(ranges))
    if not matches:
        return None
    match = matches[-1]
    before = _RANGE_START.sub("", ranges[: match.start()], count=1)
    after = _RANGE_DETAILS.sub("", re.split(r'["/]', ranges[match.start() :])[0])
    try:
        label = parse(re.sub(r"[)\]]", " ", after), in_range=True)
        # A range round this one, or within it, may name the direction.
        nested = _BACKWARD_WORDS.intersection(_words(ranges))
        nested = nested if "backward" in OPS[label.op].field_names else set()
        label = _with_words_of(label, " ".join([before, *label.unexplained, *sorted(nested)]))
        check_shape(OPS[label.op], dict(label.fields), "bf16")
    except QueryError as error:
        return f"a range that cannot be read: {error}"
    return label
