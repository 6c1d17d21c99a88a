"""The shipped kernels pass every scenario, and fail one if any synchronisation is weakened."""

import re

import pytest

from yali_numba.emulator.checker.mutants import all_mutants
from yali_numba.emulator.checker.scenarios import SCENARIOS, hunt

# These words are only ever shared across the end of a kernel, or within a block, so any scope will
# do. They are atomic because the kernels have no plain access to one word.
EQUIVALENT = {"address_for.gpu-to-cta", "load_origin.gpu-to-cta", "store_origin.gpu-to-cta"}
SEEDS = range(60)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_shipped_kernels_pass(scenario):
    for seed in range(6):
        scenario.play(scenario.harness(seed))


@pytest.mark.parametrize("name", sorted(all_mutants().keys() - EQUIVALENT))
def test_mutant_is_caught(name):
    mutant = all_mutants()[name]
    found = hunt(mutant, SEEDS)
    assert found, f"nothing needs this, so remove it or add a scenario that does: {mutant}"
    scenario, fault = found
    assert scenario.fault(scenario.harness(fault.seed)) is None, "it is not the mutant's fault"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(EQUIVALENT))
def test_equivalent_mutant_is_not_caught(name):
    assert hunt(all_mutants()[name], range(5)) is None


def test_a_race_names_both_threads_and_lines_and_its_seed_replays_it():
    mutant = all_mutants()["publish.release-to-relaxed"]
    scenario, fault = hunt(mutant, range(7, 9))
    report = str(fault)
    assert report.startswith("race with seed 7: ")
    assert "rings" in report
    assert len(set(re.findall(r"by rank (\d), block 0, thread \d\n", report))) == 2
    assert len(re.findall(r"kernels/stream\.py:\d+ in run_lane: \w", report)) == 2
    assert str(scenario.fault(scenario.harness(7, mutant))) == report
