"""A Comm's options and devices: checking them, and filling them in from variables."""

import math
import numbers
import os
from typing import Any, NamedTuple

from ..buffers.arrays import CPU
from ..protocol.layout import MAX_RANKS
from ..util.log import OFF

TRANSPORTS = ("auto", "peer", "host")
_ON = ("1", "true", "yes", "on")


class Options(NamedTuple):
    timeout: float
    transport: str
    tuning: str | os.PathLike[str] | None
    seed: int | None
    exact: bool | None = None


def check_options(options: Options) -> Options:
    """Those that were left at their defaults follow their variables."""
    timeout, transport, tuning, seed, exact = options
    if transport not in TRANSPORTS:
        raise ValueError(f"unknown transport {transport!r}; use {', '.join(TRANSPORTS)}")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    if exact not in (None, False, True):
        raise TypeError(f"exact must be True, False or None, not {exact!r}")
    if transport == "auto":
        transport = _word_in("YALI_TRANSPORT", TRANSPORTS) or "auto"
    if tuning is None:
        tuning = os.environ.get("YALI_TUNING") or None
    if exact is None:
        exact = _word_in("YALI_EXACT", _ON + OFF) not in OFF
    return Options(check_timeout(timeout), transport, tuning, seed, bool(exact))


def _word_in(variable: str, words: tuple[str, ...]) -> str:
    word = os.environ.get(variable, "").strip().lower()
    if word and word not in words:
        raise ValueError(f"{variable} is {word[:40]!r}; use one of {', '.join(words)}, or unset it")
    return word


def check_timeout(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    try:
        seconds = float(timeout)
    except OverflowError:
        raise ValueError("timeout is beyond a float's range; 1e9 seconds is 30 years") from None
    if not 0 < seconds < math.inf:
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout!r}")
    return seconds


def parse_device(device: Any) -> int:
    """A GPU's index, from an integer, "cuda:1" or a torch.device; or CPU."""
    if isinstance(device, numbers.Integral) and not isinstance(device, bool) and int(device) >= 0:
        return int(device)
    kind, _, index = str(device).lower().partition(":")
    if kind == "cpu":
        return CPU
    if kind == "cuda" and index.isdecimal():
        return int(index)
    error = ValueError if isinstance(device, str | int) else TypeError
    raise error(f'{device!r} is not a device; give a GPU\'s index, or "cpu" for the emulator')


def check_devices(devices: Any) -> list[Any]:
    if isinstance(devices, str | bytes) or not hasattr(devices, "__iter__"):
        raise TypeError(
            f'devices must list one device per rank, like [0, 1] or ["cpu"] * 2, not {devices!r}'
        )
    given = list(devices)
    parsed = [parse_device(device) for device in given]
    if not 1 <= len(parsed) <= MAX_RANKS:
        raise ValueError(f"devices lists {len(parsed)} ranks; a machine holds 1 to {MAX_RANKS}")
    if CPU in parsed and set(parsed) != {CPU}:
        raise ValueError('devices mixes GPUs with "cpu"; use one kind for all ranks')
    return given
