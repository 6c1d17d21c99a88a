"""The emulator: the kernels' own source, run by the host with one greenlet per CUDA thread."""
