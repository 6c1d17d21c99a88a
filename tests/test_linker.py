"""PTX is assembled without a driver, within a register limit, and with errors that say why not."""

import re

import pytest

from yali_numba import YaliError
from yali_numba.compile.linker import link

from support.gpu import needs_compiler

pytestmark = needs_compiler

# Volatile accesses keep their order, so all 48 values are in registers at once.
_LOADS = "".join(f"ld.volatile.global.u32 %r{n}, [%at+{4 * n}];\n" for n in range(48))
_STORES = "".join(f"st.volatile.global.u32 [%at+{4 * n}], %r{47 - n};\n" for n in range(48))
PTX = f"""
.version 8.0
.target sm_80
.address_size 64
.visible .entry reverse(.param .u64 array) {{
.reg .u64 %at;
.reg .u32 %r<48>;
ld.param.u64 %at, [array];
{_LOADS}{_STORES}ret;
}}
"""


def test_the_log_shows_that_the_register_limit_is_kept():
    free, limited = link(PTX, "reverse", 90), link(PTX, "reverse", 90, registers=32)
    used = [int(re.findall(r"(\d+) registers", binary.log)[0]) for binary in (free, limited)]
    assert used[0] > 48 and used[1] <= 32
    assert limited.cubin.startswith(b"\x7fELF")


def test_an_error_is_one_line_with_the_kernel_and_the_assemblers_words():
    with pytest.raises(YaliError, match=r"^cannot assemble reverse for sm_90: .*'bad'[^\n\0]*\Z"):
        link(PTX.replace("ret;", "bad;"), "reverse", 90)


def test_ptx_that_is_too_new_is_blamed_on_the_installation():
    with pytest.raises(ImportError, match="NVVM is newer than nvJitLink"):
        link(PTX.replace(".version 8.0", ".version 99.9"), "reverse", 90)
