"""Ops that a user has taught latpred from a table of timings. `fitting/learning` makes them.

own_op     its fields and its work, as data
estimator  its kernel model for one GPU, and what its table leaves in doubt
storage    its folder in LATPRED_HOME: finding, listing, saving and removing
answering  one query, or columns of them; and measuring a miss
tables     their rows in a table of queries, among those of other ops

They are not in the registry of ops, so their names and fields cannot disturb the store or training.
"""
