"""All that the host knows of each kernel. Other modules ask a spec, and test no name."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from ..util.sizes import KiB, MiB, divide_up, round_up
from .call import Call, NormCall, RingCall, RingNormCall
from .collectives import COLLECTIVES, CollectiveSpec, Message
from .dtypes import Dtype
from .layout import (
    MAX_BLOCKS,
    MAX_LANES,
    NORM_SHARED_BYTES,
    RING_BYTES,
    SLOT_UNIT,
    STAGES,
    STAGING,
    VECTOR,
    mailbox_bytes,
    packet_capacity,
)
from .variant import Variant

DEFAULT_KERNEL = "stream"  # and the default fallback: it runs every call, on any memory


def source_of(module: str) -> Path:
    """Where a module of device code is. Importing it would load Numba."""
    return Path(getattr(find_spec(module), "origin", ""))


class KernelSpec:
    """The defaults suit a kernel with no shared memory and no arguments of its own."""

    name: str  # also that of its `@cuda.jit` function
    collective = "allreduce"  # what tools run it with
    call_type: type[Call] = Call
    settings: tuple[str, ...] = ("lanes", "ctas_per_lane")  # of its plans and table entries
    header_blocks = 0  # launched beyond those of the plan, only to swap headers
    optional = False  # whether a Comm with no room for its grid is made, and passes over it
    ring_per_lane = False  # otherwise it uses as many rings as there is room for
    direct = False  # whether it works in peers' arrays, and so needs a fallback for private ones
    # If it can be a fallback: its device function `(variant, call, number) -> ok`, which does a
    # block's work once the headers have matched.
    body = ""
    one_shot = False  # whether its traffic goes by `rank_bytes`, whatever the collective
    # Sizes that take it through all its steps, on a GPU and on the emulator, and for a picture.
    check_bytes, emulated_check_bytes, trace_bytes = 128 * KiB, 1 * KiB, 64
    # For a trace, by function: whether it is a "copy", "reduce", "wait" or "signal", and a label.
    steps: ClassVar[Mapping[str, tuple[str, str]]] = {}

    @property
    def module(self) -> str:
        return f"yali_numba.kernels.{self.name}"

    @property
    def source(self) -> Path:
        return source_of(self.module)

    def runs(self, collective: CollectiveSpec, dtype: Dtype) -> bool:
        return len(collective.arrays) == 2

    def capacity(self, message: Message) -> int:
        """The most `rank_bytes` that it carries in a message of this kind."""
        return sys.maxsize

    def carries(self, message: Message) -> bool:
        return message.rank_bytes <= self.capacity(message)

    def threads(self, world: int) -> int:
        return 64

    def registers(self, world: int) -> int:
        """It is assembled under this limit, so that grids can be planned before it is compiled."""
        return 128

    def batch(self, world: int) -> int:
        return 1

    def shared_bytes(self, variant: Variant) -> int:
        return 0

    def default_lanes(self, message: Message) -> int:
        return 16

    def default_ctas(self, message: Message, lanes: int) -> int:
        return 1

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        """How many of a plan's blocks have work. No others are launched."""
        return min(blocks, divide_up(message.rank_bytes, threads * VECTOR))

    def arguments(self, message: Message, blocks: int, slot_bytes: int) -> dict[str, int]:
        """What its `call_type` adds to `Call`, other than arrays."""
        return {}

    def variant(
        self, collective: str, dtype: Dtype, op: str | None, world: int, fallback: str | None = None
    ) -> Variant:
        """What a GPU runs for such calls."""
        spec = COLLECTIVES[collective]
        return Variant(
            *(self.name, collective, dtype, op if spec.reduces else None, world),
            threads=self.threads(world),
            fallback=fallback or DEFAULT_KERNEL if self.direct else None,
            batch=self.batch(world),
            scatters=spec.scatters,
            gathers=spec.gathers,
            rooted=spec.rooted,
            **spec.epilogues,
        ).simplest()


