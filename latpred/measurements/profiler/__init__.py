"""A PyTorch profiler (Kineto) trace and its kernels' names, for readers and collectors alike."""
