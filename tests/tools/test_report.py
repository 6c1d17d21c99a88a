"""`yali report` records every step, whatever becomes of it, and says nothing of whose it is."""

import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path

import pytest

from yali_numba import CommTimeout, YaliError
from yali_numba.cli import children, pipes
from yali_numba.cli.anonymous import anonymised
from yali_numba.cli.launcher import read_placement

from support.cli import assert_refused, yali
from support.launch import environment
from support.standin import stand_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="one process per rank needs Linux")

# Plays `yali` in a few milliseconds. `$step` is the test's own shell code.
FAKE = """
[ $1 = info ] && echo "Ranks      $ranks, in one process"
echo "$@"
eval "$step"
"""
FILE = Path("yali-report.json")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "ann-lab7.corp.test")
    for name, value in environment(USER="ann", CUDA_VISIBLE_DEVICES="").items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def fake(monkeypatch):
    def run(step="", ranks="2 ranks on 2 GPUs", options=""):
        monkeypatch.setattr(children, "YALI", ["sh", "-c", FAKE, "yali"])
        monkeypatch.setenv("ranks", ranks)
        monkeypatch.setenv("step", step)
        return report(options)

    return run


def report(options=""):
    ran = yali(f"report {options}")
    document = json.loads(FILE.read_text())
    assert document["format"] == 1
    return ran, document, {step["name"]: step for step in document["steps"]}


def not_ok(steps):
    return {name: step["status"] for name, step in steps.items() if step["status"] != "ok"}


def assert_gone(file):
    for pid in Path(file).read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.slow
def test_on_the_emulator_a_process_per_rank_is_checked_and_timed():
    ran, document, steps = report()
    assert ran.returncode == 0 and not_ok(steps) == {"nccl": "skipped"}, ran.stdout
    assert document["emulated"] and document["finished"] and "EMULATED" in ran.stdout
    assert "one process each" in steps["check"]["outputs"][0][1]
    for name, registered in ("ordinary", False), ("addressable", True):
        setup, row = steps[name]["bench"]["setup"], steps[name]["bench"]["rows"][-1]
        assert (setup["processes"], setup["registered"]) == (2, registered)
        assert f"{row['in_place']['median_us']:.2f}" in ran.stdout


ON_THE_STAND_IN = """
import sys
if sys.argv[1] != "bench" or "-R" in sys.argv:  # Other tests cover these.
    sys.exit(print("Ranks      2 ranks on 2 GPUs"))
from support.timed_standin import timed_stand_in
from yali_numba.cli import main
sys.modules["nccl"] = None
with timed_stand_in(2, alone=False):
    main()
"""


@pytest.mark.slow
def test_on_two_gpus_each_process_has_its_own_and_a_missing_nccl_is_recorded(monkeypatch):
    pytest.importorskip("cuda.bindings")
    module = importlib.import_module("yali_numba.cli.report")
    monkeypatch.setattr(module, "_SWEEP", f"{module._SWEEP} -e 2K -G 1 -n 2 -w 1")
    monkeypatch.setattr(children, "YALI", [sys.executable, "-c", ON_THE_STAND_IN])
    monkeypatch.setenv("LOCAL_RANK", "0")
    ran, document, steps = report()
    assert ran.returncode == 1 and not_ok(steps) == {"nccl": "failed"}, ran.stdout
    assert "this needs NCCL" in steps["nccl"]["outputs"][0][-1] and "pip install" in ran.stdout
    assert (document["gpus"], document["shared_gpu"], document["emulated"]) == (2, False, False)
    bench = steps["ordinary"]["bench"]
    assert len(bench["machine"]["devices"]) == bench["setup"]["processes"] == 2
    assert bench["setup"]["method"]["captured"] and bench["rows"][0]["in_place"]["wrong"] == 0


@pytest.mark.parametrize(("gpus", "shares"), [(1, True), (3, False)])
def test_the_output_of_info_gives_the_placement_and_loses_its_uuids(gpus, shares):
    with stand_in(gpus):
        output = yali("info").stdout
    placement = read_placement(output)
    assert (*placement, placement.shares) == (max(gpus, 2), gpus, shares)
    assert "a0a0a0a0" in output and "a0a0" not in anonymised(output)


def test_ranks_that_share_a_gpu_are_timed_in_one_process_and_the_report_says_so(fake):
    ran, document, steps = fake(ranks="4 ranks sharing 2 GPUs", options="-g 4")
    assert ran.returncode == 0 and document["shared_gpu"] and "SHARED" in ran.stdout
    assert not_ok(steps) == {"addressable": "skipped", "nccl": "skipped"}
    assert steps["info"]["outputs"][0][-1] == "info -g 4"
    assert [lines[0][-1] for lines in steps["check"]["outputs"]] == list("0101")
    (only,) = steps["ordinary"]["outputs"]
    assert " -g 4 " in only[0]


def test_a_step_that_hangs_is_killed_and_the_rest_still_run(fake):
    hang = '[ "$2" != --full ] || { echo $$ >> pids; exec sleep 100; }'
    ran, document, steps = fake(hang, options="--timeout 1")
    assert ran.returncode == 1 and not_ok(steps) == {"check": "timed out"}
    assert steps["check"]["exit_codes"] == [None, None] and steps["check"]["seconds"] < 50
    assert document["finished"] and "--kernel nccl" in steps["nccl"]["outputs"][1][0]
    assert_gone("pids")


