"""The PyTorch profiler's traces, for importing and for replay."""
