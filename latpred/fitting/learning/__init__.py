"""Learning a user's own op from a table of timings. Start at `command.py`.

timings     any kind of input, as one table with a time in each row
fields      which columns are the op's fields
definition  the op with its rows, checked
work        the user's formulas for FLOPs and bytes, traced so that they can be stored
formulas    the analytic time: one that is borrowed from an op, or a sum of power laws
fit         its constants and its trees
validation  its errors on what was held out, and so its interval
"""
