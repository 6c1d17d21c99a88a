"""The checker: the emulator, with the GPU's memory model kept beside it.

`order` says what happens before what, and `shadow` remembers who touched each byte. `scheduler` and
`primitives` feed both through `model`. A `harness` runs the kernels on all that, and `mutants` and
`scenarios` show that it can fail. docs/memory-model.md has the rules.
"""
