from ..kernels import *  # noqa
