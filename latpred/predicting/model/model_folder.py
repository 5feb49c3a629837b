"""A model on disk: a JSON manifest, and a zip of each kernel model's formulas and trees."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from latpred.core import paths
from latpred.errors import ModelError
from latpred.ops import OPS
from latpred.predicting.model import version_1, version_2
from latpred.predicting.model.kernel_model import KernelModel

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
REPORT_FILES = ("holdout.json", "predictions.parquet")

_FIX = "Train it again, or unset LATPRED_MODEL and --model to use the bundled model."
_MAX_FILE_BYTES = 256 << 20
_TEXT_DIGEST = "text_sha256"  # of all that precedes it in the manifest; older ones lack it


@dataclasses.dataclass
class _Archive:
    """A kernel model's zip, checked at first use: hashing all would slow a start by a tenth."""

    path: Path
    content: bytes
    sha256: str
    is_checked: bool = False

    def check(self) -> None:
        if not self.is_checked and _digest(self.content) != self.sha256:
            raise ModelError(f"{self.path} is damaged: its checksum does not match. {_FIX}")
        self.is_checked = True

    def member(self, name: str) -> str:
        self.check()
        try:
            return zipfile.Path(io.BytesIO(self.content), name).read_text(encoding="utf-8")
        except (zipfile.BadZipFile, OSError, EOFError, KeyError) as error:
            raise ValueError(f"cannot unpack {name}") from error


@dataclasses.dataclass
class Model:
    kernel_models: dict[str, KernelModel]
    training: dict[str, Any]  # how it was made: seed, sources, row counts and hold-outs
    # For each kernel model that did not load, why not.
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)
    ops: list[str] = dataclasses.field(default_factory=lambda: list(OPS))  # when it was trained
    archives: dict[str, _Archive] = dataclasses.field(default_factory=dict, repr=False)

    def kernel_model(self, name: str) -> KernelModel | None:
        """None if it was never trained. A damaged one raises, so that no other answers for it."""
        if name in self.damaged:
            raise ModelError(self.damaged[name])
        if name in self.archives:
            self.archives[name].check()
        return self.kernel_models.get(name)


def bundled_folder() -> Path:
    return paths.packaged("_trained")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _seal(manifest: dict[str, Any]) -> str:
    sealed = {key: value for key, value in manifest.items() if key != _TEXT_DIGEST}
    return _digest(json.dumps(sealed | {"sha256": None}, sort_keys=True).encode())


def _ending(start: bytes) -> bytes:
    return f',"{_TEXT_DIGEST}":"{_digest(start)}"}}'.encode()


def _sealed_text(manifest: dict[str, Any]) -> str:
    """With two checksums: of the JSON's values, and of its text, which is far quicker to check."""
    start = json.dumps(manifest | {"sha256": _seal(manifest)}, separators=(",", ":"))[:-1]
    return start + _ending(start.encode()).decode()


def _is_as_written(content: bytes) -> bool:
    return content.endswith(_ending(content[: -len(_ending(b""))]))


def _archive(kernel_model: KernelModel) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        members = {f"{key}.txt": text for key, text in kernel_model.texts.items()}
        members |= {f"formula/{op}.json": text for op, text in kernel_model.formulas.items()}
        for name in sorted(members):
            # A bare ZipInfo has a fixed date, so equal trees give equal bytes.
            archive.writestr(zipfile.ZipInfo(name), members[name](), zipfile.ZIP_BZIP2)
    return content.getvalue()


def check_destination(folder: Path) -> None:
    """Refuse a folder that a new model must not replace."""
    if bundled_folder().resolve() in (folder.resolve(), *folder.resolve().parents):
        raise ModelError(f"{folder} holds the bundled model, which stays. Choose another --out.")
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"{folder} is a file. Choose a folder for --out.")
    if folder.is_dir() and any(folder.iterdir()):
        try:
            ours = {MANIFEST, *(f"{name}.zip" for name in _read_manifest(folder)["heads"])}
        except (ModelError, KeyError, TypeError):
            ours = set()
        if not ours or {path.name for path in folder.iterdir()} - ours - set(REPORT_FILES):
            raise ModelError(f"{folder} holds files that are not a model's. Choose another --out.")


def save(model: Model, folder: Path) -> None:
    """Write the model beside `folder`, then rename it into place."""
    check_destination(folder)
    with paths.atomic_write(
        folder.resolve(), overwrite_folder=True, error_type=ModelError
    ) as scratch:
        scratch.mkdir()
        kernel_models = {}
        for name, kernel_model in sorted(model.kernel_models.items()):
            content = _archive(kernel_model)
            (scratch / f"{name}.zip").write_bytes(content)
            kernel_models[name] = kernel_model.describe() | {"sha256": _digest(content)}
        manifest = {
            "format_version": FORMAT_VERSION,
            "training": model.training,
            "ops": model.ops,
            "heads": kernel_models,
        }
        (scratch / MANIFEST).write_text(_sealed_text(manifest))


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ModelError(f"{path} is over 256 MB, which no model file is. {_FIX}")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read the model file {path}: {error.strerror}. {_FIX}") from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    content = _read(path)
    try:
        manifest = dict(json.loads(content))
        version = manifest["format_version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: it is not a model's manifest. {_FIX}") from error
    if version not in range(1, FORMAT_VERSION + 1):
        fix = "Upgrade latpred." if isinstance(version, int) and version > FORMAT_VERSION else _FIX
        raise ModelError(
            f"{path} has format version {version}, and this latpred reads {FORMAT_VERSION}. {fix}"
        )
    if not _is_as_written(content) and manifest.get("sha256") != _seal(manifest):
        raise ModelError(f"{path} is damaged: its checksum does not match. {_FIX}")
    return manifest


def _load_kernel_model(archive: _Archive, described: dict[str, Any], version: int) -> KernelModel:
    if version == 1:
        version_1.upgrade(described)
    if version <= 2:
        version_2.upgrade(described)

    def member(name: str) -> Callable[[], str]:
        return functools.partial(archive.member, name)

    texts = {key: member(f"{key}.txt") for key in described.pop("forests")}
    formulas = {op: member(f"formula/{op}.json") for op in described["formulas"]}
    if version == 1:
        formulas = version_1.formulas(described["op"])
    return KernelModel.from_description(described | {"texts": texts, "formulas": formulas})


def load(folder: Path) -> Model:
    """Read every file now, and check and unpack each kernel model when it is first needed.

    One that cannot be loaded fails only the queries that need it.
    """
    manifest = _read_manifest(folder)
    model = Model({}, manifest["training"], ops=manifest.get("ops", version_1.OPS))
    for name, described in manifest["heads"].items():
        path = folder / f"{name}.zip"
        try:
            archive = _Archive(path, _read(path), described.pop("sha256"))
            # A folder with no sound kernel model is refused at once.
            if not model.kernel_models:
                archive.check()
            model.kernel_models[name] = _load_kernel_model(
                archive, described, manifest["format_version"]
            )
            model.archives[name] = archive
        except ModelError as error:
            model.damaged[name] = str(error)
        except (KeyError, TypeError, ValueError):
            model.damaged[name] = f"{path} is not described as it should be. {_FIX}"
    if model.damaged and not model.kernel_models:
        raise ModelError(next(iter(model.damaged.values())))
    return model
