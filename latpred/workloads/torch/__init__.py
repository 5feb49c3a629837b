"""A whole training or inference step of a torch module: its time, wall time and memory."""
