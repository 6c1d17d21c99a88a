"""Memory for NCCL to reduce into, where a call has no array for that."""

from collections.abc import Callable

_SMALLEST_BYTES = 1 << 16


class Scratch:
    def __init__(self, allocate: Callable[[int], list[int]]) -> None:
        """`allocate` gives an address for each rank driven here, which lasts until the Comm closes.

        A captured graph may still use an outgrown one. Each is twice the last or more, so they add
        up to less than four times the largest request.
        """
        self._allocate = allocate
        self._addresses: list[int] = []
        self._nbytes = 0

    def addresses(self, nbytes: int) -> list[int]:
        if not self._addresses or nbytes > self._nbytes:
            nbytes = max(nbytes, 2 * self._nbytes, _SMALLEST_BYTES)
            self._addresses, self._nbytes = self._allocate(nbytes), nbytes
        return self._addresses
