"""Timing and verifying calls: what `yali bench`, `yali tune` and the benchmarks share."""
