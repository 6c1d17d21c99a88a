"""The GPU runtime: driver calls, memory, compiled kernels and launches."""
