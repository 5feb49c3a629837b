"""The caller's side of a worker subprocess: start it, ask it, and say how it ended."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from latpred.collectors import messages
from latpred.collectors.messages import CUDA, Device, DeviceError

START_TIMEOUT_S = 300.0  # torch can take minutes to import from a network file system
PEAKS_TIMEOUT_S = 600.0

_NO_TORCH = "PyTorch is not installed, and latpred times kernels through it."
_EXIT_WAIT_S = 5.0  # for a process that has been killed, or has closed its output
_MAX_LOG_CHARACTERS = 200  # of its last line, quoted in a failed row
# Each of these would make a row a lie about what ran, or how.
_MISLEADING_SETTINGS = (
    "CUDA_LAUNCH_BLOCKING",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_DISABLE",
    "TRITON_INTERPRET",
)


class NoAnswer(Exception):
    """The worker died or hung instead of answering."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _MISLEADING_SETTINGS}
    # Inductor's pool of compilers would outlive a killed worker.
    return kept | {"PYTHONPATH": os.pathsep.join(sys.path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}


class WorkerProcess:
    """One run of `latpred.collectors.workers.serve`."""

    def __init__(self, kind: str, ordinal: int | str) -> None:
        if importlib.util.find_spec("torch") is None:
            raise DeviceError(f"{_NO_TORCH}\n{messages.INSTALL_TORCH}")
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-m", "latpred.collectors.workers.serve", kind, str(ordinal)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_environment(),
            text=True,
            errors="replace",
            # Ctrl-C is for the caller, or it would be recorded against a shape as a crash.
            start_new_session=True,
        )
        self._greeting: dict[str, Any] | None = None
        self._answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._log: deque[str] = deque(maxlen=1)
        self._logger = threading.Thread(target=self._keep_log, daemon=True)
        self._logger.start()
        threading.Thread(target=self._keep_answers, daemon=True).start()

    def _keep_log(self) -> None:
        self._log.extend(line.strip() for line in _lines(self.child.stderr) if line.strip())

    def _keep_answers(self) -> None:
        for line in _lines(self.child.stdout):
            # Start-up hooks may print before the worker takes the descriptor over.
            if line.startswith('{"') and line.endswith("\n"):
                self._answers.put(line)
        self._answers.put(None)

    def ask(self, request: dict[str, Any] | None, timeout_s: float) -> dict[str, Any]:
        """The answer to `request`; for None, the next line."""
        if request is not None:
            # A dead worker shows as the end of its answers.
            with contextlib.suppress(OSError, ValueError):
                print(json.dumps(request), file=self.child.stdin, flush=True)
        try:
            line = self._answers.get(timeout=timeout_s)
        except queue.Empty:
            self.kill()
            raise NoAnswer("timeout", f"Timed out: no answer within {timeout_s:g} s.") from None
        if line is None:
            raise NoAnswer("crash", self._describe_exit())
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise DeviceError(answer["error"])
        return answer

    def require(self, request: dict[str, Any] | None, timeout_s: float) -> dict[str, Any]:
        """As `ask`, for an answer without which the device is of no use."""
        try:
            return self.ask(request, timeout_s)
        except NoAnswer as error:
            raise DeviceError(f"The measuring process failed. {error}") from None
        except BaseException:
            self.kill()
            raise

    def greeting(self) -> dict[str, Any]:
        """The first thing that it says, once it has imported torch: which device it has."""
        if self._greeting is None:
            self._greeting = self.require(None, START_TIMEOUT_S)
        return self._greeting

    def _describe_exit(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(_EXIT_WAIT_S)
        self.kill()
        self._logger.join(_EXIT_WAIT_S)
        code = self.child.returncode or 0
        names = {-number.value: number.name for number in signal.Signals}
        how = f"was killed by {names[code]}" if code in names else f"exited with status {code}"
        last = f" Its last output: {self._log[0][:_MAX_LOG_CHARACTERS]}" if self._log else ""
        return f"The worker {how}.{last}"

    def kill(self) -> None:
        if self.child.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)  # its own group, with any compiler in it
        # A process stuck in the driver may never be reaped.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(_EXIT_WAIT_S)
        if self.child.stdin:
            with contextlib.suppress(OSError):
                self.child.stdin.close()


def _lines(pipe: Any) -> Iterable[str]:
    with pipe:
        yield from pipe


def visible_gpus() -> list[Device]:
    """This machine's GPUs. A subprocess asks, so that the caller never starts CUDA."""
    process = WorkerProcess(CUDA, "list")
    listed = process.greeting()["devices"]
    process.kill()
    return [Device(*fields) for fields in listed]
