"""Running a user's own kernel on several ranks, for `yali_numba.lab`.

A `job` is one launch, with its arguments checked. `emulated` runs it on the host, and `on_gpus`
runs what `compiler` makes of it.
"""
