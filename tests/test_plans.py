"""The dispatcher: YALI's raw values, their fit to a GPU, and overrides."""

import dataclasses
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import yali_numba as yali
from yali_numba.collectives import Message
from yali_numba.dispatch.chooser import Chooser
from yali_numba.dispatch.overrides import from_arguments
from yali_numba.dispatch.table import load_table, shipped_tables
from yali_numba.protocol import layout
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.protocol.layout import packet_capacity
from yali_numba.runtime.signature import Signature
from yali_numba.util.sizes import GiB, KiB, MiB

from support.reference import COLLECTIVES, DTYPES, KERNELS, WITH_SLOTS, kernels_for

YALI = Path(__file__).parent / "released" / "c52d1a3" / "tables" / "nvlink.toml"


def chooser(table="nvlink", most_blocks=132):
    return Chooser(load_table(table), {}, dict.fromkeys(KERNELS, most_blocks))


def message(nbytes, dtype="fp32", world=2):
    return Message("allreduce", as_dtype(dtype), nbytes, world)


def raw(nbytes, dtype="fp32", table="nvlink", **overrides):
    """The plan as the table asks for it, before it is made to fit."""
    with mock.patch("yali_numba.dispatch.chooser.fit", lambda wanted, *limits: wanted):
        return chooser(table).choose(message(nbytes, dtype), from_arguments(**overrides))


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [
        ("fp32", [16, 16, 64, 16, 64, 128]),
        ("fp16", [16, 32, 32, 16, 32, 128]),
        ("bf16", [16, 32, 32, 16, 32, 128]),
    ],
)
def test_nvlink_has_yalis_flash_lanes_and_switch_point(dtype, lanes):
    for row, limit in enumerate([256 * KiB, MiB, 4 * MiB, 16 * MiB, 64 * MiB]):
        assert raw(limit, dtype, kernel="flash").lanes == lanes[row]
        assert raw(limit + 4, dtype, kernel="flash").lanes == lanes[row + 1]
    sizes = 2 * MiB, 2 * MiB + 4, 64 * MiB, 64 * MiB + 4
    assert [raw(size, dtype).kernel for size in sizes] == ["push", "flash", "flash", "stream"]


def test_where_a_table_is_silent_ctas_per_lane_are_yalis():
    # A lane's tiles of 24 KiB, rounded up: 1, 3, 6, 43 and 342.
    sizes = 256 * KiB, 4 * MiB, 2 * MiB + 256 * KiB, 16 * MiB, GiB
    lanes = 16, 64, 16, 16, 128
    plans = [
        raw(size, table=YALI, kernel="flash", lanes=n) for size, n in zip(sizes, lanes, strict=True)
    ]
    assert [plan.ctas_per_lane for plan in plans] == [4, 4, 6, 32, 32]


def test_nvlink_has_yalis_stream_lanes_and_slots():
    for start, below, lanes in (16 * MiB, 16, 32), (64 * MiB, 32, 64), (128 * MiB, 64, 128):
        assert raw(start - 4, kernel="stream").lanes == below
        assert raw(start, kernel="stream").lanes == lanes
    for limit, slot, above in (8 * MiB, 64, 128), (32 * MiB, 128, 256), (64 * MiB, 256, 1024):
        assert raw(limit, kernel="stream").slot_bytes == slot * KiB
        assert raw(limit + 4, kernel="stream").slot_bytes == above * KiB
    assert [raw(size, kernel="stream").slot_bytes for size in (0, 4, 4096)] == [256, 256, 4096]


def test_ctas_give_way_before_lanes():
    def fitted(most_blocks):
        plan = chooser(YALI, most_blocks).choose(message(64 * MiB), {})
        return plan.lanes, plan.ctas_per_lane

    assert [fitted(2048), fitted(132), fitted(40)] == [(64, 32), (64, 2), (40, 1)]


def test_slots_give_way_before_lanes():
    two, eight = (chooser(YALI).choose(message(GiB, world=world), {}) for world in (2, 8))
    assert (two.lanes, two.slot_bytes) == (128, 128 * KiB)
    assert (eight.lanes, eight.slot_bytes) == (128, 16 * KiB)
    pinned = chooser(YALI).choose(message(GiB, world=8), from_arguments(slot_bytes="64K"))
    assert (pinned.lanes, pinned.slot_bytes) == (54, 64 * KiB)
    assert "cut to fit from 128 lanes x 1 CTA, 1 MiB slots" in two.reason


