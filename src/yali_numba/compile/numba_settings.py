"""The user's settings for Numba, which must not reach our kernels.

Numba takes them from variables, a file and the program itself, and holds them process-wide.
One turns optimisation off, and another replaces the compiler with a simulator.
"""

import os
import sys
from importlib.util import module_from_spec
from types import ModuleType

_FILE = ".numba_config.yaml"  # in the current directory
_MODULES = "numba.core.config", "numba.cuda.core.config"
_SET_AT_IMPORT = "CUDA_DEFAULT_PTX_CC"  # by numba-cuda; harmless, as we name the architecture


def are_changed() -> bool:
    if os.environ.keys() - variables_without().keys() or os.path.exists(_FILE):
        return True
    return any(_differs_from_new(sys.modules[name]) for name in _MODULES if name in sys.modules)


def variables_without() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}


def _differs_from_new(config: ModuleType) -> bool:
    assert config.__spec__ is not None and config.__spec__.loader is not None
    config.__spec__.loader.exec_module(new := module_from_spec(config.__spec__))
    settings = [name for name in vars(new) if name.isupper() and name != _SET_AT_IMPORT]
    return any(getattr(config, name, None) != getattr(new, name) for name in settings)
