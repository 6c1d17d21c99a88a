"""Standing in for packages that a server imports, and that the tested paths never call."""

import sys
from importlib.machinery import ModuleSpec, PathFinder


class _Name(type):
    """It may be named in annotations and inherited from. Calling it raises."""

    def __getattr__(cls, name):
        return _name(f"{cls.__name__}.{name}")

    def __call__(cls, *arguments, **keywords):
        raise NotImplementedError(f"{cls.__name__} is not installed for these tests")


def _name(qualified):
    if qualified.endswith("__"):
        raise AttributeError(qualified)
    return _Name(qualified, (), {})


class _Finder:
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path, target=None):
        is_ours = name in self._packages or name.partition(".")[0] in self._packages
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = lambda name: _name(f"{module.__name__}.{name}")


def stand_in_for(*names):
    """A package that is installed is left alone. A module of one is always replaced."""
    absent = {name for name in names if "." in name or not PathFinder.find_spec(name)}
    sys.meta_path.insert(0, _Finder(absent))
