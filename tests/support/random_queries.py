"""Seeded tables of plausible queries, for the property tests."""

import numpy as np
import pandas as pd


def random_queries(op, count, seed, gpus):
    rng = np.random.default_rng(seed)

    def sizes(low, high, step=1):
        drawn = np.exp(rng.uniform(np.log(low), np.log(high), count))
        return np.maximum(drawn // step, 1).astype(int) * step

    seq = np.where(rng.random(count) < 0.5, 1, sizes(2, 16384))
    kv_heads = 2 ** rng.integers(0, 4, count)
    rowwise = {"rows": sizes(1, 1e5), "hidden": sizes(128, 16384, 64)}
    shapes = {
        "gemm": {"M": sizes(1, 65536), "N": sizes(128, 65536, 64), "K": sizes(128, 32768, 64)},
        "bmm": {"bs": sizes(1, 256), **{name: sizes(64, 4096, 8) for name in "MNK"}},
        "attention": {
            "bs": sizes(1, 128),
            "seq": seq,
            "kv_len": np.where(seq == 1, sizes(16, 65536), seq),
            "n_heads": kv_heads * 2 ** rng.integers(0, 4, count),
            "kv_heads": kv_heads,
            "head_dim": rng.choice([64, 128], count),
        },
        **dict.fromkeys(["layer_norm", "rms_norm", "softmax", "log_softmax", "reduction"], rowwise),
        "moe": {
            "tokens": sizes(1, 16384),
            "hidden": sizes(1024, 8192, 128),
            "inter": sizes(512, 8192, 128),
            "experts": rng.choice([8, 64, 128], count),
            "top_k": rng.choice([2, 4], count),
        },
        "all_reduce": {"numel": sizes(1e3, 1e9), "gpus": rng.choice([2, 4], count)},
    }
    numel, side = sizes(1e3, 1e9), sizes(7, 128)
    image = {"bs": sizes(1, 128), "height": side, "width": side}
    heads = {name: shapes["attention"][name] for name in ("bs", "seq", "n_heads")}
    shapes |= {
        "grouped_gemm": shapes["gemm"] | {"groups": rng.choice([8, 64], count)},
        "mla": heads | {"kv_len": shapes["attention"]["kv_len"]},
        "linear_attention": heads | {"head_dim": 128},
        "conv2d": image
        | {
            "c_in": sizes(16, 1024, 8),
            "c_out": sizes(16, 1024, 8),
            "kernel_size": rng.choice([1, 3], count),
        },
        "batch_norm": image | {"channels": sizes(16, 1024, 8)},
        "elementwise": {"numel": numel, "bytes_in": 4 * numel, "bytes_out": 2 * numel},
        "optimizer": {"numel": numel, "tensors": sizes(1, 300)},
        **dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all"], shapes["all_reduce"]),
    }
    shapes |= {
        "conv": shapes["conv2d"]
        | {"dims": 3, "depth": 8, "transposed": shapes["conv2d"]["bs"] < 9},
        "pool": shapes["batch_norm"] | {"kernel_size": 3, "stride": 2},
        "instance_norm": shapes["batch_norm"],
        "group_norm": shapes["batch_norm"] | {"groups": 8},
        "embedding_bag": rowwise | {"bs": image["bs"] * 16, "seq": side},
        "recurrent": {"bs": image["bs"], "seq": side, "hidden": rowwise["hidden"] // 4},
    }
    shape = shapes.get(op, {"numel": sizes(1e3, 1e9)})
    chosen = [gpus[at] for at in rng.integers(0, len(gpus), count)]
    return pd.DataFrame({"op": op, "gpu": chosen, **shape})
