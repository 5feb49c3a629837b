"""Op lists of served models, which need no trained model."""

from latpred.architectures.builtin import load_architecture
from latpred.core.catalog import resolve_gpu
from latpred.schedule.launches import count_kernels
from latpred.workloads.serving.deployment import Batch, Layout, deploy
from latpred.workloads.serving.engine import EngineConfig
from latpred.workloads.serving.step import Step

TINY = {
    "model_type": "llama",
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "vocab_size": 1000,
}
TINY_MOE = TINY | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
DECODE = Batch(decodes=3, context=2000)
PREFILL = Batch(prefills=3, chunk=2000)


class WeighedStep(Step):
    kernels = property(lambda self: count_kernels(self.schedule))
    weight_bytes = property(lambda self: max(self.held, key=sum).weight_bytes)
    kv_bytes = property(lambda self: max(self.held, key=sum).cache_bytes)


def step(config, batch=DECODE, *, dtype="bf16", gpu="B200", backend=None, **layout):
    model = load_architecture(config)
    engine = EngineConfig(dtype=dtype, backend=backend)
    return WeighedStep(deploy(model, resolve_gpu(gpu), engine, Layout(**layout)), batch)


def calls(walked, op, *fields):
    counts = {}
    for kernel, count in walked.kernels.items():
        if kernel.op == op:
            key = tuple(dict(kernel.shape)[field] for field in fields)
            counts[key] = counts.get(key, 0) + count
    return counts


def names(walked):
    counts = {}
    for kernel, count in walked.kernels.items():
        counts[kernel.name] = counts.get(kernel.name, 0) + count
    return counts


def shape_of(walked, name):
    (kernel,) = (kernel for kernel in walked.kernels if kernel.name == name)
    return dict(kernel.shape)
