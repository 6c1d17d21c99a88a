"""The kernels, and what the host must know to launch them.

`layout`, `variant` and `signature` are plain Python. Every other module is device code and imports
Numba, so the host imports those only in order to compile them.
"""
