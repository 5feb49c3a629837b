"""Our own Triton kernels. Each module has the kernel, its tile `configs` and a `launch`."""
