"""The scenarios with every process on the first GPU. A failure names each scenario that failed."""

import pytest

from processes import absence, death, disagreement, frameworks, results, retry, zero_copy

from support.launch import launch, scenarios_in

pytestmark = pytest.mark.gpu
each_transport = pytest.mark.parametrize("transport", ["peer", "host"])


@pytest.fixture
def check(tmp_path):
    def check(launcher, world, scenarios, **options):
        launch(launcher, world, scenarios, tmp_path, device=0, timeout=120, **options).check()

    return check


@each_transport
def test_ranks_agree_with_the_reference(check, transport):
    scenarios = [
        *scenarios_in(results, zero_copy),
        frameworks.cupy_arrays_work_from_any_pool_and_with_no_copy,
        frameworks.graphs_replay_in_any_order_among_plain_calls,
    ]
    check("mpiexec", 2, scenarios, transport=transport)


@each_transport
def test_absent_and_disagreeing_ranks_hang_nobody(check, transport):
    scenarios = scenarios_in(disagreement, absence, retry) + retry.UNDER_MPI[:1]
    check("mpiexec", 2, scenarios, transport=transport)


def test_three_ranks_under_torchrun(check):
    scenarios = [
        results.every_kernel_and_collective_is_exact,
        results.subgroups_work_beside_the_whole,
        *scenarios_in(zero_copy),
        frameworks.graphs_replay_in_any_order_among_plain_calls,
        frameworks.an_nccl_group_joins_and_the_current_gpu_is_the_default,
    ]
    check("torchrun", 3, scenarios)


@each_transport
def test_a_rank_that_dies_hangs_nobody(check, transport):
    kernel = "flash" if transport == "peer" else "stream"
    scenarios = [
        (death.a_rank_killed_in_mid_message_is_named, {"kernel": kernel}),
        death.a_killed_rank_is_named_at_once,
        (death.a_killed_rank_is_named_at_once, {"graph": True}),
        death.a_rank_that_closed_in_good_order_is_no_failure,
        death.a_rank_that_exits_without_close_is_named,
        death.a_rank_that_exits_right_after_its_last_call_leaves_it_whole,
    ]
    check("bare", 2, scenarios, transport=transport)


def test_the_backend_names_a_killed_rank(check):
    from processes import restarts

    scenarios = [
        death.the_torch_backend_names_a_killed_rank_at_once,
        restarts.a_rank_that_destroys_a_group_before_a_call_is_named,
    ]
    check("bare", 2, scenarios)


def test_a_gpu_counts_as_chosen_only_once_torch_has_a_context_on_it(check):
    check("bare", 2, [frameworks.neither_torchs_default_nor_a_barrier_chooses_a_gpu])


@pytest.mark.parametrize(
    "env",
    [
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "CUDA_LAUNCH_BLOCKING": "1"},
    ],
    ids=["expandable", "async-and-blocking"],
)
def test_torchs_other_allocators(check, env):
    check("mpiexec", 2, [frameworks.torchs_allocator_works_but_cannot_be_registered], env=env)


def test_ranks_share_one_cold_cache(check, tmp_path):
    env = {"YALI_CACHE_DIR": str(tmp_path / "cache")}
    check("mpiexec", 2, [frameworks.first_calls_on_a_cold_cache_need_no_sync], env=env)
