"""Answering a query. Start at `predictor.py`, which has the steps of one prediction in order.

query_table   the same steps for a whole table
user_data     the user's stored measurements and calibrations
selector      which estimator answers a query
estimator     a kernel model, set up for one GPU, dtype and backend
notes         what to distrust about an answer
miss_policy   what happens to a query that is not answered well enough
explanation   why an answer is what it is
configs/      ranking a kernel's configurations, and pruning Triton's autotuner
learned/      the ops that a user has taught it
model/        the trained model: its files, formulas and trees
calibration/  correcting the model from a GPU's own measurements
fast/         compiled code and shortcuts, which change no answer
"""
