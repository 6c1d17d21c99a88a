"""NVML's answers about the stand-in's links."""

from types import SimpleNamespace

import pynvml

_LINKS = 4


class Nvml:
    """A handle is a GPU's place in the machine.

    `pcie` pairs have no NVLink between them. NVML `knows` `"all"`, is `"missing"`, or `"refuses"`.
    """

    def __init__(self, gpus, *, pcie=(), switch=False, knows="all"):
        self._gpus, self._switch, self._knows = gpus, switch, knows
        self._pcie = {frozenset(pair) for pair in pcie}
        self.users = 0

    def install(self, patch):
        for name in [name for name in dir(self) if name.startswith("nvml")]:
            patch.setattr(pynvml, name, getattr(self, name))

    def _linked(self, gpu, peer):
        return gpu != peer and frozenset((gpu, peer)) not in self._pcie

    def nvmlInit(self):
        if self._knows == "missing":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetHandleByUUID(self, uuid):
        assert self.users, "NVML was not started"
        if self._knows == "refuses":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return int(uuid.removeprefix("GPU-")[:2], 16) - 0xA0

    def nvmlDeviceGetNvLinkState(self, gpu, link):
        linked = self._switch or any(self._linked(gpu, peer) for peer in range(self._gpus))
        if link >= _LINKS or not linked:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.NVML_FEATURE_ENABLED

    def nvmlDeviceGetFieldValues(self, gpu, fields):
        speed = SimpleNamespace(uiVal=25_000)
        return [SimpleNamespace(nvmlReturn=pynvml.NVML_SUCCESS, value=speed) for _ in fields]