@settings(max_examples=200)
@given(
    st.sampled_from(shipped_tables()),
    st.integers(2, layout.MAX_BLOCKS),
    st.sampled_from(COLLECTIVES),
    st.sampled_from(DTYPES),
    st.integers(0, 36).flatmap(lambda bits: st.integers(0, 1 << bits)),
    st.integers(1, 8),
    st.sampled_from([None, "flash", "stream"]),
)
def test_every_plan_fits(table, most_blocks, collective, dtype, count, world, kernel):
    nbytes = count * as_dtype(dtype).itemsize
    asked = Message(collective, as_dtype(dtype), nbytes, world)
    plan = chooser(table, most_blocks).choose(asked, from_arguments(kernel=kernel))
    for runs in filter(None, (plan, plan.fallback)):
        assert runs.kernel in kernels_for(collective, dtype)
        has_slots, blocks = runs.kernel in WITH_SLOTS, runs.lanes * runs.ctas_per_lane
        assert 1 <= blocks <= most_blocks - (not has_slots)
        sharded = collective in ("reduce_scatter", "allgather", "alltoall")
        sent = nbytes // (world if sharded else 1)
        if runs.kernel == "packet":
            assert sent <= packet_capacity(world)
        elif not has_slots:
            sent = 2 * asked.share_bytes if runs.kernel == "push2" and not sharded else sent
            assert sent * (world - 1) <= layout.MAILBOX_BUFFER_BYTES
        elif runs.kernel != "flash":
            assert blocks <= plan.lanes * plan.ctas_per_lane
            assert blocks * (world - 1) * layout.RING_SLOTS * runs.slot_bytes <= layout.RING_BYTES


def test_a_rank_needs_at_most_64_mib():
    assert 64 * MiB >= layout.WORKSPACE_BYTES + layout.STATE_BYTES + layout.BOARD_BYTES


@pytest.mark.parametrize(
    "call", [("broadcast", "flash", None, 7), ("reduce_scatter", "flash", "avg", 0)]
)
def test_the_largest_signature_leaves_a_header_room_to_grow(call):
    largest = Signature(*call[:2], "float8_e5m2", layout.MAX_BYTES, *call[2:], 128, 1024, 24 * MiB)
    low, high = largest.pack()
    assert low < 2**56 and high < 2 ** (56 - 16)
    assert Signature.unpack(low, high) == largest


@pytest.fixture
def comm():
    with yali.Comm(["cpu"] * 2, tuning="nvlink") as comm:
        yield comm


def test_a_plan_is_frozen_and_prints_readably(comm):
    plan = comm.plan(2**20, "fp32", lanes=16, ctas_per_lane=2)
    assert str(plan).startswith(
        "flash, 16 lanes x 2 CTAs, 64 KiB slots; on private arrays push, 4 lanes x 63 CTAs ("
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.lanes = 1


def test_a_dtype_may_be_spelled_many_ways(comm):
    ml_dtypes, torch = pytest.importorskip("ml_dtypes"), pytest.importorskip("torch")
    for spelling in "bf16", "BFloat16", ml_dtypes.bfloat16, torch.bfloat16, np.float16, "half":
        assert comm.plan(2**21, spelling).lanes == 32  # float32 would have 64


@pytest.mark.parametrize(
    ("count", "overrides", "error"),
    [
        (2**20, {"kernel": "packet"}, "cannot carry 4 MiB"),
        (2**20, {"kernel": "ring"}, "kernel = 'ring'.*packet, flash, stream"),
        (2**20, {"lanes": 0}, "lanes = 0"),
        (2**20, {"lanes": 129}, "lanes = 129"),
        (2**20, {"lanes": 1.5}, "whole number"),
        (2**20, {"lanes": 128, "ctas_per_lane": 8}, "resident together"),
        (2**20, {"kernel": "stream", "ctas_per_lane": 2}, "does not apply to stream"),
        (2**20, {"kernel": "stream", "slot_bytes": 1000}, "multiple of 256"),
        (2**20, {"kernel": "stream", "lanes": 128, "slot_bytes": MiB}, "lanes times slot size"),
        (16, {"slot_bytes": 256}, "does not apply to push"),
        (16, {"collective": "gather"}, "unknown collective"),
        (5, {"collective": "allgather"}, "multiple of 2"),
        (-1, {}, "count"),
        (1.5, {}, "count"),
    ],
)
def test_a_plan_that_cannot_run_raises(comm, count, overrides, error):
    with pytest.raises((TypeError, ValueError), match=error):
        comm.plan(count, "fp32", **overrides)


def test_a_plan_is_checked_against_the_call_that_uses_it(comm):
    with pytest.raises(ValueError, match="cannot carry"):
        comm.allreduce([np.ones(2**20), np.ones(2**20)], plan=comm.plan(16, "fp32"))


def test_yalis_variables_override_the_table_and_arguments_override_them(monkeypatch):
    monkeypatch.setenv("YALI_KERNEL_MODE", "Flash")
    monkeypatch.setenv("YALI_DEV_LANES", "3")
    monkeypatch.setenv("YALI_DEV_CTAS_PER_LANE", "2")
    monkeypatch.setenv("YALI_DEV_SLOT_BYTES", "4K")
    with yali.Comm(["cpu"] * 2) as comm:
        plan = comm.plan(4, "fp32")
        assert plan == yali.Plan(kernel="flash", lanes=3, ctas_per_lane=2, slot_bytes=4096)
        assert "YALI_DEV_LANES=3" in plan.reason
        plan = comm.plan(4, "fp32", kernel="stream", lanes=5)
        assert plan == yali.Plan(kernel="stream", lanes=5, ctas_per_lane=1, slot_bytes=4096)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("YALI_DEV_LANES", "many")
    with pytest.raises(ValueError, match="YALI_DEV_LANES = 'many'"):
        yali.Comm(["cpu"] * 2)
