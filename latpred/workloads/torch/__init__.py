"""A training or inference step of a torch module. In the order that it is worked out:

predict.py     `predict_step`, `trace_step` and `predict_module`
tracing/       running the module on meta tensors, which gives a `graph`
lowering.py    each call's kernels; `fusion` and `compiled` do that for torch.compile
step.py        the schedule and the peak memory, with the `optimizers`
summary.py     pricing and playing it, which gives a `prediction` with `advice`
"""
