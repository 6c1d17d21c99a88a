"""The disk cache never gives a stale or broken kernel, and never stands in the way."""

import dataclasses
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from yali_numba.compile import cache, claims, compiler
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.protocol.variant import Variant

from support.gpu import needs_compiler
from support.launch import environment
from support.scripts import run_python

VARIANT = Variant("packet", "allreduce", as_dtype("fp32"), "sum", 2, 64)


def fake_cubin(variant, arch):
    return f"{variant!r} {arch}".encode() * 1000


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """What was compiled, by a compiler that takes no time."""
    made = []
    monkeypatch.setenv("YALI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "build", lambda *key: made.append(key) or fake_cubin(*key))
    return made


def test_each_variant_and_architecture_is_compiled_once(builds):
    changes = [{}, {"op": "max"}, {"world": 3}, {"threads": 128}, {"dtype": as_dtype("int32")}]
    targets = [(dataclasses.replace(VARIANT, **c), arch) for c in changes for arch in (80, 90)]
    for target in targets * 2:
        assert cache.cubin_for(*target) == fake_cubin(*target)
    assert builds == targets


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b[:50] + b"??" + b[52:]],
    ids=["empty", "short", "truncated", "changed"],
)
def test_a_broken_entry_is_replaced(builds, damage):
    cache.cubin_for(VARIANT, 90)
    (entry,) = cache.directory().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cubin_for(VARIANT, 90) == cache.cubin_for(VARIANT, 90) == fake_cubin(VARIANT, 90)
    assert len(builds) == 2


def test_another_entrys_content_is_not_loaded(builds):
    cache.cubin_for(VARIANT, 80)
    cache.cubin_for(VARIANT, 90)
    older, newer = sorted(cache.directory().iterdir())
    shutil.copy(older, newer)
    assert cache.cubin_for(VARIANT, 90) == fake_cubin(VARIANT, 90)


def test_a_cache_that_cannot_be_written_only_costs_time(builds):
    cache.directory().write_text("a file is in the way, which stops root too")
    cache.fill_in_parallel([(VARIANT, arch) for arch in (75, 80, 90, 100)], processors=2)
    assert cache.cubin_for(VARIANT, 90) == cache.cubin_for(VARIANT, 90) == fake_cubin(VARIANT, 90)
    assert len(builds) == 2


def test_an_edit_to_any_source_makes_entries_stale(builds, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", package := tmp_path / "package")
    monkeypatch.setattr(cache, "source_digest", cache.source_digest.__wrapped__)
    sources = ["device/wait.py", "device/ptx/memory.py", "kernels/a/b.py", "collectives/a.py"]
    sources += ["protocol/call.py", "compile/compiler.py", "compile/linker.py", "util/sizes.py"]
    for count, source in enumerate(sources, 1):
        (package / source).parent.mkdir(parents=True, exist_ok=True)
        for text in "# new", "# edited", "# edited":
            (package / source).write_text(text)
            cache.cubin_for(VARIANT, 90)
        assert len(builds) == 2 * count, source
    # The files keep their names and their order.
    (package / "kernels/a").rename(package / "kernels/c")
    assert not cache.holds(VARIANT, 90)


def test_another_python_or_compiler_has_entries_of_its_own(builds, monkeypatch):
    monkeypatch.setattr(cache, "_compiler_versions", cache._compiler_versions.__wrapped__)
    cache.cubin_for(VARIANT, 90)
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    cache.cubin_for(VARIANT, 90)
    monkeypatch.setattr(cache.metadata, "version", lambda name: "99.0")
    cache.cubin_for(VARIANT, 90)
    assert len(builds) == 3


@pytest.mark.slow
def test_eight_processes_share_one_empty_cache(tmp_path):
    script = """
        from yali_numba.protocol.dtypes import as_dtype
        from yali_numba.compile import cache, compiler
        from yali_numba.protocol.variant import Variant

        compiler.build = lambda variant, arch: bytes([arch]) * 300_000
        for arch in list(range(40)) * 2:
            variant = Variant("packet", "allreduce", as_dtype("fp32"), "sum", 2, 64)
            assert cache.cubin_for(variant, arch) == bytes([arch]) * 300_000
    """
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: run_python(script, YALI_CACHE_DIR=str(tmp_path)), range(8)))
    assert [path.suffix for path in tmp_path.iterdir()] == [".bin"] * 40


# Stands in for Numba in every process that is started with it, and notes who compiled what. Each
# compilation waits until `together` have begun, so it ends only if they run at the same time.
_FAKE_COMPILER = """
import os, pathlib, sys, time, types

def build(variant, arch):
    assert "NUMBA_OPT" not in os.environ and not os.path.exists(".numba_config.yaml")
    notes = pathlib.Path({notes!r})
    (notes / f"{{arch}} {{os.getpid()}}").touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(notes)) < {together}:
        assert time.monotonic() < deadline, "the compilations did not overlap"
        time.sleep(0.01)
    return bytes([arch])

sys.modules["yali_numba.compile.compiler"] = types.SimpleNamespace(build=build)
os.cpu_count = lambda: 16
"""
_LOAD = """
import os
from yali_numba.compile import cache
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.protocol.variant import Variant

variant = Variant("packet", "allreduce", as_dtype("fp32"), "sum", 2, 64)
{before}
cache.fill_in_parallel([(variant, arch) for arch in range({count})], {processors})
{after}
assert all(cache.cubin_for(variant, arch) == bytes([arch]) for arch in range({count}))
"""


