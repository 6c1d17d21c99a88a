"""link_check: set-up's test of the links. It fills the peers' workspaces, and compares its own.

Each page is cut into stripes that different peers write, so every pair tries every page. A block
raises a flag behind its pages, as the other kernels do, and so data that lags its flag is caught.
A flag that does not come in time is only reported: the peer may just have started late.
"""

from numba import cuda

from ..device import ptx
from ..device.ptx import device
from ..device.turns import LOW_32_BITS
from ..device.wait import BACKOFF_NS
from ..protocol.layout import FLAG_LATE, MAX_RANKS, MISREAD, MISWRITTEN, REPORT_BYTES, VECTOR, WORD
from ..protocol.layout import WORKSPACE_BYTES as SIZE
from ..protocol.variant import Variant
from .link_check_spec import LinkCall

SPREAD = 0x9E37_79B1  # odd, so that no two places get the same pattern


@cuda.jit
def link_check(variant: Variant, call: LinkCall) -> None:
    peer = cuda.threadIdx.x
    is_peer = peer < call.world and peer != call.rank
    if call.writes:
        page = first_page(call)
        while page < call.end:
            owner = (call.rank + hop(variant, call, page)) % call.world
            place = place_in(owner, page)
            ptx.store_vector(call.workspaces + place, pattern(call, call.rank, place))
            page += cuda.gridDim.x * call.step
        # One thread signals for the whole block, so all its threads must be done first.
        cuda.syncthreads()
        if is_peer:
            ptx.store(flag(call, call.rank, peer), call.seed, "release", "sys")

    if call.compares and ptx.syncthreads_and(not is_peer or wait_for_flag(call, peer)):
        page = first_page(call)
        while page < call.end:
            ahead = hop(variant, call, page)
            sender = (call.rank + call.world - ahead) % call.world
            if not holds_pattern(call, sender, place_in(call.rank, page)):
                report(call, sender, MISWRITTEN)
            owner = (call.rank + ahead) % call.world
            if call.reads_back and not holds_pattern(call, call.rank, place_in(owner, page)):
                report(call, owner, MISREAD)
            page += cuda.gridDim.x * call.step


@device
def first_page(call: LinkCall) -> int:
    return call.start + cuda.blockIdx.x * call.step


@device
def hop(variant: Variant, call: LinkCall, page: int) -> int:
    """How many ranks lie between the writer of this thread's stripe and its owner."""
    stripe = cuda.threadIdx.x // (variant.threads // MAX_RANKS)
    return 1 + (stripe + page // call.step + call.turn) % (call.world - 1)


@device
def place_in(owner: int, page: int) -> int:
    return owner * SIZE + page + cuda.threadIdx.x * VECTOR


@device
def pattern(call: LinkCall, sender: int, place: int) -> tuple[int, int]:
    word = call.seed ^ (place + sender) * SPREAD ^ -call.turn
    return word, ~word


@device
def holds_pattern(call: LinkCall, sender: int, place: int) -> bool:
    low, high = ptx.load_vector(call.workspaces + place)
    wanted = pattern(call, sender, place)
    wrong = low ^ wanted[0] | high ^ wanted[1]
    # By halves, since the emulator loads a word without its sign.
    return (wrong | wrong >> 32) & LOW_32_BITS == 0


@device
def flag(call: LinkCall, sender: int, owner: int) -> int:
    index = cuda.blockIdx.x * MAX_RANKS + sender
    return call.workspaces + owner * SIZE + call.flags + index * WORD


@device
def wait_for_flag(call: LinkCall, peer: int) -> bool:
    deadline = ptx.clock_ns() + call.timeout_ns
    arrived = ptx.load(flag(call, peer, call.rank), "acquire", "sys") == call.seed
    while not arrived and ptx.clock_ns() < deadline:
        ptx.sleep_ns(BACKOFF_NS)
        arrived = ptx.load(flag(call, peer, call.rank), "acquire", "sys") == call.seed
    if not arrived:
        report(call, peer, FLAG_LATE)
    return arrived


@device
def report(call: LinkCall, peer: int, fault: int) -> None:
    ptx.store(call.reports + peer * REPORT_BYTES + fault, 1, "relaxed", "sys")
