"""GPU all-reduce with every kernel in pure Python."""

from typing import TYPE_CHECKING, Any

from ._version import __version__
from .dispatch.plan import Plan
from .errors import CommClosed, CommTimeout, RankMismatch, YaliError

if TYPE_CHECKING:
    from .comm import Comm

__all__ = ["Comm", "CommClosed", "CommTimeout", "Plan", "RankMismatch", "YaliError", "__version__"]


def __getattr__(name: str) -> Any:
    # Every `import torch` imports this package for its entry point, and must not pay for the rest.
    if name != "Comm":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .comm import Comm

    globals()[name] = Comm
    return Comm


def __dir__() -> list[str]:
    return __all__