@pytest.fixture
def load(tmp_path):
    """Loads `count` kernels in a new process. Gives each compilation's kernel and process."""
    (site := tmp_path / "site").mkdir()
    (notes := tmp_path / "notes").mkdir()
    path = os.pathsep.join([str(site), environment()["PYTHONPATH"]])

    def load(count, processors, together=1, processes=1, before="", after=""):
        source = _FAKE_COMPILER.format(notes=str(notes), together=together)
        (site / "sitecustomize.py").write_text(source)
        script = _LOAD.format(count=count, processors=processors, before=before, after=after)
        variables = {"PYTHONPATH": path, "YALI_CACHE_DIR": str(tmp_path / "cache")}
        with ThreadPoolExecutor(processes) as threads:
            list(threads.map(lambda _: run_python(script, **variables), range(processes)))
        assert {entry.suffix for entry in (tmp_path / "cache").iterdir()} == {".bin"}
        return sorted(tuple(map(int, note.name.split())) for note in notes.iterdir())

    return load


@pytest.mark.parametrize(
    ("processes", "processors"),
    [(1, 16), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(3, 1), (8, 16)])],
)
def test_kernels_compile_at_the_same_time_and_once_among_all_who_ask(load, processes, processors):
    compiled = load(3, processors, together=3, processes=processes)
    assert [arch for arch, _ in compiled] == [0, 1, 2]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_process_pinned_to_one_core_starts_no_workers(load):
    pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    compiled = load(3, "cache.usable_processors()", before=pin)
    assert len({process for _, process in compiled}) == 1


def test_workers_import_nothing_from_the_current_directory(load, tmp_path):
    (folder := tmp_path / "current").mkdir()
    (folder / "numpy.py").write_text("raise SystemExit")
    all_there = "assert all(cache.holds(variant, arch) for arch in range(5))"
    compiled = load(5, 2, before=f"os.chdir({str(folder)!r})", after=all_there)
    assert len({process for _, process in compiled}) == 2


@pytest.fixture
def holder(builds):
    """Another process, which has claimed VARIANT for sm_90 and never compiles it."""
    script = (
        "import pathlib, sys; from yali_numba.compile.claims import Claim\n"
        "print(Claim(pathlib.Path(sys.argv[1])).take()); input()"
    )
    command = [sys.executable, "-c", script, cache._path(VARIANT, 90)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        assert process.stdout.readline() == b"True\n"
        yield process
        process.kill()


def test_a_claim_is_waited_for_until_its_holder_dies(builds, holder, monkeypatch):
    refused, take = threading.Event(), claims.Claim.take
    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 1e6)
    cache.fill_in_parallel([(VARIANT, 90)], 1)
    monkeypatch.setattr(claims.Claim, "take", lambda claim: take(claim) or bool(refused.set()))
    waiter = threading.Thread(target=cache.cubin_for, args=(VARIANT, 90), daemon=True)
    waiter.start()
    assert refused.wait(60) and not builds
    holder.kill()
    waiter.join(60)
    assert builds == [(VARIANT, 90)]


def test_a_holder_that_has_stopped_is_given_up_on(builds, holder, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE_SECONDS", 0.05)
    assert cache.cubin_for(VARIANT, 90) == fake_cubin(VARIANT, 90)


def test_a_home_folder_that_cannot_be_searched_only_costs_time(builds, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir(mode=0)
    for name, value in {"HOME": str(home), "YALI_CACHE_DIR": "", "XDG_CACHE_HOME": ""}.items():
        monkeypatch.setenv(name, value)
    cache._path(VARIANT, 90)  # It reads the sources, which the user below may not.
    if (user := os.geteuid()) == 0:
        os.seteuid(65534)  # Root may search any folder.
    try:
        cache.fill_in_parallel([(VARIANT, arch) for arch in (75, 80, 90, 100)], processors=2)
        assert cache.cubin_for(VARIANT, 90) == fake_cubin(VARIANT, 90)
    finally:
        os.seteuid(user)
        home.chmod(0o700)


@pytest.mark.parametrize("source", ["variable", "file", "program"])
def test_numbas_settings_are_kept_from_the_compiler(load, tmp_path, source):
    change = {
        "variable": "os.environ['NUMBA_OPT'] = '0'",
        "file": f"os.chdir({str(tmp_path)!r}); open('.numba_config.yaml', 'w').write('opt: 0')",
        "program": "import numba; numba.config.OPT = 0",
    }[source]
    here = f"open({str(tmp_path / 'caller')!r}, 'w').write(str(os.getpid()))"
    # One comes from a worker, and one is left for the caller to ask for.
    compiled = load(1, 1, before=change, after=f"cache.cubin_for(variant, 1); {here}")
    assert len(compiled) == 2
    assert int((tmp_path / "caller").read_text()) not in {process for _, process in compiled}


def test_a_compiler_that_fails_in_another_process_gives_its_reason(load):
    with pytest.raises(AssertionError, match=r"YaliError: cannot compile .* sm_256: ValueError: "):
        load(0, 1, before="os.environ['NUMBA_OPT'] = '0'", after="cache.cubin_for(variant, 256)")


@pytest.mark.slow
@needs_compiler
def test_numbas_variables_do_not_change_a_kernel(tmp_path, monkeypatch):
    """By size, because the order of a cubin's symbols differs from one process to the next."""
    monkeypatch.setenv("YALI_CACHE_DIR", str(tmp_path / "cache"))
    plain = cache._compile_apart(VARIANT, 90)
    for name, value in {"OPT": "0", "ENABLE_CUDASIM": "1", "CUDA_DEBUGINFO": "1"}.items():
        monkeypatch.setenv(f"NUMBA_{name}", value)
    assert len(cache.cubin_for(VARIANT, 90)) == len(plain)
