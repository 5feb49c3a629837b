"""What a trace may ask about its card. It then holds for every card that answers the same."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol, TypeVar

from latpred.core.gpu_spec import GpuSpec

Answer = TypeVar("Answer", bound=Hashable)


class CardClass(NamedTuple):
    """Cards on which torch makes the same choices. The defaults are those of an A100."""

    tensor_cores: bool = True
    has_flash: bool = True  # and bf16: Ampere or later
    prefers_cudnn: bool = False  # for attention
    small_sm: bool = False  # with about 100 kB of shared memory
    rocm: bool = False
    fuses_attention: bool = True


HOPPER = CardClass(prefers_cudnn=True)
# By the start of a card's family. The first that matches counts, and a new one is like an A100.
CLASSES = {
    ("9.", "10."): HOPPER,
    ("8.0", "8.7"): CardClass(),
    ("8.", "12."): CardClass(small_sm=True),
    ("7.",): CardClass(has_flash=False),
    ("5.", "6."): CardClass(has_flash=False, tensor_cores=False),
    # AOTriton, which has ROCm's kernels, starts at the MI200s.
    ("gfx900", "gfx906", "gfx908"): CardClass(rocm=True, has_flash=False, fuses_attention=False),
    ("gfx",): CardClass(rocm=True),
}


def class_of(gpu: GpuSpec) -> CardClass:
    listed = (card for starts, card in CLASSES.items() if gpu.family.startswith(starts))
    return next(listed, CardClass(rocm=gpu.vendor == "amd"))


class Switches(NamedTuple):
    """What `sdpa_kernel` and `torch.backends.cuda.enable_*_sdp` set."""

    enabled: frozenset[str]
    priority: tuple[str, ...] | None  # None leaves the order to the card
    deterministic: bool


class Choice(Protocol):
    def backend(self, card: CardClass) -> str | None: ...


class Target:
    """What one trace is made for, and all that it has asked about that."""

    def __init__(self, card: CardClass = HOPPER, compiled: bool = False) -> None:
        self.made_for = card, compiled
        self.switches: Switches | None = None  # as they were when it started
        self._answers: dict[Callable[[CardClass], Hashable], Hashable] = {}
        self._asked_if_compiled = False
        self._numbers: dict[Choice, int] = {}

    def ask(self, question: Callable[[CardClass], Answer]) -> Answer:
        """A card that answers otherwise gets a trace of its own. The question must pickle."""
        answer = self._answers[question] = question(self.made_for[0])
        return answer

    def is_compiled(self) -> bool:
        """For the few calls that torch.compile does not just fuse, but replaces."""
        self._asked_if_compiled = True
        return self.made_for[1]

    def holds_for(self, card: CardClass, compiled: bool) -> bool:
        if self._asked_if_compiled and compiled != self.made_for[1]:
            return False
        return all(question(card) == answer for question, answer in self._answers.items())

    def number_of(self, choice: Choice) -> int:
        """Put off a choice of backend that changes a call's time, and nothing else in the trace."""
        return self._numbers.setdefault(choice, len(self._numbers))

    def backends(self, card: CardClass) -> tuple[str, ...]:
        """Those choices, by their numbers, on a card that the trace holds for."""
        return tuple(str(choice.backend(card)) for choice in self._numbers)


def has_flash(card: CardClass) -> bool:
    return card.has_flash
