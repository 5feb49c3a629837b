"""`latpred train`. In the order that it runs:

command.py          gathers the rows, and sets `holdouts` aside
kernel_groups.py    which rows each kernel model learns from
kernel_models.py    fits them side by side
levels.py           fits one: its `constants`, and then its trees by `boosting`
intervals.py        sizes its intervals on held-out rows
"""
