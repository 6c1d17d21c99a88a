"""A shipped kernel spares the compiler, and one that cannot be used gives way to it."""

import pickle
import shutil
import sys

import numpy as np
import pytest

import yali_numba as yali
from yali_numba.compile import cache, compiler
from yali_numba.dispatch.table import shipped_tables

from support import cli
from support.gpu import needs_compiler
from support.timed_standin import timed_stand_in

pytestmark = needs_compiler
REAL = {name: getattr(cache, name) for name in ("shipped", "cubin_for")}


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """What was compiled, into the cubins that the driver's stand-in loads."""
    made = []
    monkeypatch.setenv("YALI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(cache, "usable_processors", lambda: 1)
    monkeypatch.setattr(compiler, "build", lambda *key: made.append(key) or pickle.dumps(key[0]))
    return made


@pytest.fixture
def ship(builds, monkeypatch):
    """Ships kernels as `make dist` does, and leaves the cache empty."""
    from scripts import ship_kernels

    def ship(arch="90", cuda=13, **options):
        monkeypatch.setattr(ship_kernels.nvjitlink, "version", lambda: (cuda, 0))
        ship_kernels.ship(arch, **options)
        shutil.rmtree(cache.directory())
        builds.clear()

    return ship


@pytest.fixture
def driver():
    """Eight GPUs of sm_90, where set-up verifies the links, and times nothing."""
    with timed_stand_in(8) as driver, pytest.MonkeyPatch.context() as patch:
        for name, function in REAL.items():
            patch.setattr(cache, name, function)
        yield driver


SMALL = {"ranks": "2", "datatype": "float32", "collective": "allreduce"}
FIRST_CALL = ["flash", "flash", "link_check", "push", "stream"]


def first_call(driver):
    with yali.Comm([0, 1]) as comm:
        arrays = [driver.array(gpu, np.full(4, gpu + 1, np.float32)) for gpu in (0, 1)]
        comm.allreduce(arrays)
        comm.sync()
        assert [array.values.tolist() for array in arrays] == [[3] * 4] * 2


def kernels(builds):
    return sorted(variant.kernel for variant, _ in builds)


def test_by_default_no_shipped_table_needs_the_compiler(ship, builds, driver):
    ship()
    for world in 2, 4, 8:
        for table in shipped_tables():
            with yali.Comm([0] * world, tuning=table) as comm:
                comm.warmup(
                    ["float32", "float16", "bfloat16"],
                    collectives=["allreduce", "allreduce_rmsnorm", "reduce_scatter", "allgather"],
                )
    assert not builds


def test_another_python_and_compiler_use_them_too(ship, builds, driver, monkeypatch):
    ship(**SMALL)
    monkeypatch.setattr(cache, "_compiler_versions", cache._compiler_versions.__wrapped__)
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    monkeypatch.setattr(cache.metadata, "version", lambda name: "99.0")
    first_call(driver)
    assert not builds and not cache.directory().exists()


def test_edited_device_code_is_compiled(ship, builds, driver, tmp_path, monkeypatch):
    ship(**SMALL)
    package = shutil.copytree(cache._PACKAGE, tmp_path / "package")
    with (package / "device" / "wait.py").open("a") as source:
        source.write("# edited\n")
    monkeypatch.setattr(cache, "_PACKAGE", package)
    monkeypatch.setattr(cache, "source_digest", cache.source_digest.__wrapped__)
    first_call(driver)
    assert kernels(builds) == FIRST_CALL


@pytest.mark.parametrize(
    ("arch", "cuda", "driver_version", "serves"),
    [("90", 12, 13000, True), ("90", 13, 12090, False), ("80", 13, 13000, False)],
    ids=["newer driver", "older driver", "other GPU"],
)
def test_they_serve_their_own_gpu_and_no_older_driver(
    ship, builds, driver, arch, cuda, driver_version, serves
):
    ship(arch, cuda, **SMALL)
    driver.cuDriverGetVersion = lambda: driver_version
    first_call(driver)
    assert kernels(builds) == ([] if serves else FIRST_CALL)


def test_a_damaged_kernel_alone_is_compiled(ship, builds, driver):
    ship(**SMALL)
    (entry,) = cache.SHIPPED.glob("push-*")
    entry.write_bytes(entry.read_bytes()[:-9])
    first_call(driver)
    assert kernels(builds) == ["push"]


# With lazy loading, it is only cuModuleGetFunction that looks at the code.
@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction"])
def test_one_that_the_driver_refuses_is_compiled_even_in_a_capture(ship, builds, driver, call):
    ship(**SMALL)
    with yali.Comm([0, 1]) as comm:
        arrays = [driver.array(gpu, np.ones(4, np.float32)) for gpu in (0, 1)]
        streams = [driver.stream(gpu) for gpu in (0, 1)]
        driver.capturing |= {stream.cuda_stream for stream in streams}
        driver.fail_next(call, "INVALID_IMAGE")
        comm.allreduce(arrays, stream=streams)
        driver.capturing.clear()
        driver.hardware.run()
    assert len(builds) == 1 and arrays[0].values[0] == 2
    assert driver.calls["cuModuleUnload"] == (call == "cuModuleGetFunction")


def test_yali_compile_prepares_for_a_driver_that_refuses_them(ship, builds, driver):
    from support.standin.driver import Refused

    def refusing(cubin, load=driver.cuModuleLoadData):
        if cubin == b"too new":
            raise Refused("INVALID_IMAGE")
        return load(cubin)

    ship(**SMALL)
    for entry in list(cache.SHIPPED.iterdir()):
        cache.write(entry, b"too new")
    assert cli.yali("compile -a 90 -g 2 -d float32").returncode == 0
    builds.clear()
    driver.cuModuleLoadData = refusing
    first_call(driver)
    assert not builds


def test_shipping_fails_where_a_kernel_would_be_left_out(ship):
    with pytest.raises(ValueError, match="--only psuh is not among"):
        ship(only=["psuh"], **SMALL)
    cache.SHIPPED.write_text("a file is in the way")
    with pytest.raises(yali.YaliError, match="cannot write to"):
        ship(**SMALL)
