"""The listed GPUs, the user's own, and the names that they go by.

Each release that adds cards to `data/gpus.csv` is a new edition of it. A spec that a user stores
records the edition of that day, and keeps its names even if a later edition lists a card under
them. So an upgrade never hands a user's rows to another card.
"""

from __future__ import annotations

import csv
import dataclasses
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from latpred.core import partitions, paths
from latpred.core.gpu_spec import GpuSpec, read_figures
from latpred.errors import QueryError, suggest

CPU = "cpu"  # the label of rows timed on a processor; it has no spec and no model

# Names that fit several variants, or that leave out part of the id.
_SHORT_NAMES = {
    "A100-SXM4-40GB": "A100|A100-40GB|A100-40G|A100-SXM|A100-SXM4|A100-SXM-40GB",
    "A100-SXM4-80GB": "A100-80GB|A100-80G|A100-SXM-80GB",
    "A100-PCIE-40GB": "A100-PCIE",
    "H100-SXM": "H100|H100-80GB|H100-SXM5|H100-SXM5-80GB|H100-SXM-80GB",
    "H100-PCIE": "H100-PCIE-80GB",
    "H100-NVL": "H100-94GB",
    "H800-NVL": "H800-94GB",
    "H200-SXM": "H200-141GB",
    "H800-SXM": "H800",
    "B200": "B200-SXM",
    "B300": "B300-SXM",
    "V100-SXM2": "V100|V100-SXM|V100-16GB|V100-SXM-16GB",
    "V100-SXM2-32GB": "V100-32GB|V100-SXM-32GB",
    "V100-SXM3-32GB": "V100-SXM3",
    "V100-FHHL-16GB": "V100-FHHL",
    "V100S-PCIE-32GB": "V100S|V100S-PCIE",
    "A800-SXM4-80GB": "A800|A800-80GB|A800-SXM|A800-SXM4|A800-SXM-80GB",
    "A800-PCIE-80GB": "A800-PCIE",
    "A800-PCIE-40GB": "A800-40GB",
    "H20-3e": "H20-141GB|H20-HBM3e",
    "P100-PCIE-12GB": "P100-12GB",
    "P100-SXM2-16GB": "P100-SXM2|P100-SXM",
    "V100-PCIE-32GB": "V100-PCIE",
    "P100-PCIE-16GB": "P100|P100-PCIE",
    "RTX-A6000": "A6000",
    "RTX-PRO-6000-Server": "RTX-PRO-6000",
    "RTX2080Ti": "2080Ti",
    "RTX3090": "3090",
    "RTX4090": "4090",
    "RTX5090": "5090",
    "GB10": "DGX-Spark|Spark",
}
# Names that were added in a later edition than their card.
_NAME_EDITIONS = {"AMD Instinct MI300X VF": 2, "AMD Instinct MI300X HF": 2, "H100-94GB": 3}
FIRST_EDITION = 1  # also that of a stored spec that states none
_EDITION_KEY = "catalog_edition"
_TEXT_COLUMNS = {"id", "vendor", "arch", "compute_capability", "link", "device_names"}
_OTHER_COLUMNS = {"edition", "checked_against", "notes"}
# The figures that a useful spec needs. A zero is refused, so none can be left unfilled.
_BLANK_SPEC = dict.fromkeys(
    ["sms", "mem_gb", "mem_bw_gbs", "l2_mb", "fp32_tflops", "bf16_tflops", "boost_mhz", "tdp_w"], 0
)
_STATED_MEMORY = re.compile(r"(?<![^\W_])(?<!\.)([1-9]\d{0,2}) ?G(?:i?B)?(?![^\W_])", re.IGNORECASE)
# A B200's 180 GB are sold as 192, and an L4's 24 show as 22. Neither names another card.
_SAME_MEMORY = 0.1
_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct"}


def _words(name: str) -> list[str]:
    words = [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _BRANDS]
    # A user's id may be all brand or all punctuation, and must still differ from the next.
    return words or name.lower().split()


def _key(name: str) -> str:
    """The whole name without brand, case or spacing; never a substring, so H20 is not H200."""
    return "".join(_words(name))


def _unordered(name: str) -> frozenset[str]:
    return frozenset(_words(name))


class _CatalogEntry(NamedTuple):
    spec: GpuSpec
    edition: int


