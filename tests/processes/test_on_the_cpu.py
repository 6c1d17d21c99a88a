"""The scenarios on the emulator, under real launchers. A failure names each that failed."""

import pytest

from processes import (
    absence,
    death,
    death_elsewhere,
    disagreement,
    restarts,
    results,
    retry,
    zero_copy,
)

from support.launch import launch, scenarios_in

EMULATOR = {"YALI_TORCH_CPU": "emulator"}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("launcher", "world", "transport"),
    [
        ("mpiexec", 3, "auto"),
        pytest.param("torchrun", 2, "host", marks=slow),
        pytest.param("mpiexec", 4, "host", marks=slow),
        pytest.param("torchrun", 4, "auto", marks=slow),
    ],
)
def test_ranks_agree_with_the_reference_or_all_raise(launcher, world, transport, tmp_path):
    scenarios = scenarios_in(results, zero_copy, disagreement, absence, retry)
    scenarios += zero_copy.ON_THE_CPU
    if launcher == "mpiexec":
        scenarios += retry.UNDER_MPI
    launch(launcher, world, scenarios, tmp_path, transport=transport).check()


@pytest.mark.parametrize("world", [2, pytest.param(4, marks=slow)])
def test_a_rank_that_dies_hangs_nobody(world, tmp_path):
    direct = death.a_rank_killed_in_mid_message_is_named, {"kernel": "flash"}
    launch("bare", world, [*scenarios_in(death), direct], tmp_path).check()


def test_torch_groups_are_left_and_made_again(tmp_path):
    launch("bare", 2, scenarios_in(restarts), tmp_path, env=EMULATOR, timeout=120).check()


def test_a_death_reaches_other_machines(tmp_path):
    scenarios = [
        death_elsewhere.every_machine_names_a_killed_rank,
        death_elsewhere.every_machine_names_a_rank_that_left_before_a_call,
    ]
    launch("bare", 4, scenarios, tmp_path).check()


@slow
def test_a_death_reaches_other_machines_whatever_its_place(tmp_path):
    scenarios = [
        (death_elsewhere.every_machine_names_a_killed_rank, {"layout": layout, "victim": victim})
        for layout in ("abab", "abcd", "aaab", "abcc")
        for victim in range(4)
    ]
    left = death_elsewhere.every_machine_names_a_rank_that_left_before_a_call
    scenarios += [(left, {"layout": "abcd", "leaver": leaver}) for leaver in (0, 2)]
    launch("bare", 4, scenarios_in(death_elsewhere) + scenarios, tmp_path).check()


@slow
@pytest.mark.parametrize("launcher", ["mpiexec", "torchrun"])
def test_machines_that_fell_out_of_step_in_set_up_meet_again(launcher, tmp_path):
    launch(launcher, 3, retry.ON_THE_CPU, tmp_path).check()


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=slow), pytest.param(8, marks=slow)])
def test_each_process_drives_a_gpu_of_its_own(world, tmp_path):
    pytest.importorskip("cuda.bindings")
    from processes import separate_gpus

    launch("mpiexec", world, scenarios_in(separate_gpus), tmp_path).check()


@slow
def test_processes_that_no_launcher_started_get_gpus_of_their_own(tmp_path):
    pytest.importorskip("cuda.bindings")
    from processes import separate_gpus

    launch("bare", 2, separate_gpus.WITHOUT_A_LAUNCHER, tmp_path).check()
