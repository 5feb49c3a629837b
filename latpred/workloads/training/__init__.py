"""One step of a training job, from a config alone. In the order that it is worked out:

recipe.py         what is trained and how, in one of the `frameworks`
layout.py         how it is spread over GPUs, and the rules that a layout must keep
blocks.py         a layer, the embedding and the head on one GPU, each recorded on a `tape`
                  by `attention`, `feed_forward`, `linear` and `pointwise`
stages.py         which of those each pipeline stage holds
data_parallel.py  what replicas exchange around each, and the `update` that ends a step
pipeline.py       the order of the passes, which gives the step's schedule
memory.py         the peak on the fullest GPU
timing.py         playing the schedule, with the fitted `constants`
predict.py        `predict_training`, which gives a `prediction`
plan.py           `plan_training`, over the counts of `scale` and the layouts of a `search`,
                  with the `ties` among them
"""
