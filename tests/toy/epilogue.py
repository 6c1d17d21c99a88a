"""A norm that divides by nothing: each row of the new residual is only multiplied by the weight."""

from numpy import float32

from yali_numba.device import ptx
from yali_numba.device.epilogues.norm import read_weights as read_weights
from yali_numba.device.epilogues.norm import write_output
from yali_numba.device.rows import write_residual


@ptx.device
def accumulate(variant, call, offset, residuals):
    """It needs nothing of the whole row."""


@ptx.device
def normalise(variant, call, row, offset, residuals, weights):
    write_residual(variant, call, row, offset, residuals)
    write_output(variant, call, row, offset, residuals, weights, float32(1))


normalise_last = normalise
