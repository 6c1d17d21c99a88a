"""What a kernel's code does with the result of the call that it is making."""

import dis
from types import FrameType

_CACHE, _POP_TOP = dis.opmap["CACHE"], dis.opmap["POP_TOP"]


def drops_result(frame: FrameType) -> bool:
    """Whether the call is a statement of its own. Every atomic asks, so this decodes by hand."""
    opcodes = frame.f_code.co_code[frame.f_lasti + 2 :: 2]
    return next(opcode for opcode in opcodes if opcode != _CACHE) == _POP_TOP


def variable_set_by(frame: FrameType) -> str | None:
    after = next(each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    if not after.opname.startswith(("STORE_FAST", "STORE_DEREF")):
        return None
    return str(after.argval[0] if isinstance(after.argval, tuple) else after.argval)
