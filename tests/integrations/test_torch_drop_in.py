"""What a job may expect of "nccl" or "gloo", it may expect of "yali"."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from support.hybrid import each_process_is_a_host_to_nccl  # noqa: E402
from support.launch import launch  # noqa: E402
from support.torch_groups import (  # noqa: E402
    EMULATOR,
    default_group,
    everyones,
    expect_kernels,
    run_forked,
    same,
    values,
    yali_group,
)

Op = dist.ReduceOp


def _uses_kernels(rank):
    return rank.device != "cpu" or "YALI_TORCH_CPU" in os.environ


def _be_late(rank):
    """Hold up what this rank queues next, and the more so the higher the rank."""
    if rank.device == "cpu":
        time.sleep(0.05 * rank.rank)
    else:
        torch.cuda._sleep(50_000_000 * (1 + 3 * rank.rank))


def every_spelling_of_a_call_takes_one_route(rank):
    """Rank 0 always uses torch's function, so a spelling that went elsewhere would not meet it."""
    options, second, n = dist.AllreduceOptions(), timedelta(seconds=30), rank.world
    options.reduceOp = Op.MAX
    with yali_group(rank, seconds=20 if rank.device == "cpu" else 60) as g:
        spellings = {
            lambda x, xs: dist.all_reduce(x, Op.MAX, g, True): [
                lambda x, xs: g.allreduce(tensors=[x], opts=options),
                lambda x, xs: g.allreduce((x,), options),
                lambda x, xs: g.allreduce(x, op=Op.MAX),
                lambda x, xs: g.allreduce([x], Op.MAX, second),
            ],
            lambda x, xs: dist.all_reduce(x, group=g, async_op=True): [
                lambda x, xs: g.allreduce(x),
                lambda x, xs: g.allreduce([x]),
                lambda x, xs: g.allreduce(tensor=x, timeout=second),
            ],
            lambda x, xs: dist.broadcast(x, 1, g, True): [
                lambda x, xs: g.broadcast(x, 1),
                lambda x, xs: g.broadcast(tensor=x, root=1),
            ],
            lambda x, xs: dist.all_gather(xs, x, g, True): [
                lambda x, xs: g.allgather(output_tensors=xs, input_tensor=x),
                lambda x, xs: g.allgather([xs], [x]),
            ],
            lambda x, xs: dist.reduce_scatter(x, xs, group=g, async_op=True): [
                lambda x, xs: g.reduce_scatter(x, xs),
                lambda x, xs: g.reduce_scatter(output_tensors=[x], input_tensors=[xs]),
            ],
        }
        for usual, others in spellings.items():
            outcomes = []
            for spelling in usual, *others:
                x, xs = values(rank, rank.rank), [values(rank, rank.rank + i) for i in range(n)]
                with expect_kernels(g, _uses_kernels(rank)):
                    (spelling if rank.rank else usual)(x, xs).wait()
                outcomes.append(torch.stack([x, *xs]))
                same(outcomes[-1], outcomes[0])

        x, xs = values(rank, rank.rank), [values(rank, 9) for _ in range(n)]
        g.gather(xs if rank.rank == 1 else [], x, root=1).wait()
        g.scatter(x, xs[::-1] if rank.rank == 1 else [], 1).wait()
        same(x, values(rank, n - 1 - rank.rank))
        g.reduce(x, 1, op=Op.MAX).wait()
        assert rank.rank != 1 or torch.equal(x, values(rank, n - 1))
        assert g.barrier(timeout=second).wait() and g.barrier().wait()
        with pytest.raises(TypeError, match="incompatible function arguments"):
            g.allreduce(x, operation=Op.MAX)


