"""A model in a serving engine. From the smallest question to the largest:

step.py          the schedule of one step, from `rank`, `attention` and `feed_forward`
model.py         `predict_model`: that step's time, and with `memory` whether it fits
traffic.py       the latencies of requests under a steady load
predict.py       `predict_serving`, which gives those
plan.py          `plan_deployment`: the cheapest of the deployments that `search` tries
deployment.py    what all of them start from: a model, a layout, an `engine` and a `precision`
"""
