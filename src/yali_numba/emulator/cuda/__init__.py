"""The emulator's twin of `numba.cuda`.

`threads` has the names that the shipped kernels use. For users' kernels, `names` has all, over
`arrays`, `atomics`, `memory` and `warps`. `scalars`, `library` and `merges` give each value Numba's
type. `binding` puts all that in the place of Numba's, and `running` runs the result.
"""
