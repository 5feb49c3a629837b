"""Learning from measurements: training a model, evaluating it, and calibrating it to a GPU."""
