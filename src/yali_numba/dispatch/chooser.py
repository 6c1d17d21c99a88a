"""From a message to a plan: overrides first, then the table, then defaults, and last the fit."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..kernels.layout import MAX_LANES, SLOT_UNIT, STAGES, VECTOR
from ..kernels.variant import SHARDED, packet_capacity
from ..sizes import divide_up, format_size, round_up
from .fit import SMALLEST_GOOD_SLOT, fit
from .overrides import Override
from .plan import NCCL, Plan
from .table import Message, Table

_DEFAULT_LANES = 16
# YALI's rule for flash: a CTA for each of a lane's tiles, within these bounds.
_FLASH_TILE_BYTES = 512 * STAGES * VECTOR
_FLASH_CTAS = (4, 32)
_PACKET_TILE_BYTES = 64 * VECTOR


def rank_bytes(message: Message) -> int:
    """The size of the smaller of send and recv."""
    sharded = message.collective in SHARDED
    return message.nbytes // message.world if sharded else message.nbytes


@dataclass(frozen=True)
class Chooser:
    """Every field is agreed at set-up, so all ranks plan alike."""

    table: Table
    variables: Mapping[str, Override]
    most_blocks: Mapping[str, int]  # per rank, by kernel

    @property
    def names_nccl(self) -> bool:
        """Whether any call may go to NCCL without an argument that says so."""
        if "kernel" in self.variables:
            return bool(self.variables["kernel"].value == NCCL)
        return any(entry.get("use") == NCCL for entry in self.table.sections["kernel"])

    def why_nccl(self, message: Message, arguments: Mapping[str, Override]) -> str | None:
        """What hands this call to NCCL, if anything does."""
        if fixed := arguments.get("kernel") or self.variables.get("kernel"):
            return str(fixed) if fixed.value == NCCL else None
        return self._by_table(message) if self._listed_kernel(message) == NCCL else None

    def choose(self, message: Message, arguments: Mapping[str, Override]) -> Plan:
        """The plan for our own kernels, where `why_nccl` has no answer or does not apply."""
        kernel, fixed = self._kernel(message, arguments)
        # The packet kernel has one more block, for headers.
        most_blocks = self.most_blocks[kernel] - (kernel == "packet")
        return fit(self._wish(message, kernel, fixed), message.world, most_blocks, fixed)

    def _listed_kernel(self, message: Message) -> str:
        return self.table.lookup("kernel", "use", message) or "stream"

    def _by_table(self, message: Message) -> str:
        return f"table {self.table.name} at {format_size(message.nbytes)}"

    def _kernel(
        self, message: Message, arguments: Mapping[str, Override]
    ) -> tuple[str, dict[str, Override]]:
        """The kernel, and the overrides that bear on it."""
        fixed = {**self.variables, **arguments}
        if "kernel" in fixed and fixed["kernel"].value == NCCL:
            if "kernel" in arguments:
                raise ValueError(
                    'this plan for NCCL is from another Comm; call plan(kernel="nccl") on this one'
                )
            del fixed["kernel"]
        capacity = packet_capacity(message.world)
        too_large = rank_bytes(message) > capacity
        if "kernel" in fixed:
            kernel = fixed["kernel"].value
            if kernel == "packet" and too_large:
                raise ValueError(
                    f"{fixed['kernel']} cannot carry {format_size(rank_bytes(message))}: its limit "
                    f"at {message.world} ranks is {format_size(capacity)}; use flash or stream"
                )
        else:
            kernel = self._listed_kernel(message)
            if kernel == NCCL or (kernel == "packet" and too_large):
                kernel = "flash"

        # A variable speaks for calls of every size, so it passes over a kernel that has no such
        # setting. An argument speaks for this call.
        unused = {"packet": "slot_bytes", "stream": "ctas_per_lane"}.get(kernel, "")
        if unused in arguments and arguments[unused].value != 1:
            raise ValueError(
                f"{arguments[unused]} does not apply to {kernel}, which is the kernel for this "
                "call; leave it out, or choose another with kernel="
            )
        fixed.pop(unused, None)
        return kernel, fixed

    def _wish(self, message: Message, kernel: str, fixed: Mapping[str, Override]) -> Plan:
        def setting(name: str, default: int) -> int:
            if name in fixed:
                return int(fixed[name].value)
            return int(self.table.lookup(kernel, name, message) or default)

        nbytes, ctas, slot_bytes = max(1, rank_bytes(message)), 1, 0
        if kernel == "packet":
            tiles = divide_up(nbytes, _PACKET_TILE_BYTES)
            lanes = setting("lanes", min(tiles, MAX_LANES))
            ctas = setting("ctas_per_lane", divide_up(tiles, lanes))
        else:
            lanes = setting("lanes", _DEFAULT_LANES)
            slot_bytes = setting("slot_bytes", SMALLEST_GOOD_SLOT)
            if "slot_bytes" not in fixed:
                slot_bytes = min(slot_bytes, round_up(max(1, message.nbytes), SLOT_UNIT))
        if kernel == "flash":
            tiles = divide_up(nbytes, lanes * _FLASH_TILE_BYTES)
            ctas = setting("ctas_per_lane", min(max(tiles, _FLASH_CTAS[0]), _FLASH_CTAS[1]))

        reason = self._by_table(message)
        if fixed:
            reason = f"{', '.join(map(str, fixed.values()))}; otherwise {reason}"
        return Plan(
            kernel=kernel, lanes=lanes, ctas_per_lane=ctas, slot_bytes=slot_bytes, reason=reason
        )
