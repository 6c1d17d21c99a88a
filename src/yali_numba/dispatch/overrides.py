"""Settings that the user has fixed, by argument or by environment variable."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from .plan import NCCL
from .table import parse_value

VARIABLES = {
    "kernel": "YALI_KERNEL_MODE",
    "lanes": "YALI_DEV_LANES",
    "ctas_per_lane": "YALI_DEV_CTAS_PER_LANE",
    "slot_bytes": "YALI_DEV_SLOT_BYTES",
}


class Override(NamedTuple):
    value: Any
    source: str  # the argument or variable, for messages

    def __str__(self) -> str:
        return f"{self.source}={self.value}"


def _parse(given: Mapping[str, object], sources: Mapping[str, str]) -> dict[str, Override]:
    overrides = {}
    for setting, value in given.items():
        if value is None or (isinstance(value, str) and value.strip().lower() in ("", "auto")):
            continue
        source = sources.get(setting, setting)
        key = "use" if setting == "kernel" else setting
        overrides[setting] = Override(parse_value(key, value, source), source)
    return overrides


def from_arguments(**given: object) -> dict[str, Override]:
    if given.get("kernel") == NCCL:  # Its plans hold 0 for the settings that it lacks.
        given = {setting: value for setting, value in given.items() if value}
    return _parse(given, {})


def from_environment() -> dict[str, Override]:
    return _parse({setting: os.environ.get(name) for setting, name in VARIABLES.items()}, VARIABLES)
