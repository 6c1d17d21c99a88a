"""Where everything lives: a launch's arguments, and the three kinds of memory that they point to.

Every region has a fixed place, whatever the kernel and plan, because a fast rank starts its next
call while a peer still reads the last.
"""

from typing import NamedTuple

from ..sizes import KiB, MiB

MAX_RANKS = 8
MAX_LANES = 128
MAX_BLOCKS = 1024

WORD = 8
VECTOR = 16
LINE = 128
WARP = 32


class Call(NamedTuple):
    """One rank's arguments to one launch. All are 64-bit integers."""

    send: int
    recv: int
    send_region: int  # how peers address `send`: PRIVATE, EVERYWHERE or a row of REGION_SHIFTS
    recv_region: int
    nbytes: int  # of the smaller of `send` and `recv`
    signature: int  # all else that ranks must agree on
    root: int
    slot_bytes: int
    ring_lanes: int
    leaves_room: int  # whether two grids like this one fit in the Comm's half of the GPU
    rank: int
    workspaces: int  # all ranks' workspaces lie side by side from this address
    state: int
    board: int
    timeout_ns: int


PRIVATE = -1  # peers cannot address the array
EVERYWHERE = 0  # peers use the same address as its owner

# The workspace: peers write it, and only its owner reads it.

HEADERS = 0  # [call parity][sender]
HEADER_BYTES = 4 * WORD

EXIT_FLAGS = 4 * KiB  # [block][sender]
COUNTERS = EXIT_FLAGS + MAX_BLOCKS * LINE  # [lane][writer]: a ring's sequence, and a credit

PACKETS = 2 * MiB  # [call parity][sender][half of a vector][vector]
PACKET_BYTES = 8 * MiB

RINGS = PACKETS + PACKET_BYTES  # [lane][sender, less the owner][slot]
RING_BYTES = 48 * MiB
# A power of two. Lanes that exchange data keep in step, so more would only crowd the cache.
RING_SLOTS = 2
SLOT_UNIT = 256

WORKSPACE_BYTES = RINGS + RING_BYTES

# The state: in the rank's own GPU memory, and touched by no other rank.

TICKET = 0  # calls finished, times TICKETS_PER_CALL
TICKET_SHIFT = MAX_BLOCKS.bit_length()
TICKETS_PER_CALL = 1 << TICKET_SHIFT
FAILED = TICKET + WORD
LANE_ORIGINS = LINE  # [lane]: slots that the lane has filled over all calls
REGION_SHIFTS = LANE_ORIGINS + MAX_LANES * WORD  # [region][peer]: its address, less ours
MAX_REGIONS = 4096
STATE_BYTES = REGION_SHIFTS + MAX_REGIONS * MAX_RANKS * WORD

# The board: one per group, in host memory, where every rank and every host sees failures.

ALARM = 0
ABORTED = WORD  # [rank]
REPORTS = LINE  # [rank][peer]: what the rank has to say of that peer
REPORT_BYTES = 8 * WORD
WAITED = 0
DISAGREED = WORD
OUR_NBYTES = 2 * WORD
OUR_SIGNATURE = 3 * WORD
THEIR_NBYTES = 4 * WORD
THEIR_SIGNATURE = 5 * WORD
BOARD_BYTES = 64 * KiB

# A block's shared memory.

SOURCES = 0  # [rank]: the addresses that the block reduces
TARGETS = SOURCES + MAX_RANKS * WORD  # [rank]: where the result goes; 0 for nowhere
STAGING = LINE  # [stage][source][thread]: one vector each
STAGES = 3
