"""Every figure and plot in docs/performance.md. `python -m benchmarks --help` says how."""
