"""AMD's profiler, rocprofv3."""
