import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from support import gpu

_COMMON = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", derandomize=True, max_examples=25, **_COMMON)
settings.register_profile("long", max_examples=500, print_blob=True, **_COMMON)
settings.load_profile("quick")

# The tests set these themselves where they want them.
for _name in [name for name in os.environ if name.startswith("YALI_")]:
    if _name != "YALI_CACHE_DIR":
        del os.environ[_name]


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Otherwise every full collection walks all of torch and all the tests.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if reason := gpu.why_no_gpu():
            pytest.skip(reason)
        gpu.compile_ahead()


@pytest.fixture
def rare_collections():
    """The compiler frees almost nothing, so looking for its garbage only takes time."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000, 50, 100)
    yield
    gc.set_threshold(*usual)


@pytest.fixture(params=["cpu", pytest.param(0, id="gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the emulator, and again on the first GPU."""
    return request.param
