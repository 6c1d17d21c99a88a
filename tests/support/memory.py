"""Arrays at chosen offsets between guard bytes, on the CPU or a GPU."""

import numpy as np

GUARD = 256


class Arena:
    """A block of bytes on one device, with a copy on the host of what it must hold."""

    def __init__(self, device, nbytes, rng):
        self.wanted = np.frombuffer(rng.bytes(nbytes + 2 * GUARD), np.uint8).copy()
        self._device = device
        if device == "cpu":
            raw = np.empty(self.wanted.size + GUARD, np.uint8)
            start = -raw.ctypes.data % GUARD
            self._bytes = raw[start : start + self.wanted.size]
        else:
            import torch

            self._bytes = torch.empty(self.wanted.size, dtype=torch.uint8, device=device)

    def _span(self, offset, count, dtype):
        size = np.dtype(dtype).itemsize
        return slice(GUARD + offset * size, GUARD + (offset + count) * size)

    def expect(self, offset, values):
        """Note that these values belong `offset` elements in."""
        self.wanted[self._span(offset, values.size, values.dtype)] = values.view(np.uint8)

    def upload(self):
        if self._device == "cpu":
            self._bytes[:] = self.wanted
        else:
            import torch

            self._bytes.copy_(torch.from_numpy(self.wanted))

    def array(self, offset, count, dtype):
        part = self._bytes[self._span(offset, count, dtype)]
        if self._device == "cpu":
            return part.view(dtype)
        import torch

        return part.view(getattr(torch, dtype))

    def download(self):
        return self._bytes.copy() if self._device == "cpu" else self._bytes.cpu().numpy()

    def split(self, offset, count, dtype):
        """The array's values now, and whether every byte around it is as expected."""
        now, span = self.download(), self._span(offset, count, dtype)
        values = now[span].copy().view(dtype)
        now[span] = self.wanted[span]
        return values, np.array_equal(now, self.wanted)
