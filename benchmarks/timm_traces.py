"""Choose a sample of timm's published steps and trace it, for vision_steps.py.

Only tracing needs timm (`pip install --no-deps timm`), and it downloads no weights.
"""

import gzip
import json
import pickle
import sys
import warnings
import zlib
from typing import NamedTuple
from unittest import mock

import pandas as pd

import latpred
from latpred.core.catalog import resolve_gpu

# A module of timm gives this many models, and one more for each so many that it has.
LEAST_MODELS, MODELS_FOR_ONE_MORE = 2, 25
# Modules whose models are built of the same blocks. Any other is a family of its own.
TWINS = {
    "byobnet": "byoanet",
    "convnext": "inception_next mambaout",
    "efficientformer": "efficientformer_v2 swiftformer",
    "efficientnet": "mobilenetv3 mobilenetv5 hardcorenas rexnet",
    "ghostnet": "repghost",
    "hiera": "hieradet_sam2",
    "inception_v3": "inception_v4 inception_resnet_v2",
    "levit": "efficientvit_msra",
    "nasnet": "pnasnet",
    "resnet": "resnetv2 senet res2net resnest sknet tresnet",
    "vision_transformer": """deit beit eva naflexvit vision_transformer_hybrid
        vision_transformer_relpos vision_transformer_sam""",
    "vovnet": "hgnet",
    "xception": "xception_aligned",
}
FAMILY_OF = {twin: family for family, twins in TWINS.items() for twin in twins.split()}
# These modules' models can fold their branches and batch norms for inference. The rows do not say
# whether they did, but only those of this release of torch are fast enough to have.
FOLDING = "byobnet efficientvit_msra fastvit ghostnet levit nextvit repghost repvit shvit tiny_vit"
FOLDED_IN_TORCH = 2.9
TORCHVISION_MODULES = """ops ops.misc transforms transforms.functional datasets models
    models.feature_extraction"""


class Trace(NamedTuple):
    """What decides a step's calls."""

    model: str
    train: bool
    channels_last: bool
    bs: int
    side: int
    folded: bool

    @classmethod
    def of(cls, row):
        return cls(*(getattr(row, name) for name in cls._fields))

    def path(self, cache):
        return cache / f"{'-'.join(map(str, self))}.pickle.gz"


def import_timm():
    """timm imports torchvision, of which its models use nothing."""
    for name in ("torchvision", *(f"torchvision.{x}" for x in TORCHVISION_MODULES.split())):
        sys.modules[name] = mock.MagicMock()
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    try:
        import timm.utils
    except ImportError as error:
        raise latpred.LatpredError("Tracing needs timm: pip install --no-deps timm") from error
    return timm


def lot(*names):
    """A random number that depends on nothing but the names."""
    return zlib.crc32(" ".join(map(str, names)).encode())


def modules_of_models(cache):
    path = cache / "modules.json"
    if not path.exists():
        timm = import_timm()
        modules = timm.list_modules()
        path.write_text(json.dumps({x: m for m in modules for x in timm.list_models(module=m)}))
    return json.loads(path.read_text())


def has_fast_norm(model, cache):
    """Whether `--fast-norm` changes the model: it keeps timm's own norms out of fp32."""
    path = cache / f"{model}.json"
    if not path.exists():
        import torch

        with torch.device("meta"):
            layers = import_timm().create_model(model).modules()
        path.write_text(json.dumps(any(hasattr(layer, "_fast_norm") for layer in layers)))
    return json.loads(path.read_text())


def sample(runs, cache):
    """The rows of a few models of every module, each model at one image size."""
    runs = runs.assign(module=runs["model"].map(modules_of_models(cache))).dropna()
    chosen = []
    for _, rows in runs.groupby("module"):
        models = sorted(set(rows["model"]), key=lot)
        for model in models[: LEAST_MODELS + len(models) // MODELS_FOR_ONE_MORE]:
            own = rows[rows["model"] == model]
            # Training was timed at fewer sizes than inference.
            sides = (own[own["train"]] if own["train"].any() else own)["side"]
            chosen.append(own[own["side"] == min(sides, key=lambda side: lot(model, side))])
    rows = pd.concat(chosen, ignore_index=True)
    folded = rows["module"].isin(FOLDING.split()) & (rows["torch"] == FOLDED_IN_TORCH)
    return rows.assign(family=rows["module"].replace(FAMILY_OF), folded=folded)


def traced(step):
    """As timm's benchmark.py runs it."""
    import torch

    timm = import_timm()
    # The training rows are from torch 1.12, which had no fused attention.
    timm.layers.set_fused_attn(not step.train)
    layout = torch.channels_last if step.channels_last else torch.contiguous_format
    with torch.device("meta"):
        model = timm.create_model(step.model)
        if step.folded:
            model = timm.utils.reparameterize_model(model, inplace=True)
        model = model.to(memory_format=layout)
        images = torch.empty(step.bs, 3, step.side, step.side, memory_format=layout)

    def loss(output):
        logits = output[0] if isinstance(output, tuple) else output
        labels = torch.zeros(step.bs, dtype=torch.long, device="meta")
        return torch.nn.functional.cross_entropy(logits, labels)

    return latpred.trace_step(
        model, images, train=step.train, autocast="fp16", loss=loss if step.train else None
    )


def graph_of(step, cache):
    """The step's calls, the same on both cards, or else the reason why it does not trace."""
    path = step.path(cache)
    if not path.exists():
        try:
            with warnings.catch_warnings(action="ignore"):
                found = traced(step)._traces.on(resolve_gpu("RTX4090")).graph
        except Exception as error:  # a model's own code may raise anything on meta tensors
            if isinstance(error.__cause__, ImportError):
                raise
            found = f"{type(error).__name__}: {error}"
        path.write_bytes(gzip.compress(pickle.dumps(found), compresslevel=1))
    return pickle.loads(gzip.decompress(path.read_bytes()))