def test_a_rank_that_crashes_ends_its_step_without_waiting_for_the_timeout(fake, monkeypatch):
    monkeypatch.setattr(children, "_GRACE_SECONDS", 0.2)
    crash = 'case "$*" in *--full*0) exec sleep 100;; *--full*1) echo oh no; kill -9 $$;; esac'
    ran, _, steps = fake(crash)
    assert not_ok(steps) == {"check": "failed"} and "oh no" in ran.stdout
    assert steps["check"]["exit_codes"] == [None, -9]


def test_a_driver_that_hangs_at_once_still_leaves_a_report(fake):
    ran, document, steps = fake("exec sleep 100", ranks="", options="--timeout 0.2")
    assert ran.returncode == 1 and not_ok(steps) == {"info": "timed out"}
    assert document["gpus"] is None and document["versions"]["yali_numba"]


def test_a_report_that_is_stopped_keeps_the_steps_that_had_ended(fake):
    ran, document, steps = fake("[ $1 = info ] || { echo $$ >> pids; kill $PPID; exec sleep 100; }")
    assert ran.returncode == 130 and not document["finished"] and list(steps) == ["info"]
    assert_gone("pids")


def test_a_signal_that_comes_as_a_child_starts_does_not_leave_it_running(fake, monkeypatch):
    start = subprocess.Popen

    def interrupted(*arguments, **options):
        child = start(*arguments, **options)
        Path("pids").write_text(f"{child.pid}\n")
        signal.raise_signal(signal.SIGTERM)
        return child

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    ran, _, _ = fake("exec sleep 100")
    assert ran.returncode == 130
    assert_gone("pids")


def test_neither_output_nor_figures_nor_variables_name_the_machine(fake, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "secret0")
    leak = """echo ann on ann-lab7 >&2
    while [ $# -gt 0 ]; do [ $1 = --json ] && echo '{"rows": [], "note": "ann"}' > $2; shift; done
    exit 1"""
    _, document, steps = fake(leak)
    assert steps["nccl"]["outputs"][1][-1] == "<user> on <host>"
    assert steps["nccl"]["bench"]["note"] == "<user>"
    assert "NCCL_SOCKET_IFNAME" in document["variables"]
    assert not [word for word in ("ann", "lab7", "secret0") if word in FILE.read_text()]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("ann-lab7.corp.test:41:42 [0] NCCL WARN", "<host>:41:42 [0] NCCL WARN"),
        ("cannot open pytest-of-ann_1", "cannot open pytest-of-<user>_1"),
        ('File "/srv/Ann Lee/env/engine.py", line 3', 'File "<path>/engine.py", line 3'),
        ("cannot write to /srv/Ann Lee/.cache; set", "cannot write to <path>; set"),
        ("table /scratch/team9/mine.toml at 4 KiB", "table <path> at 4 KiB"),
        ("X=/opt/team9/libnccl.so.2: no such file", "X=<path>/libnccl.so.2: no such file"),
        ("in ~/team9 or ../team9", "in <path> or <path>"),
        ("GPU-5f1c2b3a-0d4e-4f5a-8b6c-7d8e9f0a1b2c fell off", "<uuid> fell off"),
        ("uuid 5f1c2b3a0d4e4f5a8b6c7d8e9f0a1b2c", "uuid <uuid>"),
        ("Serial Number : X9-", "<serial>-"),
        ("board 1650123456789", "board <serial>"),
        ("eth0:192.0.2.7<0> ib0:fe80::1:2%ib0", "eth0:<address><0> ib0:<address>%ib0"),
        ("MAC 00:00:5e:00:53:01", "MAC <address>"),
        ("134217728 67108864 bfloat16 12.50 GB/s N/A, numba 0.68.1; (N-1)/N at 12:30:01", None),
    ],
)
def test_what_could_identify_a_machine_is_masked_and_figures_are_not(text, left, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/Ann Lee")
    assert anonymised(text) == (left or text)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ("", "'yali-report.json' exists"),
        ("nowhere/report.json", "its folder does not exist"),
        ("new.json --timeout nan", "--timeout"),
        ("new.json -g 1", "--ranks"),
    ],
)
def test_a_bad_option_is_refused_and_no_file_is_touched(options, told):
    FILE.write_text("mine")
    assert_refused(yali(f"report {options}"), told)
    assert os.listdir() == [FILE.name] and FILE.read_text() == "mine"


def test_under_a_launcher_it_is_refused(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("PMI_RANK", "0")
    assert_refused(yali("report"), "without mpiexec", "PMI_SIZE")
    assert not os.listdir()


@pytest.fixture
def carriers(monkeypatch):
    made, pairs = [], [Pipe(), Pipe()]
    for rank, ends in enumerate([[pair[0] for pair in pairs], pairs[0][1:], pairs[1][1:]]):
        with monkeypatch.context() as patch:
            descriptors = [os.dup(end.fileno()) for end in ends]
            patch.setattr(os, "environ", pipes.variables_for(rank, 3, descriptors))
            made.append(pipes.PipeCarrier())
    return made


def test_the_pipes_give_every_rank_all_payloads_in_rank_order(carriers):
    payloads = [b"", b"1" * 1_000_000, b"2"]
    with ThreadPoolExecutor(3) as threads:
        heard = threads.map(lambda each: each.allgather(payloads[each.rank], 60), carriers)
        assert list(heard) == [payloads] * 3


def test_the_pipes_name_an_absent_rank_and_notice_a_dead_one(carriers):
    with pytest.raises(CommTimeout, match="rank 1 did not"):
        carriers[0].allgather(b"", 0.01)
    del carriers[0]
    with pytest.raises(YaliError, match="has ended"):
        carriers[0].allgather(b"", 5)