@functools.cache
def _table() -> dict[str, _CatalogEntry]:
    entries = {}
    with (paths.packaged("_data") / "gpus.csv").open(encoding="utf-8") as table:
        for row in csv.DictReader(table):
            cells = {key: cell for key, cell in row.items() if cell and key not in _OTHER_COLUMNS}
            spec = {key: x if key in _TEXT_COLUMNS else float(x) for key, x in cells.items()}
            entries[row["id"]] = _CatalogEntry(GpuSpec.from_dict(spec), int(row["edition"]))
    return entries


def _short_names(entry: _CatalogEntry) -> list[str]:
    gpu = entry.spec.id
    bare = [gpu.removeprefix("RTX")] if entry.edition > FIRST_EDITION else []
    return [*_SHORT_NAMES.get(gpu, gpu).split("|"), *bare]


@functools.cache
def _by_name() -> dict[object, _CatalogEntry]:
    """Each name's card, and the edition that gave it that name."""
    return {
        key(name): _CatalogEntry(entry.spec, _NAME_EDITIONS.get(name, entry.edition))
        for entry in _table().values()
        for name in [entry.spec.id, *entry.spec.device_names, *_short_names(entry)]
        for key in (_key, _unordered)
    }


@functools.lru_cache(maxsize=256)
def _listed(name: str) -> _CatalogEntry | None:
    return _by_name().get(_key(name)) or _by_name().get(_unordered(name))


def first_edition_gpus() -> list[GpuSpec]:
    return [entry.spec for entry in _table().values() if entry.edition == FIRST_EDITION]


def _path_of(gpu: str) -> Path:
    return paths.home() / "gpus" / f"{hashlib.sha256(_key(gpu).encode()).hexdigest()[:16]}.json"


def _read_stored(path: Path) -> _CatalogEntry:
    spec, edition = GpuSpec.from_file(path), read_figures(path).get(_EDITION_KEY)
    return _CatalogEntry(spec, edition if isinstance(edition, int) else FIRST_EDITION)


def _stored() -> list[_CatalogEntry]:
    return list(map(_read_stored, sorted((paths.home() / "gpus").glob("*.json"))))


def user_gpus() -> dict[str, GpuSpec]:
    """The specs that `save_gpu` has stored, by id."""
    return {entry.spec.id: entry.spec for entry in _stored()}


def _stored_as(name: str, stored: list[_CatalogEntry]) -> GpuSpec | None:
    """The one that has this id, or failing that this driver name."""
    key, specs = _key(name), [entry.spec for entry in stored]
    by_id = (spec for spec in specs if _key(spec.id) == key)
    by_driver = (spec for spec in specs if key in map(_key, spec.device_names))
    return next(by_id, None) or next(by_driver, None)


def _older_than(edition: int, stored: list[_CatalogEntry]) -> list[_CatalogEntry]:
    """The stored specs that had their names before that edition."""
    return [entry for entry in stored if entry.edition < edition]


def listed_gpus() -> dict[str, GpuSpec]:
    """The bundled table by id, without the cards and names that a stored spec had first."""
    try:
        stored = _stored()
    except QueryError:
        # A damaged spec is reported by the queries that may mean it, and must not stop the others.
        stored = []
    if not stored:
        return {gpu: entry.spec for gpu, entry in _table().items()}
    listed = {}
    for gpu, (spec, edition) in _table().items():
        if not _stored_as(gpu, _older_than(edition, stored)):
            names = tuple(
                name
                for name in spec.device_names
                if not _stored_as(name, _older_than(_NAME_EDITIONS.get(name, edition), stored))
            )
            same = names == spec.device_names
            listed[gpu] = spec if same else dataclasses.replace(spec, device_names=names)
    return listed


def find_gpu(name: str) -> GpuSpec | None:
    """The listed or stored GPU that has this id, driver name or short name, or None."""
    listed = _listed(name)
    if listed is None:
        return _stored_as(name, _stored())
    if listed.edition == FIRST_EDITION:
        return listed.spec
    stored = _stored()
    return (
        _stored_as(name, _older_than(listed.edition, stored))
        or _stored_as(listed.spec.id, _older_than(_table()[listed.spec.id].edition, stored))
        or listed.spec
    )


