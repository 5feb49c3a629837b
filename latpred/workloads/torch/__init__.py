"""A training or inference step of a torch program. In the order that it is worked out:

hugging_face/  for `latpred step`, a `transformers` model and its inputs from a name or a config
predict.py     `predict_step`, `trace_step` and `predict_module`
traces.py      a trace for each class of `cards` that differs, as in its `attention_backends`
tracing/       running the program on meta tensors under some `settings`, which gives a `graph`
lowering.py    each call's kernels, or its `stand_ins`; `fusion` and `compiled` for torch.compile
most_flops.py  how much an operator that has neither could compute
step.py        the schedule and the peak memory, with the `optimizers`
summary.py     pricing and playing it, which gives a `prediction` with `advice`
fit_advice.py  what would make it fit, from `variants` of the step
"""
