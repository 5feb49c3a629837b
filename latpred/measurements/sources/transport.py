"""Downloads over HTTP and through pip that give up within seconds where nothing answers."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import quote, urlsplit

import requests

from latpred.errors import DataError

DEFAULT_BASE_URL = "https://raw.githubusercontent.com"

_DEFAULT_TIMEOUT_S = 5.0
_MAX_TIMEOUT_S = 3600.0
_PATIENT_TIMEOUT_S = 90.0  # for pip's second try, once its index has answered
_CHUNK_BYTES = 1 << 16


class Unreachable(Exception):
    """A file that cannot be had now. The message is a clause that says why."""


def timeout_s() -> float:
    setting = os.environ.get("LATPRED_TIMEOUT_S") or _DEFAULT_TIMEOUT_S
    with contextlib.suppress(ValueError):
        if 0 < float(setting) <= _MAX_TIMEOUT_S:
            return float(setting)
    raise DataError(f"LATPRED_TIMEOUT_S={setting!r} must be a number of seconds, up to 3600.")


def _base_url() -> tuple[str, str]:
    """The URL, and its host's name for messages, which must not show a password."""
    url = os.environ.get("LATPRED_BASE_URL") or DEFAULT_BASE_URL
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/"), parts.netloc.rpartition("@")[2]
    raise DataError(
        "LATPRED_BASE_URL must be an http:// or https:// address. "
        "For a folder, set LATPRED_MIRROR instead."
    )


class Host(contextlib.AbstractContextManager["Host"]):
    """The server behind LATPRED_BASE_URL. Once it has failed to answer, it is not asked again."""

    def __init__(self) -> None:
        self._session = requests.Session()
        self._down: str | None = None
        self._refused: dict[tuple[str, ...], str] = {}  # by owner and repository

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def get(self, location: str, to: Path, most_bytes: int, advance: Callable[[int], None]) -> None:
        """Write a file to `to`, stopping as soon as it proves longer than `most_bytes`."""
        base, name = _base_url()
        repo = tuple(location.split("/")[:2])
        if reason := self._down or self._refused.get(repo):
            raise Unreachable(reason)
        try:
            response = self._open(f"{base}/{quote(location)}")
        except (requests.RequestException, TimeoutError) as error:
            self._down = f"{name} {_symptom(error)}"
            raise Unreachable(self._down) from error
        with response, to.open("wb") as file:
            if not response.ok:
                reason = f"{name} answered HTTP {response.status_code} for {location}"
                if response.status_code != requests.codes.not_found:
                    self._refused[repo] = reason
                raise Unreachable(reason)
            try:
                for chunk in response.iter_content(_CHUNK_BYTES):
                    file.write(chunk)
                    advance(file.tell())
                    if file.tell() > most_bytes:
                        return
            except requests.RequestException as error:
                reason = f"{name} broke off in {location}"
                if isinstance(error, requests.ConnectionError):  # how it reports a stalled body
                    self._down = reason
                raise Unreachable(reason) from error

    def _open(self, url: str) -> requests.Response:
        # The timeout of requests leaves out the name lookup, and starts anew for each address.
        limit_s = timeout_s()
        answer: Future[requests.Response] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._session.get(url, stream=True, timeout=limit_s))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        return answer.result(limit_s)


def _symptom(error: Exception) -> str:
    if isinstance(error, requests.Timeout | TimeoutError):
        return f"did not answer within {timeout_s():g} s (LATPRED_TIMEOUT_S)"
    if isinstance(error, requests.exceptions.SSLError):
        return "failed the TLS handshake"
    return "could not be reached"


def _pip() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip") or shutil.which("pip3"):
        return [program]
    raise Unreachable("its wheel comes through pip, which `python -m ensurepip` installs")


def pip_download(wheel: str, to: Path, advance: Callable[[int], None]) -> None:
    """Write a Linux wheel for Python 3.11 to `to`, on any platform, from the user's own index."""
    name, release, *_, platform = wheel.removesuffix(".whl").split("-")
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".pip-") as scratch:
        folder = Path(scratch).resolve()
        command = [
            *_pip(),
            *("download", f"{name}=={release}", "--dest", str(folder), "--no-deps"),
            *("--only-binary=:all:", "--platform", platform, "--python-version", "3.11"),
            *("--disable-pip-version-check", "--no-input", "--progress-bar", "off"),
        ]
        log = _run([*command, "--retries=0", f"--timeout={timeout_s()}"], folder, advance)
        if not (folder / wheel).is_file() and "Collecting" in log:
            # The index answers, but a proxy may need a while before it starts on a large file.
            patient_s = max(timeout_s(), _PATIENT_TIMEOUT_S)
            log = _run([*command, "--retries=1", f"--timeout={patient_s}"], folder, advance)
        if not (folder / wheel).is_file():
            last_line = (log.strip().splitlines() or ["it printed nothing"])[-1]
            raise Unreachable(f"pip could not download it ({last_line.strip()[:200]})")
        (folder / wheel).replace(to)


def _run(command: list[str], folder: Path, advance: Callable[[int], None]) -> str:
    """Run pip with its temporary files in `folder`, whose growth is the download's progress."""
    env = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, errors="replace"
    ) as pip:
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return str(pip.communicate(timeout=0.2)[0])
                with contextlib.suppress(OSError):  # pip moves its files as it goes
                    advance(max((f.stat().st_size for f in folder.rglob("*.whl")), default=0))
        finally:
            pip.kill()
