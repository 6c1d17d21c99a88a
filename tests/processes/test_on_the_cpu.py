"""The scenarios on the emulator, under real launchers. A failure names each that failed."""

import pytest

from processes import absence, death, disagreement, results, zero_copy

from support.launch import launch, scenarios_in

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("launcher", "world", "transport"),
    [
        ("mpiexec", 3, "auto"),
        ("torchrun", 2, "host"),
        pytest.param("mpiexec", 2, "auto", marks=slow),
        pytest.param("mpiexec", 4, "host", marks=slow),
        pytest.param("torchrun", 3, "auto", marks=slow),
        pytest.param("torchrun", 4, "auto", marks=slow),
    ],
)
def test_ranks_agree_with_the_reference_or_all_raise(launcher, world, transport, tmp_path):
    scenarios = scenarios_in(results, zero_copy, disagreement, absence)
    launch(launcher, world, scenarios, tmp_path, transport=transport).check()


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=slow), pytest.param(4, marks=slow)])
def test_a_rank_that_dies_hangs_nobody(world, tmp_path):
    direct = death.a_rank_killed_in_mid_message_is_named, {"kernel": "flash"}
    launch("bare", world, [*scenarios_in(death), direct], tmp_path).check()


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=slow), pytest.param(8, marks=slow)])
def test_each_process_drives_a_gpu_of_its_own(world, tmp_path):
    pytest.importorskip("cuda.bindings")
    from processes import separate_gpus

    launch("mpiexec", world, scenarios_in(separate_gpus), tmp_path).check()