class Packet(KernelSpec):
    name, body = "packet", "run_packet"
    header_blocks = 1
    one_shot = True
    steps: ClassVar = {
        "push_packets": ("copy", "push packets"),
        "take": ("reduce", "reduce, and zero the packets"),
        "poll_packets": ("wait", "wait for packets"),
    }

    def capacity(self, message: Message) -> int:
        return packet_capacity(message.world)

    def default_lanes(self, message: Message) -> int:
        return min(divide_up(max(1, message.rank_bytes), KiB), MAX_LANES)

    def default_ctas(self, message: Message, lanes: int) -> int:
        return divide_up(max(1, message.rank_bytes), lanes * KiB)


class Push(KernelSpec):
    name, module, body = "push", "yali_numba.kernels.push", "run_push"
    header_blocks = 1
    one_shot = True
    steps: ClassVar = {
        "read_shares": ("copy", "read send"),
        "put": ("copy", "put in a peer's mailbox"),
        "take_all": ("wait", "wait for mail"),
        "exchange": ("reduce", "write the result, and empty the mailboxes"),
    }

    def runs(self, collective: CollectiveSpec, dtype: Dtype) -> bool:
        """It changes one NaN into another, which only a reduction of floats may do."""
        reduces_floats = super().runs(collective, dtype) and collective.reduces and dtype.is_float
        return reduces_floats and not (self.one_shot and collective.sharded)

    def capacity(self, message: Message) -> int:
        return mailbox_bytes(message.world)

    def threads(self, world: int) -> int:
        return 256 if world <= 2 else 128 if world <= 4 else 64

    def registers(self, world: int) -> int:
        return 40 if world <= 2 else 48 if world <= 4 else 64

    def _tiles(self, message: Message, threads: int) -> int:
        nbytes = message.rank_bytes if self.one_shot else message.share_bytes
        return divide_up(max(1, nbytes), threads * VECTOR)

    def default_lanes(self, message: Message) -> int:
        """With the CTAs, a vector for each thread. With few lanes, fitting gives up little."""
        return min(self._tiles(message, self.threads(message.world)), 4)

    def default_ctas(self, message: Message, lanes: int) -> int:
        return divide_up(self._tiles(message, self.threads(message.world)), lanes)

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        return _in_even_turns(self._tiles(message, threads), blocks)


class Push2(Push):
    name, body = "push2", "run_push2"
    one_shot = False
    trace_bytes = 256

    def capacity(self, message: Message) -> int:
        whole = mailbox_bytes(message.world)
        return whole if message.spec.sharded else whole // 2 * message.world

    def threads(self, world: int) -> int:
        return 128 if world <= 2 else 64

    def registers(self, world: int) -> int:
        return 64 if world <= 4 else 128