def a_strided_view_gets_the_result_and_spares_its_neighbours(rank):
    n, me = rank.world, rank.rank

    def column(x):
        return torch.stack([x, x], 1)[:, 0]

    def pass_on(x, **options):
        if me < 2:
            return (dist.irecv if me else dist.isend)(x, 1 - me, options["group"])

    def on_root(xs):
        return xs if me == 1 else None

    spare = torch.empty(n - 1, 2 * n, device=rank.device)
    calls = [
        (torch.float32, dist.all_reduce),
        (torch.float32, lambda x, **o: dist.broadcast(x, 0, **o)),
        (torch.float32, lambda x, **o: dist.reduce(x, 1, **o)),
        (torch.float32, lambda x, **o: dist.scatter(x, on_root([column(x + 1)] * n), 1, **o)),
        (torch.float32, lambda x, **o: dist.gather(x + 1, on_root([x, *spare]), 1, **o)),
        (torch.float32, lambda x, **o: dist.all_to_all_single(x, column(x + 1), **o)),
        (torch.float32, lambda x, **o: dist.all_gather_into_tensor(x, column(x[:2] + 1), **o)),
        (torch.float32, lambda x, **o: dist.reduce_scatter_tensor(x, column(x.repeat(n)), **o)),
        (torch.float32, pass_on),
    ]  # fmt: skip
    if hasattr(dist, "gather_single") and rank.device != "cpu":  # Gloo lacks it.
        calls += [(torch.float32, lambda x, **o: dist.gather_single(column(x[:2] + 1), x, 1, **o))]
    if rank.device == "cpu":
        calls += [(torch.uint8, dist.all_reduce)]
        calls += [(torch.int32, lambda x, **o: dist.all_reduce(x, Op.BOR, **o))]
    with yali_group(rank) as group:
        for index, (dtype, call) in enumerate(calls):
            for async_op in False, True:
                table = (torch.arange(4 * n) + 16 * me).to(rank.device, dtype).view(-1, 2)
                wanted = table.T.contiguous()
                for x in wanted[0], table[:, 0]:
                    if work := call(x, group=group, async_op=async_op):
                        work.wait()
                # What `reduce` leaves on the other ranks is not defined.
                kept = slice(1 if index == 2 and me != 1 else 0, None)
                assert torch.equal(table.T[kept], wanted[kept]), (index, async_op)


def waiting_for_a_coalescing_block_waits_for_its_calls(rank):
    device, total = torch.device(rank.device), everyones(rank).sum(0)
    with yali_group(rank) as group:
        for turn in range(1, 4):
            xs = [values(rank, rank.rank) * turn * i for i in (1, 2, 3)]
            _be_late(rank)
            with dist._coalescing_manager(group, device, async_ops=True) as manager:
                for x in xs:
                    dist.all_reduce(x, group=group)
            manager.wait()
            same(torch.stack(xs), torch.stack([total * turn * i for i in (1, 2, 3)]))

        # One call that our kernels take, and a strided one that they do not.
        x, table = values(rank, rank.rank), values(rank, rank.rank, 12).view(6, 2)
        _be_late(rank)
        with dist._coalescing_manager(group, device, async_ops=True) as manager:
            dist.broadcast(x, 1, group, async_op=True)
            dist.reduce(table[:, 0], 0, group=group, async_op=True)
        manager.wait()
        same(x, values(rank, 1))
        assert rank.rank or torch.equal(table[:, 0], everyones(rank, 12).sum(0)[::2])


def ranks_may_all_send_before_they_receive(rank):
    """Large enough that no buffer of NCCL's holds the message."""
    n, count = rank.world, 6 if rank.device == "cpu" else 1 << 22
    after, before = (rank.rank + 1) % n, (rank.rank - 1) % n
    with yali_group(rank) as group:
        for turn in range(2):
            ours, theirs = values(rank, rank.rank + turn, count), values(rank, 9, 2 * count)[::2]
            ours.requires_grad_(bool(turn))  # Then the call goes through torch's dispatcher.
            batch = [
                dist.P2POp(dist.isend, ours, after, group),
                dist.P2POp(dist.irecv, theirs, before, group),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            same(theirs, values(rank, before + turn, count))


def an_older_torchs_batch_becomes_one_block(rank):
    """Gloo's calls are sent down the route of NCCL's, which no test without a GPU takes."""
    if torch.__version__ >= "2.14":
        return
    ours, theirs = values(rank, rank.rank).requires_grad_(), values(rank, 9)
    after, before = (rank.rank + 1) % rank.world, (rank.rank - 1) % rank.world
    with yali_group(rank) as group:
        on_gloo = group._on_gloo
        group._on_gloo = lambda call: group._between_peers(call, 0)
        group._on_nccl = lambda call, index: group._block.add(call, on_gloo(call))
        send = dist.P2POp(dist.isend, ours, after, group)
        (work,) = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, theirs, before, group)])
        work.wait()
    same(theirs, values(rank, before))


