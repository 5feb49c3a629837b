"""The kernels between the GEMMs: norms, activations, rotary positions, dropout and the loss.

Each is one fused kernel a pass, or else the operators that `transformers` runs, as `latpred step`
traces them.
"""

from __future__ import annotations

from latpred.workloads.training.tape import (
    ADD,
    COPY,
    FULL_BYTES,
    HALF_BYTES,
    NARROW,
    WIDEN,
    Move,
    Tape,
)

_SCALE = Move(2, 2, "strided")  # by something that is broadcast
_STRIDED_PRODUCT = Move(4, 2, "strided")
_COPY_32, _ADD_32, _SCALE_32, _SUM_32 = Move(4, 4), Move(8, 4), Move(4, 4, "strided"), Move(4, 0)

_RMS_NORM = (WIDEN, _COPY_32, _SUM_32, _SCALE_32, NARROW, _SCALE)
_RMS_NORM_BACKWARD = (
    *(_SCALE, WIDEN, _ADD_32, _SCALE_32, _SUM_32, Move(0, 4, "strided")),
    *(_COPY_32, _COPY_32, _ADD_32, _ADD_32, NARROW),
)
_RMS_NORM_ROW_KERNELS = 2, 3  # on one value of each row, forward and backward
_NORM_WEIGHT_GRADIENT = (ADD, Move(2, 0))

_ROTARY = (_SCALE, Move(1, 1, "strided"), Move(3, 3, "strided"), _SCALE, Move(4, 2, "strided"))
_ROTARY_BACKWARD = (
    *(_SCALE, _SCALE, Move(1, 1, "strided"), Move(0, 2), Move(0, 2)),
    *(Move(1, 1, "strided"), Move(1, 1, "strided"), ADD, Move(4, 2, "strided"), _SCALE),
)

# The same on about half of each head, which is then joined to the rest.
_HALF_ROTARY, _HALF_ROTARY_BACKWARD = (
    [Move(x.bytes_in / 2, x.bytes_out / 2, x.pattern) for x in moves]
    for moves in (_ROTARY, _ROTARY_BACKWARD)
)
_PARTIAL_ROTARY = (*_HALF_ROTARY, Move(2, 2, "concat"))
_PARTIAL_ROTARY_BACKWARD = (*_HALF_ROTARY_BACKWARD, *[Move(0, 2), Move(1, 1, "strided")] * 2, ADD)

_GELU_NEW = (*[COPY] * 6, ADD, ADD)
_GELU_NEW_BACKWARD = (*[COPY] * 5, *[ADD] * 6)
_GELU_NEW_SAVED = 4  # tensors

DROPOUT, DROPOUT_BACKWARD = Move(2, 3, "dropout"), Move(3, 2)


def norm(tape: Tape, name: str, *, rows: int = 0, width: int = 0) -> None:
    """By default of the residual stream."""
    rows, width = rows or tape.rows, width or tape.model.hidden
    numel, op = rows * width, tape.style.norm
    for _ in range(2 if op == "layer_norm" else 1):
        tape.add_weight(width)
    if tape.recipe.fused or op == "layer_norm":
        forward, backward = (
            tape.op(name, op, rows=rows, hidden=width, backward=each) for each in (False, True)
        )
        tape.record([forward], [backward], saved_bytes=HALF_BYTES * numel)
        return
    is_trained = not tape.recipe.lora_rank
    few, more = (tape.moving(name, rows, *[_COPY_32] * count) for count in _RMS_NORM_ROW_KERNELS)
    of_weight = _NORM_WEIGHT_GRADIENT if is_trained else ()
    tape.record(
        [*tape.moving(name, numel, *_RMS_NORM), *few],
        [*tape.moving(name, numel, *of_weight, *_RMS_NORM_BACKWARD), *more],
        saved_bytes=numel * (FULL_BYTES + HALF_BYTES * is_trained),
        scratch_bytes=4 * FULL_BYTES * numel,
    )