class Stream(KernelSpec):
    name, body = "stream", "run_lane"
    call_type: type[Call] = RingCall
    settings: tuple[str, ...] = ("lanes", "slot_bytes")
    ring_per_lane = True
    check_bytes, emulated_check_bytes, trace_bytes = 64 * MiB, 8 * KiB, 1536
    steps: ClassVar = {
        "scatter_pieces": ("copy", "copy into a peer's ring"),
        "gather_pieces": ("copy", "copy out of the ring"),
    }

    def threads(self, world: int) -> int:
        """A thread stages a vector of every rank's, so more ranks mean fewer threads in 48 KiB."""
        return 256 if world <= 4 else 128

    def registers(self, world: int) -> int:
        return 128 if world > 4 else 80 if world > 2 else 64

    def shared_bytes(self, variant: Variant) -> int:
        return STAGING + STAGES * variant.sources * variant.tile_bytes

    def arguments(self, message: Message, blocks: int, slot_bytes: int) -> dict[str, int]:
        return {"slot_bytes": slot_bytes, "ring_lanes": blocks}

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        """As `make_schedule` in the kernel cuts a message into pieces."""
        if message.spec.sharded or (message.spec.reduces and message.world <= 2):
            return min(blocks, divide_up(message.rank_bytes, slot_bytes))
        return min(blocks, divide_up(min(message.share_bytes, message.nbytes), slot_bytes // 2))


class Staged(Stream):
    name, body = "staged", "run_rounds"
    check_bytes, emulated_check_bytes, trace_bytes = 32 * MiB, 4 * KiB, 1 * KiB
    steps: ClassVar = {"copy_all": ("copy", "copy into or out of the workspaces")}

    def runs(self, collective: CollectiveSpec, dtype: Dtype) -> bool:
        return super().runs(collective, dtype) and not collective.rooted

    def shared_bytes(self, variant: Variant) -> int:
        return STAGING + STAGES * variant.world * variant.tile_bytes

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        piece = self.arguments(message, blocks, slot_bytes)["slot_bytes"]
        return min(blocks, divide_up(message.share_bytes, piece))

    def arguments(self, message: Message, blocks: int, slot_bytes: int) -> dict[str, int]:
        """Slots shrink until all rounds are alike, since a short one pays for the same barriers."""
        share = max(1, message.share_bytes)
        pieces = round_up(divide_up(share, slot_bytes), blocks)
        return {"slot_bytes": round_up(divide_up(share, pieces), SLOT_UNIT), "ring_lanes": blocks}


class Flash(Stream):
    name, body = "flash", ""
    settings = ("lanes", "ctas_per_lane", "slot_bytes")
    direct = True
    ring_per_lane = False
    check_bytes, emulated_check_bytes, trace_bytes = 16 * MiB, 4 * KiB, 2 * KiB

    def shared_bytes(self, variant: Variant) -> int:
        fallback = KERNELS[variant.fallback or DEFAULT_KERNEL]
        return max(super().shared_bytes(variant), fallback.shared_bytes(variant))

    def default_ctas(self, message: Message, lanes: int) -> int:
        """YALI's rule: one for each of a lane's tiles, which there have 512 threads."""
        return min(max(divide_up(message.rank_bytes, lanes * 512 * STAGES * VECTOR), 4), 32)

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        variant = replace(self.variant(*message[:2], "sum", message.world), threads=threads)
        one_shot = variant.is_allreduce and message.nbytes <= variant.one_shot_limit
        nbytes = message.nbytes if one_shot else message.share_bytes
        return min(blocks, divide_up(nbytes, variant.tile_bytes))


class Norm(KernelSpec):
    """What the kernels of allreduce_rmsnorm have in common."""

    collective = "allreduce_rmsnorm"
    steps: ClassVar = {
        "accumulate": ("reduce", "sum the squares"),
        "normalise_last": ("reduce", "normalise a row"),
    }

    def runs(self, collective: CollectiveSpec, dtype: Dtype) -> bool:
        return collective.normalises and collective.takes(dtype)

    def batch(self, world: int) -> int:
        """A block moves a row of 4096 16-bit elements at once."""
        return 8 * KiB // (self.threads(world) * VECTOR)

    def arguments(self, message: Message, blocks: int, slot_bytes: int) -> dict[str, int]:
        row_bytes = message.row_bytes if message.tokens else 0
        return {"tokens": message.tokens, "row_bytes": row_bytes, "aligned": False}


class PushNorm(Norm):
    name, call_type = "push_norm", NormCall
    header_blocks, optional = 1, True
    one_shot = True
    trace_bytes = 256
    steps: ClassVar = Norm.steps | {
        "read_batch": ("copy", "read send, the residual or the weight"),
        "put_batch": Push.steps["put"],
        "take_batch": Push.steps["take_all"],
    }

    def capacity(self, message: Message) -> int:
        """In a mailbox each row is padded to whole vectors."""
        room = mailbox_bytes(message.world)
        if not self.one_shot:
            chunk = self.variant(*message[:2], "sum", message.world).chunk_bytes
            room = (room // 2 & -chunk) * message.world
        return room // round_up(message.row_bytes, VECTOR) * message.row_bytes

    def threads(self, world: int) -> int:
        return 256

    def registers(self, world: int) -> int:
        return 80 if self.one_shot and world > 2 else 64

    def batch(self, world: int) -> int:
        """One shot holds a batch from every peer in registers."""
        return 1 if self.one_shot and world > 4 else super().batch(world)

    def shared_bytes(self, variant: Variant) -> int:
        return NORM_SHARED_BYTES

    def _rows_at_most(self, message: Message) -> int:
        """A plan does not know the rows' length, and a real model's are no shorter than this."""
        return min(divide_up(max(1, message.nbytes), KiB), MAX_BLOCKS)

    def default_lanes(self, message: Message) -> int:
        return min(self._rows_at_most(message), 4)

    def default_ctas(self, message: Message, lanes: int) -> int:
        return divide_up(self._rows_at_most(message), lanes)

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        return _in_even_turns(max(1, message.tokens), blocks)


class Push2Norm(PushNorm):
    name = "push2_norm"
    one_shot = False


class StagedNorm(Norm, Staged):
    name, body, call_type = "staged_norm", "", RingNormCall

    def registers(self, world: int) -> int:
        return 80 if world <= 4 else 128

    def shared_bytes(self, variant: Variant) -> int:
        return max(super().shared_bytes(variant), NORM_SHARED_BYTES)

    def busy_blocks(self, message: Message, blocks: int, slot_bytes: int, threads: int) -> int:
        return self.arguments(message, blocks, slot_bytes)["ring_lanes"]

    def arguments(self, message: Message, blocks: int, slot_bytes: int) -> dict[str, int]:
        """A slot holds whole rows: at least one, even if there is then room for fewer lanes."""
        share, row = divide_up(message.tokens, message.world), message.row_bytes
        lanes = min(blocks, RING_BYTES // (message.world * max(row, slot_bytes)))
        pieces = round_up(divide_up(max(1, share), max(1, slot_bytes // row)), lanes)
        rows = divide_up(max(1, share), pieces)
        return super().arguments(message, blocks, slot_bytes) | {
            "slot_bytes": rows * row,
            "ring_lanes": min(lanes, divide_up(max(1, share), rows)),
            "share_rows": share,
            "slot_rows": rows,
        }


def _in_even_turns(pieces: int, blocks: int) -> int:
    """The fewest blocks that take no more turns: a last turn for some blocks only is as slow."""
    return divide_up(pieces, divide_up(pieces, blocks))


_SPECS = Packet, Flash, Stream, Push, Push2, Staged, PushNorm, Push2Norm, StagedNorm
KERNELS: dict[str, KernelSpec] = {spec.name: spec() for spec in _SPECS}
# It also serves a lone rank with no protocol at all, which is how a norm follows NCCL's sum.
LOCAL_NORM = StagedNorm.name


def variants_for(message: Message, op: str | None) -> list[Variant]:
    """All that any plan could run for messages of this kind, whatever their size."""
    collective, dtype, world = message.collective, message.dtype, message.world
    able = kernels_for(collective, dtype)
    return [
        spec.variant(collective, dtype, op, world, fallback)
        for spec in able
        for fallback in ([other.name for other in able if other.body] if spec.direct else [None])
    ]


def kernels_for(collective: str, dtype: Dtype) -> list[KernelSpec]:
    return [spec for spec in KERNELS.values() if spec.runs(COLLECTIVES[collective], dtype)]


def device_code(variant: Variant, load: Callable[[str], Any]) -> tuple[Any, Variant, Any]:
    """A variant's kernel, the variant with its epilogues' modules, and its fallback's body or None.

    `load` imports a module of device code, for the compiler or for the emulator.
    """
    spec, other = KERNELS[variant.kernel], KERNELS.get(variant.fallback or "")
    if variant.norm:
        variant = replace(variant, norm=load(variant.norm), quantiser=load(variant.quantiser))
    fallback = getattr(load(other.module), other.body) if other else None
    return getattr(load(spec.module), spec.name), variant, fallback
