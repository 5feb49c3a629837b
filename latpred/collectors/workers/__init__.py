"""Where kernels run.

`runner` hands queries to a worker for each device, which is `local` or on a Ray `cluster`. Either
kind starts a subprocess (`process`), and that subprocess runs `serve`.
"""
