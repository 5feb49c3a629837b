"""The configs of well-known models, so that a name is enough."""

from __future__ import annotations

from typing import Any

_COLUMNS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)
# A name, then the published names that it stands for.
_FIGURES = {
    "llama8b Llama-3.1-8B Llama-3-8B": ("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072),
    "llama70b Llama-3.1-70B Llama-3-70B Llama-3.3-70B": (
        *("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072),
    ),
    "llama405b Llama-3.1-405B": ("llama", 126, 16384, 128, 8, 128, 53248, 128256, 131072),
    "llama2-7b llama7b": ("llama", 32, 4096, 32, 32, 128, 11008, 32000, 4096),
    "llama2-13b llama13b": ("llama", 40, 5120, 40, 40, 128, 13824, 32000, 4096),
    "llama2-70b": ("llama", 80, 8192, 64, 8, 128, 28672, 32000, 4096),
    "codellama34b": ("llama", 48, 8192, 64, 8, 128, 22016, 32000, 16384),
    "internlm20b": ("internlm", 60, 5120, 40, 40, 128, 13824, 103168, 4096),
    "qwen1-72b Qwen-72B Qwen1.5-72B": ("qwen2", 80, 8192, 64, 64, 128, 24576, 152064, 32768),
    "qwen72b Qwen2.5-72B Qwen2-72B": ("qwen2", 80, 8192, 64, 8, 128, 29568, 152064, 131072),
    "qwen3-4b": ("qwen3", 36, 2560, 32, 8, 128, 9728, 151936, 40960),
    "qwen3-8b": ("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960),
    "qwen3-32b": ("qwen3", 64, 5120, 64, 8, 128, 25600, 151936, 40960),
    "qwen3-30b-a3b qwen3-30b": ("qwen3_moe", 48, 2048, 32, 4, 128, 768, 151936, 40960),
    "qwen3-235b-a22b qwen3-235b": ("qwen3_moe", 94, 4096, 64, 4, 128, 1536, 151936, 40960),
    "mixtral-8x7b mixtral": ("mixtral", 32, 4096, 32, 8, 128, 14336, 32000, 32768),
    "gpt-oss-120b": ("gpt_oss", 36, 2880, 64, 8, 64, 2880, 201088, 131072),
    "gpt-oss-20b": ("gpt_oss", 24, 2880, 64, 8, 64, 2880, 201088, 131072),
    "deepseek-v3 DeepSeek-R1 DeepSeek-V3.1": (
        *("deepseek_v3", 61, 7168, 128, 128, 64, 18432, 129280, 163840),
    ),
    "deepseek-v3.2": ("deepseek_v32", 61, 7168, 128, 128, 64, 18432, 129280, 163840),
    "kimi-k2": ("deepseek_v3", 61, 7168, 64, 64, 64, 18432, 163840, 131072),
    "kimi-k2.5 Kimi-K2.6": ("deepseek_v3", 61, 7168, 64, 64, 64, 18432, 163840, 262144),
    "glm-5 GLM-5.1": ("glm_moe_dsa", 78, 6144, 64, 64, 64, 12288, 154880, 202752),
    "qwen3.5-27b": ("qwen3_5", 64, 5120, 24, 4, 256, 17408, 248320, 262144),
    "qwen3.5-35b-a3b qwen3.5-35b": ("qwen3_5_moe", 40, 2048, 16, 2, 256, 512, 248320, 262144),
    "qwen3.5-122b-a10b qwen3.5-122b": ("qwen3_5_moe", 48, 3072, 32, 2, 256, 1024, 248320, 262144),
    "qwen3.5-397b-a17b qwen3.5-397b": ("qwen3_5_moe", 60, 4096, 32, 2, 256, 1024, 248320, 262144),
    "minimax-m2.5 MiniMax-M2 MiniMax-M2.7": (
        "minimax_m2",
        62,
        3072,
        48,
        8,
        128,
        1536,
        200064,
        196608,
    ),
    "phi2": ("phi", 32, 2560, 32, 32, 80, 10240, 51200, 2048),
    "opt-6.7b": ("opt", 32, 4096, 32, 32, 128, 16384, 50272, 2048),
    "opt-30b": ("opt", 48, 7168, 56, 56, 128, 28672, 50272, 2048),
    "gpt2-large": ("gpt2", 36, 1280, 20, 20, 64, 5120, 50257, 1024),
    "bert-large": ("bert", 24, 1024, 16, 16, 64, 4096, 30522, 512),
}

_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_MXFP4_EXPERTS = {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn"]}
_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "config_groups": {"experts": {"weights": {"num_bits": 4, "type": "int", "group_size": 32}}},
    "ignore": ["self_attn", "shared_experts", "layers.0"],
}
_MTP_LAYER = {"num_nextn_predict_layers": 1}


def _experts(count: int, top_k: int, inter: int, shared: int = 0) -> dict[str, Any]:
    return {
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": inter,
        "shared_expert_intermediate_size": shared,
    }


_KIMI = _experts(384, 8, 2048, shared=2048) | {"first_k_dense_replace": 1}
_QWEN3_5 = _MTP_LAYER | {"linear_num_value_heads": 64}
# What differs from the defaults of each family, which are mostly those of its flagship.
_EXTRAS: dict[str, dict[str, Any]] = {
    "qwen3-4b": {"tie_word_embeddings": True},
    "qwen3-30b-a3b": _experts(128, 8, 768),
    "qwen3-235b-a22b": _experts(128, 8, 1536),
    "mixtral-8x7b": _experts(8, 2, 14336),
    "minimax-m2.5": _experts(256, 8, 1536) | _BLOCK_FP8 | _MTP_LAYER,
    "gpt-oss-120b": _experts(128, 4, 2880) | {"quantization_config": _MXFP4_EXPERTS},
    "gpt-oss-20b": _experts(32, 4, 2880) | {"quantization_config": _MXFP4_EXPERTS},
    "deepseek-v3": _BLOCK_FP8 | _MTP_LAYER,
    "deepseek-v3.2": _BLOCK_FP8 | _MTP_LAYER,
    "kimi-k2": _KIMI | _BLOCK_FP8,
    "kimi-k2.5": _KIMI | {"quantization_config": _INT4_EXPERTS},
    "glm-5": _MTP_LAYER,
    "qwen3.5-27b": _MTP_LAYER | {"linear_num_value_heads": 48},
    "qwen3.5-35b-a3b": _experts(256, 8, 512, shared=512) | _MTP_LAYER,
    "qwen3.5-122b-a10b": _experts(256, 8, 1024, shared=1024) | _QWEN3_5,
    "qwen3.5-397b-a17b": _experts(512, 10, 1024, shared=1024) | _QWEN3_5,
}

SPELLINGS = {names.split()[0]: names.split() for names in _FIGURES}
CONFIGS = {
    name: dict(zip(_COLUMNS, row, strict=True)) | _EXTRAS.get(name, {})
    for name, row in zip(SPELLINGS, _FIGURES.values(), strict=True)
}
