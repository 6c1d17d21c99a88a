"""A GPU's NVLinks, as NVML reports them. This is for people to read, and decides nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import pynvml


def describe_links(uuid: str) -> str:
    try:
        with _nvml():
            handle = _handle(uuid)
            links = _active_links(handle)
            gigabytes = sum(_megabytes_per_second(handle, link) for link in links) / 1000
    except pynvml.NVMLError as error:
        return f"NVLink unknown (NVML: {error})"
    if not links:
        return "no active NVLink"
    speed = f"rated {gigabytes:.0f} GB/s each way in all" if gigabytes else "speed unknown"
    return f"{len(links)} NVLink{'s' * (len(links) != 1)}, {speed}"


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _handle(uuid: str) -> Any:
    """By UUID, because NVML ignores CUDA_VISIBLE_DEVICES."""
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{UUID(uuid)}")


def _active_links(handle: Any) -> list[int]:
    return [link for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if _is_active(handle, link)]


def _is_active(handle: Any, link: int) -> bool:
    with suppress(pynvml.NVMLError):  # which is how it says that there is no such link
        return bool(pynvml.nvmlDeviceGetNvLinkState(handle, link) == pynvml.NVML_FEATURE_ENABLED)
    return False


def _megabytes_per_second(handle: Any, link: int) -> int:
    """Newer GPUs answer for each link, and older ones for all at once."""
    fields = [pynvml.NVML_FI_DEV_NVLINK_GET_SPEED, pynvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON]
    for answer in pynvml.nvmlDeviceGetFieldValues(handle, [(fields[0], link), fields[1]]):
        if answer.nvmlReturn == pynvml.NVML_SUCCESS and answer.value.uiVal:
            return int(answer.value.uiVal)
    return 0