def _with_stated_memory(name: str) -> GpuSpec | None:
    """The card of a name such as "L40S 48GB" or "RTX 4090 48G", with that much memory."""
    if not (stated := _STATED_MEMORY.search(name)):
        return None
    gb, rest = int(stated[1]), name[: stated.start()] + name[stated.end() :]
    if sized := find_gpu(f"{rest} {gb}GB"):
        return sized
    board = find_gpu(rest)
    if not (board and board.mem_gb):
        return None
    if abs(gb / board.mem_gb - 1) <= _SAME_MEMORY:
        return board
    # Where an id states the size, another size is another board, with its own bandwidth. A GH200's
    # name states its CPU's memory, and an MI250's that of two GPUs.
    named_gb = {int(n) for each in board.device_names for n in _STATED_MEMORY.findall(each)}
    if _STATED_MEMORY.search(board.id) or named_gb - {board.mem_gb} or board.vendor != "nvidia":
        return None
    # The names say whether it is a GeForce, and must not be the driver's for the usual size.
    names = tuple(f"{each} ({gb}GB)" for each in board.device_names)
    return dataclasses.replace(board, id=f"{board.id}-{gb}GB", mem_gb=gb, device_names=names)


def identify(name: str) -> GpuSpec | None:
    """As `find_gpu`, and also a listed board's MIG slice, vGPU or other size of memory."""
    if spec := find_gpu(name):
        return spec
    part = partitions.find(name, find_gpu) or _with_stated_memory(name)
    # The collector stores a slice's measured figures under the same id.
    return part and (find_gpu(part.id) or part)


def check_id_is_free(spec: GpuSpec) -> None:
    """Refuse a spec whose id is another card's. Rows keep only the id, and would pass for its."""
    known = find_gpu(spec.id)
    if known is None or known == spec:
        return
    if known.id in listed_gpus():
        raise QueryError(f"{spec.id!r} already names the listed {known.id}. Choose another id.")
    ours, theirs = spec.to_dict(), known.to_dict()
    changes = [
        f"{name} is {theirs.get(name)} there and {ours.get(name)} here"
        for name in theirs | ours
        if name != "device_names" and ours.get(name) != theirs.get(name)
    ]
    raise QueryError(
        f"Another card already has the id {spec.id!r}: {'; '.join(changes)}. Give this one its "
        f"own id. If it is the same card with corrected figures, edit {_path_of(known.id)}."
    )


def save_gpu(spec: GpuSpec, *, replace: bool = False) -> None:
    """Store an unlisted GPU's spec, so that rows and queries can name it by its id.

    `replace` lets it take the place of a stored one that has its id and other figures.
    """
    path = _path_of(spec.id)
    if not (replace and path.exists()):
        check_id_is_free(spec)
    if spec.id in listed_gpus():
        return
    latest = max(entry.edition for entry in _by_name().values())
    edition = _read_stored(path).edition if path.exists() else latest
    with paths.atomic_write(path) as scratch:
        text = json.dumps(spec.to_dict() | {_EDITION_KEY: edition}, indent=1)
        scratch.write_text(text, encoding="utf-8")


def spec_advice(name: str) -> str:
    """How to describe an unlisted card, with a file to fill in."""
    blank = json.dumps({"id": name or "my-card", "compute_capability": "", **_BLANK_SPEC})
    return (
        "For an unlisted card, pass a GpuSpec, or fill this in from its datasheet, save it as "
        f"card.json and pass that path: {blank}"
    )


def resolve_gpu(gpu: object) -> GpuSpec:
    """The spec of a name, of a TOML or JSON file, or of a spec. An unknown name is an error."""
    if isinstance(gpu, GpuSpec):
        return gpu
    if not isinstance(gpu, str | os.PathLike):
        raise QueryError(f"gpu must be a name such as 'H100' or a GpuSpec, not {gpu!r}.")
    name = str(gpu)
    if name.lower().endswith((".toml", ".json")):
        return GpuSpec.from_file(Path(name))
    if spec := identify(name):
        return spec
    near = suggest(_key(name) or name, [*listed_gpus(), *user_gpus(), "A100", "H100", "H200"])
    hint = near if near.startswith("Did") else "`latpred gpus` lists the known ones."
    hint = partitions.advice(name, find_gpu) or hint
    raise QueryError(f"Unknown GPU {name!r}. {hint} {spec_advice(name)}")


def is_cpu(gpu: object) -> bool:
    return isinstance(gpu, str) and gpu.strip().lower() == CPU


def other_variants(name: str) -> list[str]:
    """The listed ids that a name could also have meant: A100's, or a card's other memory sizes."""
    chosen = find_gpu(name)
    if chosen is None:
        return []
    others = [other for other in listed_gpus() if other != chosen.id]
    sizes = [other for other in others if re.fullmatch(rf"{re.escape(chosen.id)}-\d+GB", other)]
    if _STATED_MEMORY.search(name):
        sizes = []
    if sizes or _key(name) in map(_key, [chosen.id, *chosen.device_names]):
        return sizes
    return [other for other in others if _unordered(name) <= _unordered(other)]
