"""Draw the pictures of this folder again: python docs/images/make.py [EVALUATION_DIR]

The sweep's dots need Vidur's files, which are fetched if they are not cached. evaluation.png needs
the --out folder of `latpred evaluate`, and is left as it is without one.
"""

import sys
from pathlib import Path

import pandas as pd
from PIL import Image

import latpred
from latpred import plotting, sources
from latpred.readers import vidur

HERE = Path(__file__).parent
UP_PROJ = {"N": 28672, "K": 8192}


def save(figure, name):
    path = HERE / f"{name}.png"
    plotting.save(figure, path)
    # A palette makes the file a third of the size.
    with Image.open(path) as image:
        small = image.convert("RGB").quantize(256, Image.Quantize.FASTOCTREE)
    small.save(path, optimize=True)
    print(f"{path}: {path.stat().st_size // 1024} KB")


def sweep(predictor):
    fetched = sources.fetch(only=["vidur"])
    if fetched.unreachable:
        sys.exit(fetched.unreachable["vidur"])
    tables = [
        vidur.read(pd.read_csv(file.local), gpu).frame
        for folder, gpu in (("a40", "A40"), ("h100", "H100"))
        for file in fetched.files
        if file.path.endswith(f"{folder}/meta-llama/Llama-2-70b-hf/mlp.csv")
    ]
    rows = pd.concat(tables, ignore_index=True)
    return plotting.plot_sweep(
        "gemm",
        M=sorted({(steps << shift) // 4 for shift in range(15) for steps in (4, 5, 6, 7)}),
        **UP_PROJ,
        gpu=["A40", "H100", "MI210"],
        dtype="fp16",
        measurements=rows[rows["M"].isin([2**power for power in range(13)])],
        predictor=predictor,
    )


def roofline(predictor):
    heads = {"op": "attention", "n_heads": 64, "kv_heads": 8, "head_dim": 128, "kv_len": 4096}
    kernels = [
        *({"name": f"MLP GEMM, M={m}", "op": "gemm", "M": m, **UP_PROJ} for m in (2, 64, 4096)),
        {"name": "MLP GEMM, M=4096, fp8", "op": "gemm", "M": 4096, **UP_PROJ, "dtype": "fp8"},
        {"name": "attention, decode", **heads, "bs": 32, "seq": 1},
        {"name": "attention, prefill", **heads, "bs": 1, "seq": 4096},
        {"name": "RMS norm, 4096 rows", "op": "rms_norm", "rows": 4096, "hidden": 8192},
    ]
    return plotting.plot_roofline(pd.DataFrame(kernels), gpu="H100", predictor=predictor)


def model(predictor):
    run = {"phase": "decode", "bs": 32, "seq": 8192, "tp": 4, "predictor": predictor}
    gpus = ["A100-80GB", "H100", "H200", "MI300X", "B200"]
    return plotting.plot_models([latpred.predict_model("llama70b", gpu=gpu, **run) for gpu in gpus])


def main():
    predictor = latpred.load(use_measurements=False)
    for draw in (model, roofline, sweep):
        save(draw(predictor), draw.__name__)
    for folder in sys.argv[1:2]:
        rows = pd.read_parquet(Path(folder) / "predictions.parquet")
        save(plotting.plot_evaluation(rows), "evaluation")


if __name__ == "__main__":
    main()
