"""How large a job a plan tries: the sequences of a step, and the counts of GPUs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from latpred.errors import QueryError
from latpred.ops.base import MAX_NUMEL
from latpred.workloads.planning import check_positive, powers_of_two
from latpred.workloads.training.search import LayoutSearch

_LEAST_USUAL_SEQUENCES = 32
# Longer jobs take larger batches. This many times the root of the tokens is 4 million for a
# trillion, as is usual.
_BATCH_PER_ROOT_TOKENS = 4
# With no limit on the count, it doubles to so many times the fewest that fit, and on while the job
# is too slow. It stops where a doubling gains less than so much, since the batch then limits it.
_USUAL_GROWTH, _LEAST_GAIN, _MOST_UNASKED_GPUS = 8, 1.2, 1 << 14


def step_sequences(
    seq: int, batch_tokens: object, tokens: float | None, given: Mapping[str, Any]
) -> int | None:
    """None where the given grad_accum decides."""
    if batch_tokens is not None:
        asked = check_positive("batch_tokens", batch_tokens, MAX_NUMEL)
        if asked < seq:
            raise QueryError(f"batch_tokens={asked:,.0f} must hold one sequence of seq={seq}.")
        return round(asked / seq)
    if "grad_accum" in given:
        return None
    usual = 2 ** round(math.log2(_BATCH_PER_ROOT_TOKENS * math.sqrt(tokens or 1) / seq))
    # The given GPUs get as many micro-batches each, and at least two.
    round_of_all = given.get("gpus", 1) * given.get("micro_batch", 1)
    return int(round_of_all * max(round(max(usual, _LEAST_USUAL_SEQUENCES) / round_of_all), 2))


def search_counts(
    searches: Sequence[LayoutSearch],
    given: Mapping[str, Any],
    sequences: int | None,
    max_gpus: int | None,
    wanted_tokens_per_s: float,
) -> None:
    """Try every card up to the same count, so that the fastest is a fair one."""
    if "gpus" in given or max_gpus:
        counts = [given["gpus"]] if "gpus" in given else _counts(given, sequences, max_gpus or 1)
        for search in searches:
            for gpus in counts:
                search.on(gpus)
        return
    counts = _counts(given, sequences, None)
    needed = [_grow(search, counts, wanted_tokens_per_s, 0) for search in searches]
    for search in searches:
        _grow(search, counts, wanted_tokens_per_s, max(needed))


def _counts(given: Mapping[str, Any], sequences: int | None, max_gpus: int | None) -> list[int]:
    """Doublings of the fewest that the given degrees need, and the most that they can use."""
    replicas = given.get("ep", 1)
    if sequences and "micro_batch" in given and "grad_accum" in given:
        replicas = max(round(sequences / (given["micro_batch"] * given["grad_accum"])), 1)
    unit = replicas * math.prod(given.get(name, 1) for name in ("tp", "pp", "cp"))
    most = (max_gpus or max(_MOST_UNASKED_GPUS, unit)) // unit
    counts = {unit * x for x in powers_of_two(most)} | ({unit * most} if max_gpus else set())
    # If there are too few, trying them finds the rule that they break.
    return sorted(counts - {0}) or [max_gpus or 1]


def _grow(search: LayoutSearch, counts: list[int], wanted_tokens_per_s: float, least: int) -> int:
    """Up to `least` GPUs or more. Returns the count that it ends at, or 0 if none fits."""
    fewest, earlier, reached = 0, 0.0, 0
    for gpus in counts:
        speed = max((each.played.tokens_per_s for each in search.on(gpus)), default=0.0)
        if speed < _LEAST_GAIN * earlier:
            break
        if speed:
            fewest, earlier, reached = fewest or gpus, speed, gpus
            if gpus >= max(_USUAL_GROWTH * fewest, least) and speed >= wanted_tokens_per_s:
                break
    return reached
