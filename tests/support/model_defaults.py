"""Write data/model_defaults.json from the config classes of the installed `transformers`.

Usage: python tests/support/model_defaults.py, after adding a family.
"""

import dataclasses
import json
import re
from pathlib import Path

import transformers

from latpred.architectures import families

ROOT = Path(__file__).resolve().parents[2]
# These have a default that their class sets after it is built.
SET_IN_CODE = {"gemma4": {"global_head_dim": 512}}


def config_class(family):
    names = [name for name in (f"{family}_text", family) if name in transformers.CONFIG_MAPPING]
    return transformers.CONFIG_MAPPING[names[0]] if names else None


def defaults(family, keys):
    """The defaults of the keys that latpred reads."""
    found = {field.name: field.default for field in dataclasses.fields(config_class(family))}
    kept = {key: value for key, value in found.items() if isinstance(value, int | str)}
    kept |= {key: x for key, x in found.items() if "drop" in key and isinstance(x, float) and x}
    return {key: kept[key] for key in sorted(keys & kept.keys())} | SET_IN_CODE.get(family, {})


def main():
    source = "".join(path.read_text() for path in (ROOT / "latpred/architectures").glob("*.py"))
    keys = set(re.findall(r'"(\w+)"', source)) - {"is_encoder_decoder", "dtype"}
    lines = [
        f" {json.dumps(family)}: {json.dumps(defaults(family, keys))}"
        for family in sorted(families.STYLES)
        if config_class(family)
    ]
    (ROOT / "data/model_defaults.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
