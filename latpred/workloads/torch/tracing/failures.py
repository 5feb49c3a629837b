"""Saying why a trace stopped: at a limit of latpred's, or at a fault of the program's."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from latpred.errors import QueryError
from latpred.workloads.torch.tracing.assumptions import UnknownValue
from latpred.workloads.torch.tracing.callers import Line, is_library
from latpred.workloads.torch.tracing.recorder import Recorder

_NEEDS_A_GPU = re.compile(r"meta|cuda|nvidia|device|data pointer|storage|fake", re.IGNORECASE)
_CHECK_LINES = 8  # from a test to the `raise` that it guards
_MISMATCH = re.compile(r"shape|size|dim|dtype|channel|argument", re.IGNORECASE)


@contextlib.contextmanager
def explained(name: str, what: str, recorder: Recorder) -> Iterator[None]:
    try:
        yield
    except UnknownValue as error:
        raise QueryError(
            f"{name} depends on the values in its tensors ({error}{_where(error)}), which a trace "
            "without weights lacks. Trace its parts, or for a language model use predict_model."
        ) from error
    except QueryError as error:
        raise QueryError(f"{name} cannot be traced: {str(error).rstrip('.')}.") from error
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0][:300]
        cause = f"{type(error).__name__}: {reason.rstrip('.')}{_where(error)}"
        if isinstance(error, NotImplementedError) or _NEEDS_A_GPU.search(reason):
            text = (
                f"latpred cannot trace the {what} of {name}: it runs programs on meta tensors, "
                f"and this one needs real data or a real GPU ({cause})."
            )
        elif recorder.has_assumed:
            text = (
                f"latpred could not trace the {what} of {name} ({cause}). The cause may be what "
                f"it had to assume about the data: {' '.join(recorder.notes)}"
            )
        elif _MISMATCH.search(reason) and _is_torchs_check(error):
            text = f"The {what} of {name} failed ({cause}). Check that it takes these inputs."
        else:
            text = f"latpred could not trace the {what} of {name}, which raised {cause}."
        raise QueryError(text) from error


def failed_check(error: QueryError, test: Line | None) -> Line | None:
    """The test of unknown data, if the function that made it then raised, as an assertion does."""
    cause = error.__cause__
    if test is None or cause is None or isinstance(cause, UnknownValue | QueryError):
        return None
    frame, line = list(traceback.walk_tb(cause.__traceback__))[-1]
    code, tested_line = test
    return test if frame.f_code is code and abs(line - tested_line) <= _CHECK_LINES else None


def _frames(error: BaseException) -> list[tuple[str, str]]:
    """The Python module and the line of each call that led to the error, the innermost last."""
    return [
        (frame.f_globals.get("__name__", ""), f"{Path(frame.f_code.co_filename).name}:{line}")
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]


def _where(error: BaseException) -> str:
    frames = _frames(error)
    own = [line for module, line in frames if not is_library(module)]
    models = [line for module, line in frames if module.startswith("transformers.")]
    return f", at {(own or models)[-1]}" if own or models else ""


def _is_torchs_check(error: BaseException) -> bool:
    """Whether an operator refused its arguments, or Python a call's, as they would on a GPU."""
    if isinstance(error, TypeError):
        return all(module.startswith(("torch.nn", "latpred")) for module, _ in _frames(error))
    return isinstance(error, RuntimeError | ValueError | IndexError | AssertionError)
