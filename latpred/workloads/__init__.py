"""From kernels to whole models: a folder for each kind of work, which lowers it to a schedule."""
