"""The library's logger, and the variables that make it speak."""

import logging
import os

logger = logging.getLogger("yali_numba")
OFF = ("0", "false", "no", "off")


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", *OFF)


def switched_on(variable: str) -> bool:
    """Whether a variable asks for output. If so, see that the output gets somewhere."""
    if not is_set(variable):
        return False
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("yali: %(message)s"))
        logger.addHandler(handler)
    return True


def log_kernel_time(rank: int, launch: object, kernel: str, microseconds: float) -> None:
    logger.info("rank %d: %s: %s took %.1f us", rank, launch, kernel, microseconds)
