"""Making sure that a server still has every name that a plugin needs, before any is used."""

import inspect
from collections.abc import Mapping
from importlib.metadata import version
from pkgutil import resolve_name
from typing import NamedTuple


class Server(NamedTuple):
    name: str
    variable: str
    versions: str  # those that are known to work

    @property
    def version(self) -> str:
        return version(self.name.lower())

    def require(self, hooks: Mapping[str, str]) -> None:
        """`hooks` gives each "module:name" with the parameters that it must begin with."""
        if moved := [each for each in map(_trouble, hooks, hooks.values()) if each]:
            raise RuntimeError(
                f"{self.variable} cannot serve {self.name} {self.version}: {'; '.join(moved)}. "
                f"Install {self.name} {self.versions}, or unset {self.variable}"
            )


def _trouble(target: str, parameters: str) -> str:
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError) as error:
        return f"{target} is missing ({error})"
    wanted = parameters.split()
    if wanted and list(inspect.signature(found).parameters)[: len(wanted)] != wanted:
        return f"{target} no longer takes ({', '.join(wanted)})"
    return ""
