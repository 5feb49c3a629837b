"""How a kernel is timed, inside a worker subprocess. Start with `harness`."""
