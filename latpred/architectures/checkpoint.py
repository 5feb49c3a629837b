"""Which of a checkpoint's weights are quantised, and to what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from latpred.core.dtypes import DTYPES

# The weights of a layer that a checkpoint may store in a format of their own.
Part = Literal[
    "qkv",
    "out",
    "latent",  # latent attention's projections to and from its ranks
    "indexer",
    "recurrent_in",
    "recurrent_out",
    "up",
    "down",
    "shared_up",
    "shared_down",
    "experts",
]


class Format(NamedTuple):
    name: str  # as the checkpoint calls it
    dtype: str | None  # whose kernels run it; None where latpred has none like them
    element_bytes: float = 0.0  # with its scales, where they differ from that dtype's
    weights_only: bool = False  # their inputs stay 16-bit, where that dtype's would not

    @property
    def stored_bytes(self) -> float | None:
        """The bytes of each weight; None where that is unknown."""
        return self.element_bytes or (DTYPES[self.dtype].element_bytes if self.dtype else None)


@dataclass(frozen=True)
class Checkpoint:
    main: Format  # the format of the bulk of the weights
    layers: tuple[Mapping[Part, Format], ...]  # for each layer, the parts that are quantised
    lm_head: Format | None = None
    kv_dtype: str | None = None  # None where it declares no format for the cache
    stated_by: str = "the config's quantization_config"
    lists_layers: bool = True  # False where only the format is known, not what it leaves out
