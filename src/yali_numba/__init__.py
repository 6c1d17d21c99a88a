"""GPU all-reduce with every kernel in pure Python."""

from ._version import __version__
from .comm import Comm
from .dispatch.plan import Plan
from .errors import CommClosed, CommTimeout, RankMismatch, YaliError

__all__ = ["Comm", "CommClosed", "CommTimeout", "Plan", "RankMismatch", "YaliError", "__version__"]