def residual(tape: Tape) -> None:
    """A block's output joins the stream, whose gradient then comes from two places."""
    add = tape.op("residual_add", "add", numel=tape.numel)
    if not tape.style.residual_dropout:
        tape.record([add], [add])
        return
    forward = (Move(4, 3, "dropout"),) if tape.recipe.fused else (DROPOUT, ADD)
    backward = [*tape.moving("dropout", tape.numel, DROPOUT_BACKWARD), add]
    tape.record(tape.moving("dropout", tape.numel, *forward), backward, saved_bytes=tape.numel)


def activation(tape: Tape, name: str, numel: int, *, gated: bool, halves: bool = False) -> None:
    """`numel` is its output's. A gate multiplies by a second input of that size, and the two may be
    the `halves` of one GEMM's result."""
    function, is_fused = tape.style.activation, tape.recipe.fused and tape.framework.fuses_gate
    op = "relu" if "relu" in function else "gelu" if "gelu" in function else "silu"
    if gated and is_fused:
        saved = 2
        forward, backward = (
            [tape.op(name, "silu_mul", numel=numel)],
            tape.moving(name, numel, Move(6, 4)),
        )
    elif function == "gelu_new" and tape.framework.spells_out_gelu and not is_fused:
        saved = _GELU_NEW_SAVED
        forward = tape.moving(name, numel, *_GELU_NEW)
        backward = tape.moving(name, numel, *_GELU_NEW_BACKWARD)
    else:
        saved = 1
        forward, backward = ([tape.op(name, op, numel=numel, backward=x)] for x in (False, True))
    if gated and not is_fused:
        saved += 2
        product = tape.op(name, "mul", numel=numel)
        forward, backward = [*forward, product], [product, product, *backward]
        if halves:  # they are read with a stride, and their gradients are joined again
            forward = tape.moving(name, numel, _SCALE, _STRIDED_PRODUCT)
            backward = tape.moving(name, numel, ADD, *[_STRIDED_PRODUCT] * 2, Move(4, 4, "concat"))
    tape.record(
        forward,
        backward,
        saved_bytes=saved * HALF_BYTES * numel,
        scratch_bytes=(2 + gated) * HALF_BYTES * numel,
    )


def rotary(tape: Tape, *widths: int) -> None:
    """Of Q and of K, which are so wide."""
    if tape.style.positions != "rotary":
        return
    forward: tuple[Move, ...]
    backward: tuple[Move, ...]
    forward, backward = ((_SCALE,), (_SCALE,)) if tape.recipe.fused else (_ROTARY, _ROTARY_BACKWARD)
    if tape.style.partial_rotary and not tape.recipe.fused:
        forward, backward = _PARTIAL_ROTARY, _PARTIAL_ROTARY_BACKWARD
    for width in widths:
        numel = tape.tokens * width
        tape.record(tape.moving("rotary", numel, *forward), tape.moving("rotary", numel, *backward))


def cross_entropy(tape: Tape, vocab: int) -> None:
    """Over this GPU's part of the vocabulary. The others send each token's maximum and sum."""
    rows, numel = tape.tokens, tape.tokens * vocab
    exchange = tape.collective("loss", "all_reduce", 2 * rows) * 2
    if tape.recipe.fused and tape.framework.fuses_loss:
        # It reads the logits twice, and writes their gradient over them.
        forward = [*tape.moving("loss", numel, Move(2, 0)), *exchange]
        forward += tape.moving("loss", numel, COPY)
        tape.record(forward, tape.moving("loss", numel, COPY), saved_bytes=HALF_BYTES * numel)
        return
    softmax, gradient = (
        tape.op("loss", "log_softmax", dtype="fp32", rows=rows, hidden=vocab, backward=each)
        for each in (False, True)
    )
    tape.record(
        [*tape.moving("loss", numel, WIDEN), softmax, *exchange],
        [*tape.moving("loss", numel, Move(0, 4)), gradient, *tape.moving("loss", numel, NARROW)],
        saved_bytes=(HALF_BYTES + FULL_BYTES) * numel,
        scratch_bytes=2 * FULL_BYTES * numel,
    )