def a_functional_result_is_an_input_like_any(rank):
    total = everyones(rank).sum(0)
    with yali_group(rank) as group:
        _be_late(rank)
        x = functional.all_reduce(values(rank, rank.rank), "sum", group)
        assert isinstance(x, functional.AsyncCollectiveTensor)
        with expect_kernels(group, _uses_kernels(rank)):
            dist.all_reduce(x, group=group)
        same(x.wait(), total * rank.world)


def a_comm_takes_a_functional_result(rank):
    total, comm = everyones(rank).sum(0), rank.comm()
    with yali_group(rank) as group:
        y, kept = torch.empty_like(total), []
        for turn in range(1, 5):  # Such results all look alike, so none may be remembered.
            _be_late(rank)
            kept.append(functional.all_reduce(values(rank, rank.rank) * turn, "sum", group))
            comm.allreduce(kept[-1], y)
            same(y, total * turn * rank.world)


def a_graph_may_wait_for_an_eager_call(rank):
    with yali_group(rank) as group, functional.allow_inflight_collective_as_graph_input_ctx():
        for by_tensor in True, False:
            x = values(rank, rank.rank)
            _be_late(rank)
            work = dist.all_reduce(x, group=group, async_op=True)
            assert torch._C._distributed_c10d._get_work_registry_size() == 1
            torch.ops._c10d_functional.wait_tensor(x) if by_tensor else work.wait()
            same(x, everyones(rank).sum(0))
            assert torch._C._distributed_c10d._get_work_registry_size() == 0


def a_changed_timeout_applies_to_the_next_call(rank):
    changes = [
        lambda group, timeout: group.set_timeout(timeout),
        lambda group, timeout: dist.distributed_c10d._set_pg_timeout(timeout, group),
    ]
    for change in changes:
        with yali_group(rank, seconds=3600) as group:
            x = values(rank, 0)
            for _ in range(3):  # A call that repeats is remembered, with its timeout.
                dist.all_reduce(x, group=group)
            dist.barrier(group)
            rank.barrier()
            change(group, timedelta(seconds=0.2))
            if rank.rank == 0:
                with pytest.raises(Exception, match=r"more than 0.2 s|Timed out waiting 200ms"):
                    dist.all_reduce(x, group=group)
                    dist.barrier(group)
            rank.barrier()


