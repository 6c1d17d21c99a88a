"""From PTX to a cubin. We do this ourselves, because the driver may be older than NVVM's PTX."""

from typing import NamedTuple

from ..errors import YaliError


class Binary(NamedTuple):
    cubin: bytes
    log: str  # the assembler's report of registers and stack


def link(ptx: str, name: str, arch: int, registers: int | None = None) -> Binary:
    """A thread gets at most `registers`. `name` is for errors. It needs no GPU or driver."""
    from cuda.bindings import nvjitlink
    from cuda.core import Linker, LinkerOptions, ObjectCode

    nvjitlink.version()  # Raises if the library is missing, where Linker would turn to the driver.
    options = LinkerOptions(
        arch=f"sm_{arch}", max_register_count=registers, ptxas_options="-v", no_cache=True
    )
    try:
        linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
        return Binary(linker.link("cubin").code, linker.get_info_log())
    except nvjitlink.nvJitLinkError as error:
        cause = " ".join(str(error).strip("\0").split())
        if "Unsupported .version" in cause:  # NVVM came from some other toolkit.
            raise ImportError("NVVM is newer than nvJitLink") from error
        raise YaliError(f"cannot assemble {name} for sm_{arch}: {cause}") from error
