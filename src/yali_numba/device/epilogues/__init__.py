"""What a kernel that works by rows does with each row of the new residual.

A kernel is given two of these modules, as `variant.norm` and `variant.quantiser`. The kernel calls
the first, which hands the row on to the second where the call asks for a narrower output.
"""