def aborting_a_group_ends_its_peers_calls(rank):
    group, x = dist.new_group(timeout=timedelta(hours=1), backend="yali"), values(rank, 0)
    dist.all_reduce(x, group=group)
    dist.barrier(group)
    rank.barrier()
    if rank.rank:
        with pytest.raises(Exception, match="aborted by rank 0"):
            dist.all_reduce(x, group=group)
            dist.barrier(group)
    dist.distributed_c10d._abort_process_group(group)
    with pytest.raises(ValueError, match="has been destroyed"):
        group.allreduce(x)


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.seen.append(op.__name__.removesuffix(".default"))
        return op(*args, **kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping it would import it, which takes seconds.


def modes_and_the_profiler_see_each_call_once(rank):
    """On rank 0 alone, so watching must not change the route."""

    def three_calls():
        x, joined = values(rank, rank.rank), values(rank, 0, 6 * rank.world)
        with expect_kernels(group, _uses_kernels(rank)):
            dist.all_reduce(x, group=group)
            dist.broadcast(x, 0, group)
            dist.all_gather_into_tensor(joined, x, group, async_op=True).wait()
        same(joined, everyones(rank).sum(0).repeat(rank.world))

    with yali_group(rank) as group:
        if rank.rank:
            return three_calls() or three_calls()
        with _Counter() as outer, _Counter() as inner:
            three_calls()
        assert outer.seen == inner.seen == ["allreduce_", "broadcast_", "_allgather_base_"]
        assert not torch._C._len_torch_dispatch_stack()
        with torch.autograd.profiler.profile() as profile:
            three_calls()
        names = [event.name for event in profile.function_events]
        prefix = "yali:" if _uses_kernels(rank) else "c10d::"
        seen = [name.removeprefix(prefix).strip("_") for name in names if name.startswith(prefix)]
        assert seen == ["allreduce", "broadcast", "allgather_base"]


def async_calls_run_in_order_whatever_their_route(rank):
    """Each reads what the one before writes, and only the last is waited for."""
    n = rank.world
    with yali_group(rank) as group:
        for last_is_async in True, True, False:
            x, y, z = (values(rank, rank.rank, 2 * n) for _ in range(3))
            _be_late(rank)
            dist.all_reduce(x, group=group, async_op=True)
            dist.all_to_all_single(y, x, [2] * n, [2] * n, group, async_op=True)
            dist.all_reduce(y, group=group, async_op=True)
            if work := dist.all_to_all_single(
                z, y, [2] * n, [2] * n, group, async_op=last_is_async
            ):
                work.wait()
            total = everyones(rank, 2 * n).sum(0)
            same(z, total.view(n, 2).sum(0).repeat(n))


def an_input_that_is_dropped_outlives_its_async_call(rank):
    n = rank.world
    with yali_group(rank) as group:
        for on_nccl in (True, False) * 3:
            y, x = values(rank, 0, 2 * n), values(rank, rank.rank, 2 * n)
            spare = values(rank, 0, 2 * n)
            if rank.is_last:
                _be_late(rank)
            dist.all_reduce(spare, group=group, async_op=True)  # It holds up the next.
            if on_nccl:
                dist.all_to_all_single(y, x, [2] * n, [2] * n, group, async_op=True)
            else:
                dist.reduce_scatter_tensor(y[:2], x, group=group, async_op=True)
            del x
            litter = [torch.full_like(y, -1) for _ in range(8)]
            dist.barrier(group)
            ours = everyones(rank, 2 * n).view(n, n, 2)[:, rank.rank]
            same(y, ours.flatten()) if on_nccl else same(y[:2], ours.sum(0))
            del litter


def calls_are_captured_in_a_graph(rank):
    with yali_group(rank) as group:
        x, y = values(rank, rank.rank), values(rank, rank.rank)

        def step():
            dist.all_reduce(x, group=group)
            work = dist.all_reduce(y, group=group, async_op=True)
            doubled = x * 2
            work.wait()
            return doubled + y

        step()
        dist.barrier(group)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = step()
        for turn in 1, 2:
            x.copy_(values(rank, rank.rank) * turn)
            y.copy_(values(rank, rank.rank))
            graph.replay()
            same(result, everyones(rank).sum(0) * (2 * turn + 1))


def a_bound_device_lets_groups_split(rank):
    device = torch.device("cuda", rank.device)
    with default_group(rank, "yali", device_id=device) as world:
        assert world.bound_device_id == device
        everyone, alone = (
            dist.split_group(split_ranks=[r]) for r in (list(range(rank.world)), [1])
        )
        assert (alone is not None) == (rank.rank == 1)
        for group in everyone, dist.new_group([0, 1]), dist.new_group([1]):
            if group == dist.GroupMember.NON_GROUP_MEMBER:
                continue
            x, y, names = values(rank, rank.rank), values(rank, rank.rank), [None] * group.size()
            with expect_kernels(group):
                dist.all_reduce(x, group=group)
            dist.reduce(y, 1, group=group)
            dist.all_gather_object(names, rank.rank, group)
            same(x, everyones(rank)[names].sum(0))
            assert rank.rank != 1 or torch.equal(x, y)


def a_split_group_is_ours_too(rank):
    with yali_group(rank) as group:
        part = group.split_group([0, rank.world - 1])
        if rank.rank not in (0, rank.world - 1):
            assert part is None
            return
        x = values(rank, rank.rank)
        with expect_kernels(part, _uses_kernels(rank)):
            part.allreduce(x).wait()
        same(x, values(rank, 0) + values(rank, rank.world - 1))
        assert part.name() == "yali" and part.get_group_store() is not None
        part.shutdown()


def a_list_of_backends_means_what_it_says(rank):
    on_gpu = rank.device != "cpu"
    for names, ours in [
        ("cpu:gloo,cuda:yali", on_gpu),
        ("cuda:yali,cpu:gloo", on_gpu),
        ("cpu:yali,cuda:nccl", not on_gpu),
    ]:
        with mock.patch.dict(os.environ, EMULATOR), default_group(rank, names) as world:
            x, ranks = values(rank, rank.rank), [None] * rank.world
            with expect_kernels(world, ours):
                dist.all_reduce(x)
            dist.all_gather_object(ranks, rank.rank)
            same(x, everyones(rank)[ranks].sum(0))
    with pytest.raises(ValueError, match='cannot share a group with "cuda:gloo"'):
        dist.new_group(backend="cpu:yali,cuda:gloo")
    with mock.patch.dict(os.environ, YALI_TORCH_CPU="1"), pytest.raises(ValueError, match="unset"):
        dist.new_group(backend="yali")


def an_async_call_on_the_cpu_returns_before_its_peers_come(rank):
    with yali_group(rank) as group, expect_kernels(group, ran=False):
        for op, reduction in (Op.SUM, torch.sum), (Op.MAX, torch.amax), (Op.AVG, torch.mean):
            for finish in "wait", "future", "poll":
                x = values(rank, rank.rank)
                if rank.rank:
                    rank.barrier()
                work = dist.all_reduce(x, op, group, async_op=True)
                if not rank.rank:
                    assert not work.is_completed()
                    rank.barrier()
                if finish == "wait":
                    work.wait()
                elif finish == "future":
                    assert work.get_future().wait()[0].data_ptr() == x.data_ptr()
                while finish == "poll" and not work.is_completed():
                    time.sleep(0.001)
                same(x, reduction(everyones(rank), 0))


def reductions_that_gloo_has_give_gloos_bits(rank):
    """The default group is a plain gloo one."""
    drawn = torch.randn(200, generator=torch.Generator().manual_seed(rank.rank))
    drawn[rank.rank], drawn[-1] = torch.nan, -0.0 if rank.rank else 0.0
    with yali_group(rank) as group:
        for dtype in torch.float16, torch.bfloat16, torch.float32:
            for op in Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX:
                ours, gloos = (drawn.to(dtype, copy=True) for _ in range(2))
                dist.all_reduce(ours, op, group)
                dist.all_reduce(gloos, op)
                same(ours.view(torch.uint8), gloos.view(torch.uint8))


def cpu_tensors_have_averages_and_copies_of_any_dtype(rank):
    n = rank.world

    def average(row, dtype, count):
        x = torch.tensor(row, dtype=dtype).repeat(count)
        dist.all_reduce(x, Op.AVG, group)
        return x.tolist()

    with yali_group(rank) as group, expect_kernels(group, ran=False):
        for count in 1, 20_000:
            assert average([60000], torch.float16, count) == [60000] * count  # The sum overflows.
            assert average([2 * rank.rank], torch.bfloat16, count) == [n - 1] * count
            row = [0, 0] if rank.rank else [-1 - n, 1 + n]
            assert average(row, torch.int32, count) == [-1, 1] * count

            for dtype in torch.int16, torch.float8_e5m2, torch.bool, torch.float32:
                wanted = everyones(rank, count).sub(1).to(dtype)
                x, stacked = wanted[rank.rank].clone(), torch.empty_like(wanted)
                parts = [torch.empty(1, count, dtype=dtype) for _ in range(n)]
                dist.all_gather_into_tensor(stacked, x, group)
                dist.all_gather(parts, x, group)
                dist.broadcast(x, 1, group)
                same(
                    torch.cat([stacked, *parts, x[None]]).float(),
                    wanted.float().repeat(3, 1)[[*range(2 * n), 1]],
                )

            whole, part = values(rank, rank.rank, n * count), torch.empty(count)
            work = dist.reduce_scatter_tensor(part, whole.view(n, -1), Op.AVG, group, True)
            work.get_future().wait()
            same(part, everyones(rank, n * count).mean(0).chunk(n)[rank.rank])
            same(whole, values(rank, rank.rank, n * count))
        mixed = [values(rank, rank.rank, 6, dtype) for dtype in (torch.float32, torch.int64)]
        group.allreduce_coalesced(mixed).wait()
        assert mixed[0].tolist() == mixed[1].tolist() == everyones(rank).sum(0).tolist()
        with pytest.raises(ValueError, match=f"needs {6 * n} of them"):
            dist.all_gather_into_tensor(torch.empty(5), values(rank, 0), group)


def comm_debug_mode_counts_and_traces_hold_the_calls(rank):
    from torch._subclasses import FakeTensorMode
    from torch.distributed.tensor.debug import CommDebugMode

    with yali_group(rank) as group:
        x = values(rank, rank.rank)
        with CommDebugMode() as mode:
            dist.all_reduce(x, group=group)
            functional.all_reduce(x, "sum", group).wait()
            dist.barrier(group)
        assert sorted(mode.get_comm_counts().values()) == [1, 1]
        with expect_kernels(group, ran=False), FakeTensorMode():
            import torch.distributed._tools.fake_collectives

            dist.all_reduce(torch.ones(4, device=rank.device), group=group)


def compiled_code_may_call_the_group(rank):
    compiled = []

    def compiler(graph, inputs):
        compiled.append(graph)
        return graph

    with yali_group(rank) as group:

        def whole(x):
            y = x * 2
            dist.all_reduce(y, group=group)
            return y + 1

        def broken(x):
            y = (x * 2).view(2, 3).T
            dist.all_reduce(y, group=group, async_op=True).wait()  # torch cannot trace this one.
            return y.T.flatten() + 1

        for function, graphs in (whole, 1), (broken, 2):
            compiled.clear()
            run = torch.compile(function, backend=compiler, fullgraph=graphs == 1)
            with expect_kernels(group, _uses_kernels(rank)):
                same(run(values(rank, rank.rank)), everyones(rank).sum(0) * 2 + 1)
            assert len(compiled) == graphs


def autograd_hears_of_a_call_as_it_does_from_torchs_own_backends(rank):
    with yali_group(rank) as group:
        leaf = values(rank, rank.rank).requires_grad_()
        for op in Op.SUM, Op.AVG:
            dist.all_reduce(x := leaf * 1, op, group)
            with pytest.warns(UserWarning, match="autograd kernel was not registered"):
                x.sum().backward()
        if _uses_kernels(rank):
            product = leaf * (factor := values(rank, 0))
            dist.all_reduce(factor, group=group)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                product.sum().backward()


def a_premultiplied_sum_is_right_on_every_route(rank):
    n, dtype = rank.world, torch.bfloat16
    wanted = everyones(rank, 2 * n, dtype).sum(0) / 2
    with yali_group(rank) as group:
        for factor, async_op in (0.5, False), (torch.tensor([0.5]).to(rank.device, dtype), True):
            options = {"op": dist._make_nccl_premul_sum(factor), "async_op": async_op}
            x, y, whole = (values(rank, rank.rank, 2 * n, dtype) for _ in range(3))
            part = torch.empty_like(x[:2])
            with expect_kernels(group, _uses_kernels(rank)):
                works = [dist.all_reduce(x, group=group, **options)]
                works += [dist.reduce_scatter_tensor(part, whole, group=group, **options)]
            works += [dist.reduce(y, 1, group=group, **options)]
            for work in filter(None, works):
                work.wait()
            same(x, wanted)
            same(part, wanted.chunk(n)[rank.rank])
            same(whole, values(rank, rank.rank, 2 * n, dtype))
            same(y, wanted if rank.rank == 1 else whole)


def a_barrier_does_not_pair_with_another_threads_collective(rank):
    """As beside an asynchronous checkpoint. The ranks come to the two in opposite orders."""
    x = values(rank, rank.rank)
    with yali_group(rank, seconds=20) as group, ThreadPoolExecutor(1) as thread:
        time.sleep(0.1 * (rank.rank == 0))
        call = thread.submit(
            lambda: (time.sleep(0.3 * bool(rank.rank)), dist.all_reduce(x, group=group))
        )
        time.sleep(0.1 * (rank.rank == 0))
        dist.barrier(group)
        call.result()
    same(x, everyones(rank).sum(0))


def a_barrier_waits_for_its_own_threads_calls(rank):
    with yali_group(rank) as group:
        x = values(rank, rank.rank, 1 << 22)
        dist.all_reduce(x, Op.AVG, group, async_op=True)
        dist.barrier(group)
        same(x.clone(), everyones(rank, 1 << 22).mean(0))


def an_async_barrier_returns_before_its_threads_calls_end(rank):
    x, word = values(rank, rank.rank), torch.zeros(1)
    with yali_group(rank, seconds=10) as group:
        if rank.rank == 1:
            dist.recv(word, 0, group)
        works = dist.reduce(x, 0, group=group, async_op=True), dist.barrier(group, async_op=True)
        if rank.rank == 0:
            dist.send(word, 1, group)
        works[1].wait()
        assert rank.rank or torch.equal(x, everyones(rank).sum(0))


def aborting_a_group_does_not_wait_for_its_barrier(rank):
    """The others come to the barrier only once rank 0's abort has returned."""
    group = dist.new_group(backend="yali", timeout=timedelta(seconds=10))
    if rank.rank == 0:
        work = dist.barrier(group, async_op=True)
        group.abort()
        assert not work.is_completed()
    rank.barrier()
    if rank.rank:
        work = dist.barrier(group, async_op=True)
    work.wait()
    rank.barrier()
    dist.destroy_process_group(group)


def a_later_call_follows_an_async_calls_copy_back(rank):
    def slow_copy(*arguments):
        torch.cuda._sleep(50_000_000)
        return torch._C.TensorBase.copy_(*arguments)

    with yali_group(rank) as group:
        for _ in range(2):  # The first loads kernels, which waits for the GPU.
            x, y = values(rank, rank.rank, 12)[::2], values(rank, 0)
            with mock.patch.object(torch.Tensor, "copy_", slow_copy):
                work = dist.all_reduce(x, group=group, async_op=True)
            dist.all_reduce(y, group=group)
            same(x.clone(), everyones(rank, 12).sum(0)[::2])
            work.wait()


def symmetric_memory_is_refused_by_name(rank):
    import torch.distributed._symmetric_memory as symmetric

    with yali_group(rank) as group, pytest.raises(RuntimeError, match='backend="nccl"'):
        x = torch.empty(4) if rank.device == "cpu" else symmetric.empty(4, device=rank.device)
        symmetric.rendezvous(x, group)


def calls_on_our_kernels_follow_what_nccl_has_coalesced(rank):
    """Each reads what the block writes, and only it is waited for."""
    device, peer = torch.device(rank.device), 1 - rank.rank
    with yali_group(rank) as group:
        for async_op in False, True, False:
            x, y = values(rank, rank.rank), values(rank, 9, 12)[::2]
            _be_late(rank)
            with dist._coalescing_manager(group, device, async_ops=True):
                dist.reduce(x, 0, group=group, async_op=True)
            if work := dist.broadcast(x, 0, group, async_op):
                work.wait()
            same(x, everyones(rank).sum(0))
            _be_late(rank)
            batch = [dist.P2POp(dist.isend, x, peer, group), dist.P2POp(dist.irecv, y, peer, group)]
            dist.batch_isend_irecv(batch)
            if work := dist.all_reduce(y, group=group, async_op=async_op):
                work.wait()
            same(y, 2 * x)


def a_replay_waits_for_an_async_call(rank):
    with yali_group(rank, seconds=20) as group:
        x, y, graph = values(rank, 0), values(rank, 0), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(100):  # so that a Comm of the user's would no longer look for a capture
                dist.all_reduce(y.zero_(), group=group)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            dist.all_reduce(y, group=group)
        for turn in range(1, 4):
            x.copy_(values(rank, rank.rank) * turn)
            y.copy_(values(rank, rank.rank) * 100)
            torch.cuda.synchronize()
            time.sleep(0.05 * rank.rank)
            work = dist.all_reduce(x, group=group, async_op=True)
            graph.replay()
            work.wait()
            same(x, everyones(rank).sum(0) * turn)
            same(y, everyones(rank).sum(0) * 100)


def switch_to_the_emulator(rank):
    os.environ.update(EMULATOR)


ANY_ROUTE = [
    every_spelling_of_a_call_takes_one_route,
    a_strided_view_gets_the_result_and_spares_its_neighbours,
    waiting_for_a_coalescing_block_waits_for_its_calls,
    a_functional_result_is_an_input_like_any,
    a_graph_may_wait_for_an_eager_call,
    modes_and_the_profiler_see_each_call_once,
    a_changed_timeout_applies_to_the_next_call,
    autograd_hears_of_a_call_as_it_does_from_torchs_own_backends,
    a_premultiplied_sum_is_right_on_every_route,
]
ON_GLOO = [
    a_barrier_does_not_pair_with_another_threads_collective,
    a_barrier_waits_for_its_own_threads_calls,
    an_async_barrier_returns_before_its_threads_calls_end,
    aborting_a_group_does_not_wait_for_its_barrier,
    symmetric_memory_is_refused_by_name,
    ranks_may_all_send_before_they_receive,
    an_older_torchs_batch_becomes_one_block,
    a_comm_takes_a_functional_result,
    an_async_call_on_the_cpu_returns_before_its_peers_come,
    reductions_that_gloo_has_give_gloos_bits,
    cpu_tensors_have_averages_and_copies_of_any_dtype,
    a_list_of_backends_means_what_it_says,
]
ON_THE_EMULATOR = [a_split_group_is_ours_too, aborting_a_group_ends_its_peers_calls]
ON_A_GPU = [
    aborting_a_group_ends_its_peers_calls,
    ranks_may_all_send_before_they_receive,
    a_comm_takes_a_functional_result,
    async_calls_run_in_order_whatever_their_route,
    an_input_that_is_dropped_outlives_its_async_call,
    calls_are_captured_in_a_graph,
    a_replay_waits_for_an_async_call,
    a_later_call_follows_an_async_calls_copy_back,
    calls_on_our_kernels_follow_what_nccl_has_coalesced,
    symmetric_memory_is_refused_by_name,
    a_bound_device_lets_groups_split,
    a_list_of_backends_means_what_it_says,
]
WITH_THE_COMPILER = [
    comm_debug_mode_counts_and_traces_hold_the_calls,
    compiled_code_may_call_the_group,
]


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_cpu_tensors(world, tmp_path):
    on_the_emulator = [switch_to_the_emulator, *ANY_ROUTE, *ON_THE_EMULATOR]
    run_forked(world, ANY_ROUTE + ON_GLOO + on_the_emulator, tmp_path, timeout=120)


@pytest.mark.slow
def test_torchs_compiler_and_debug_modes(tmp_path):
    run_forked(2, WITH_THE_COMPILER, tmp_path, imports=["torch._dynamo"], env=EMULATOR)


@pytest.mark.gpu
def test_gpu_tensors(tmp_path):
    scenarios = [each_process_is_a_host_to_nccl, *ANY_ROUTE, *WITH_THE_COMPILER, *ON_A_GPU]
    launch("torchrun", 2, scenarios, tmp_path, device=0).check()
