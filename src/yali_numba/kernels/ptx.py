"""The primitives: the only file that knows PTX and Numba's extension API.

Each has a twin of the same name in `emulator/primitives.py`. Addresses and words are int64, and a
vector is a pair of words. An atomic access takes its order and scope, in PTX's spelling, from the
line that calls it, so the GPU and the emulator read one definition.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import infer_getattr, intrinsic, lower_getattr_generic, register_model
from numba.cuda.models import StructModel
from numba.cuda.typing.templates import AttributeTemplate

from .layout import SOURCES, WORD, Call
from .variant import Variant

Function = TypeVar("Function", bound=Callable[..., Any])

# Reading the alarm crosses PCIe and slows the blocks at work, so that more waits get as far as
# reading it. A wait does it only this often, which takes longer than a step of a ring.
POLLS_PER_CHECK = 4096

I32, I64 = ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
_REGISTER = {I32: "r", I64: "l", F32: "f", F64: "d"}
_PAIR = types.UniTuple(types.int64, 2)
_CALL = types.NamedUniTuple(types.int64, len(Call._fields), Call)


def device(function: Function) -> Function:
    """Mark a helper of the kernels. NVVM inlines it, so constant arguments fold away."""
    return cast(Function, cuda.jit(device=True, forceinline=True)(function))


class VariantType(types.Type):
    """A Variant as a type: the argument takes no room, and each attribute is a constant."""

    def __init__(self, variant: Variant, arch: int) -> None:
        self.variant, self.arch = variant, arch
        super().__init__(f"{variant}-{variant.threads}-sm{arch}".replace("-", "_"))


@register_model(VariantType)
class _VariantModel(StructModel):
    def __init__(self, manager: Any, variant_type: VariantType) -> None:
        super().__init__(manager, variant_type, [])


def _constant_type(value: int) -> Any:
    return types.boolean if isinstance(value, bool) else types.int64


@infer_getattr
class _VariantAttributes(AttributeTemplate):
    key = VariantType

    def generic_resolve(self, variant_type: VariantType, name: str) -> Any:
        return _constant_type(getattr(variant_type.variant, name))


@lower_getattr_generic(VariantType)
def _lower_attribute(context: Any, _builder: Any, of: VariantType, _value: Any, name: str) -> Any:
    constant = getattr(of.variant, name)
    return context.get_constant(_constant_type(constant), constant)


def kernel_signature(variant: Variant, arch: int) -> Any:
    return types.void(VariantType(variant, arch), _CALL)


def _primitive(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)` into an intrinsic.

    `emit` gets a string or a variant as a Python object, a tuple as a list of LLVM values, and a
    number as an i64. `result` is a Numba type, or a function that gives one for the variant.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def unpack(context: Any, builder: Any, kind: Any, value: Any) -> Any:
            if isinstance(kind, VariantType):
                return kind
            if isinstance(kind, types.StringLiteral):
                return kind.literal_value
            if isinstance(kind, types.BaseTuple):
                return cgutils.unpack_tuple(builder, value)
            return context.cast(builder, value, kind, types.int64)

        def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
            made = emit(builder, *(unpack(context, builder, *value) for value in values))
            if signature.return_type == types.void:
                return context.get_dummy_value()
            return cgutils.pack_array(builder, made) if isinstance(made, list) else made

        def typer(_context: Any, *arguments: Any) -> Any:
            if types.unicode_type in arguments:
                return None  # Numba then asks again, with the strings' values.
            returned = result if isinstance(result, types.Type) else result(arguments[0].variant)
            return returned(types.StarArgTuple.from_types(arguments)), codegen

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


class _Constant(NamedTuple):
    """An operand that PTX takes as a literal. It must be a constant once helpers are inlined."""

    value: Any


def _asm(builder: Any, text: str, outputs: list[Any], *inputs: Any, pure: bool = False) -> Any:
    """One inline statement. Operands are numbered from $0, outputs first."""
    constraints = ["=&" + _REGISTER[kind] for kind in outputs]
    constraints += ["n" if isinstance(v, _Constant) else _REGISTER[v.type] for v in inputs]
    constraints += [] if pure else ["~{memory}"]
    values = [v.value if isinstance(v, _Constant) else v for v in inputs]
    returned = ir.LiteralStructType(outputs) if outputs[1:] else [*outputs, ir.VoidType()][0]
    signature = ir.FunctionType(returned, [value.type for value in values])
    made = builder.asm(signature, text, ",".join(constraints), values, side_effect=not pure)
    return [builder.extract_value(made, i) for i in range(len(outputs))] if outputs[1:] else made


def _either(builder: Any, flag: Any, if_set: str, if_clear: str) -> Iterator[str]:
    """Each text, with the builder in its branch. A flag that is constant leaves no branch."""
    with builder.if_else(builder.icmp_signed("!=", flag, I64(0))) as branches:
        for branch, text in zip(branches, (if_set, if_clear), strict=True):
            with branch:
                yield text


# Threads and time.


def _special_register(builder: Any, name: str) -> Any:
    # Read anew at each use. Otherwise every address made from it is computed ahead of the outermost
    # loop and held in registers, until they spill.
    return builder.zext(_asm(builder, f"mov.u32 $0, %{name}.x;", [I32]), I64)


@_primitive(types.int64)
def thread_index(builder: Any) -> Any:
    return _special_register(builder, "tid")


@_primitive(types.int64)
def block_index(builder: Any) -> Any:
    return _special_register(builder, "ctaid")


@_primitive(types.int64)
def block_count(builder: Any) -> Any:
    return _special_register(builder, "nctaid")


@_primitive(_CALL)
def reread(builder: Any, call: Any) -> Any:
    """The same arguments, as new values: for a long loop's body, for the reason given above."""
    return [_asm(builder, "mov.u64 $0, $1;", [I64], field) for field in call]


@_primitive(types.int64)
def opaque(builder: Any, word: Any) -> Any:
    """The same word. A loop that counts with it is not unrolled, which would spill registers."""
    return _asm(builder, "mov.u64 $0, $1;", [I64], word)


@device
def syncthreads() -> None:
    cuda.syncthreads()


@device
def syncthreads_and(vote: bool) -> bool:
    """A barrier that also tells every thread whether all of them voted True."""
    return bool(cuda.syncthreads_and(types.int32(vote)))


@_primitive(types.int64)
def clock_ns(builder: Any) -> Any:
    return _asm(builder, "mov.u64 $0, %globaltimer;", [I64])


@_primitive(types.void)
def sleep_ns(builder: Any, duration: Any) -> None:
    _asm(builder, "nanosleep.u32 $0;", [], builder.trunc(duration, I32))


@_primitive(types.void)
def wait_for_last_kernel(builder: Any, of: VariantType) -> None:
    """From sm_90 a launch may overlap the end of the one before. Touch no memory until this."""
    if of.arch >= 90:
        _asm(builder, "griddepcontrol.wait;", [])


@_primitive(types.void)
def admit_next_kernel(builder: Any, of: VariantType) -> None:
    """Once a thread of every block has said so, the next launch may start, and wait."""
    if of.arch >= 90:
        _asm(builder, "griddepcontrol.launch_dependents;", [])


# Atomic accesses. A pair is two atomic words, not one: they may be seen apart.


@_primitive(types.int64)
def load(builder: Any, address: Any, order: str, scope: str) -> Any:
    return _asm(builder, f"ld.{order}.{scope}.global.u64 $0, [$1];", [I64], address)


@_primitive(types.void)
def store(builder: Any, address: Any, word: Any, order: str, scope: str) -> None:
    _asm(builder, f"st.{order}.{scope}.global.u64 [$0], $1;", [], address, word)


@_primitive(types.void)
def add(builder: Any, address: Any, word: Any, order: str, scope: str) -> None:
    _asm(builder, f"red.{order}.{scope}.global.add.u64 [$0], $1;", [], address, word)


@_primitive(_PAIR)
def load_pair(builder: Any, address: Any, order: str, scope: str) -> Any:
    return _asm(builder, f"ld.{order}.{scope}.global.v2.u64 {{$0, $1}}, [$2];", [I64] * 2, address)


@_primitive(types.void)
def store_pair(builder: Any, address: Any, pair: Any, order: str, scope: str) -> None:
    _asm(builder, f"st.{order}.{scope}.global.v2.u64 [$0], {{$1, $2}};", [], address, *pair)


# Plain accesses: something else must order them against other threads'.


@_primitive(_PAIR)
def load_vector(builder: Any, address: Any) -> Any:
    return _asm(builder, "ld.global.v2.u64 {$0, $1}, [$2];", [I64] * 2, address)


@_primitive(types.void)
def store_vector(builder: Any, address: Any, vector: Any) -> None:
    _asm(builder, "st.global.v2.u64 [$0], {$1, $2};", [], address, *vector)


@_primitive(types.void)
def store_result(builder: Any, address: Any, vector: Any, evict_first: Any) -> None:
    """`store_vector`, with a hint for the cache that changes only its speed."""
    for store in _either(builder, evict_first, "st.global.cs", "st.global"):
        _asm(builder, f"{store}.v2.u64 [$0], {{$1, $2}};", [], address, *vector)


def _element_accesses(builder: Any, of: VariantType, stride: Any, room: Any) -> Iterator[Any]:
    """For each element of a vector: a test that it lies within `room`, and the operands for it.

    Predicates, unlike branches, let all be in flight together, and constant offsets need no
    registers.
    """
    most = I64(1 << 30)
    room = builder.trunc(builder.select(builder.icmp_signed("<", room, most), room, most), I32)
    for index in range(16 // of.variant.itemsize):
        yield room, _Constant(builder.trunc(builder.mul(stride, I64(index)), I32))


def _gather(builder: Any, of: VariantType, address: Any, stride: Any, room: Any, hint: str) -> Any:
    bits, words = 8 * of.variant.itemsize, [I64(0), I64(0)]
    kind = I64 if bits == 64 else I32
    text = f"{{ .reg .pred p; setp.gt.s32 p, $2, $3; mov.u{kind.width} $0, 0; "
    text += f"@p ld.global{hint}.u{bits} $0, [$1+$3]; }}"
    for index, operands in enumerate(_element_accesses(builder, of, stride, room)):
        element = builder.zext(_asm(builder, text, [kind], address, *operands), I64)
        word, shift = divmod(index * bits, 64)
        words[word] = builder.or_(words[word], builder.shl(element, I64(shift)))
    return words


@_primitive(_PAIR)
def gather(builder: Any, of: VariantType, address: Any, stride: Any, room: Any) -> Any:
    """A vector of elements a constant `stride` apart. Those beyond `room` bytes read as 0."""
    return _gather(builder, of, address, stride, room, "")


@_primitive(lambda variant: types.UniTuple(_PAIR, variant.sources))
def gather_sources(builder: Any, of: VariantType, offset: Any, stride: Any, room: Any) -> Any:
    """A `gather` at `offset` in each array that SOURCES names, all in flight together.

    NVVM does not unroll so long a loop, and each source would then wait for the one before.
    """
    places = [I64(SOURCES + source * WORD) for source in range(of.variant.sources)]
    addresses = [builder.add(_load_shared(builder, place), offset) for place in places]
    # Rows straddle lines. In place, stores to them are slow unless the cache fetched them whole.
    hint = ".L2::256B" if of.arch >= 80 else ""
    vectors = [_gather(builder, of, address, stride, room, hint) for address in addresses]
    return [cgutils.pack_array(builder, vector) for vector in vectors]


@_primitive(types.void)
def scatter(
    builder: Any,
    of: VariantType,
    address: Any,
    stride: Any,
    room: Any,
    vector: Any,
    evict_first: Any,
) -> None:
    """The inverse of `gather`, with the hint of `store_result`."""
    bits = 8 * of.variant.itemsize
    kind = I64 if bits == 64 else I32
    for store in _either(builder, evict_first, "st.global.cs", "st.global"):
        text = f"{{ .reg .pred p; setp.gt.s32 p, $2, $3; @p {store}.u{bits} [$0+$3], $1; }}"
        for index, operands in enumerate(_element_accesses(builder, of, stride, room)):
            word, shift = divmod(index * bits, 64)
            element = builder.trunc(builder.lshr(vector[word], I64(shift)), kind)
            _asm(builder, text, [], address, element, *operands)


# Shared memory, addressed by offset, and asynchronous copies into it.


def _shared(builder: Any, offset: Any) -> Any:
    memory = builder.module.globals.get("yali_shared")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(I64, 0), "yali_shared", addrspace=3)
        memory.align, memory.linkage = 128, "external"
    return builder.add(builder.ptrtoint(memory, I32), builder.trunc(offset, I32))


def _load_shared(builder: Any, offset: Any) -> Any:
    return _asm(builder, "ld.shared.u64 $0, [$1];", [I64], _shared(builder, offset))


@_primitive(types.int64)
def load_shared(builder: Any, offset: Any) -> Any:
    return _load_shared(builder, offset)


@_primitive(types.void)
def store_shared(builder: Any, offset: Any, word: Any) -> None:
    _asm(builder, "st.shared.u64 [$0], $1;", [], _shared(builder, offset), word)


@_primitive(_PAIR)
def load_shared_vector(builder: Any, offset: Any) -> Any:
    return _asm(builder, "ld.shared.v2.u64 {$0, $1}, [$2];", [I64] * 2, _shared(builder, offset))


@_primitive(types.void)
def copy_async(builder: Any, of: VariantType, offset: Any, address: Any, evict_first: Any) -> None:
    """Start copying a vector to shared memory. It is not there until its group is waited for."""
    plain = "cp.async.cg.shared.global [$0], [$1], 16;"
    # The min changes no address. Without it, assemblers before 13.4 may fold a uniform register
    # into the shared address, and beside a cache hint that makes an illegal instruction.
    hinted = "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
    hinted += ".reg .u32 at; min.u32 at, $0, 0xfffffff0; "
    hinted += "cp.async.cg.shared.global.L2::cache_hint [at], [$1], 16, policy; }"
    if of.arch < 80:
        plain = "{ .reg .u64 a, b; ld.global.v2.u64 {a, b}, [$1]; st.shared.v2.u64 [$0], {a, b}; }"
        hinted = plain
    target = _shared(builder, offset)
    for text in _either(builder, evict_first, hinted, plain):
        _asm(builder, text, [], target, address)


@_primitive(types.void)
def commit_copies(builder: Any, of: VariantType) -> None:
    """Close a group of this thread's copies. A group may be empty."""
    if of.arch >= 80:
        _asm(builder, "cp.async.commit_group;", [])


@_primitive(types.void)
def wait_for_copies(builder: Any, of: VariantType, pending: Any) -> None:
    """Wait until at most `pending` of this thread's groups, a constant, are still under way."""
    if of.arch >= 80:
        _asm(builder, "cp.async.wait_group $0;", [], _Constant(pending))


# Arithmetic on a total: the elements of one vector, with 16-bit floats held as float32.


def _total_type(variant: Variant) -> Any:
    if not variant.reduces:
        return _PAIR
    name = "float32" if variant.itemsize == 2 else variant.dtype.name
    return types.UniTuple(getattr(types, name), 16 // variant.itemsize)


@_primitive(_total_type)
def widen(builder: Any, of: VariantType, vector: Any) -> Any:
    """Start a total from a vector."""
    variant = of.variant
    if not variant.reduces:
        return vector
    if variant.itemsize == 8:
        return [builder.bitcast(word, F64) for word in vector] if variant.is_float else vector
    kind = F32 if variant.is_float and variant.itemsize == 4 else I32
    split = "mov.b64 {$0, $1}, $2;"
    halves = [half for word in vector for half in _asm(builder, split, [kind] * 2, word, pure=True)]
    if variant.itemsize == 4:
        return halves
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    if variant.dtype.name == "bfloat16":
        text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return [value for half in halves for value in _asm(builder, text, [F32] * 2, half, pure=True)]


@_primitive(_total_type)
def combine(builder: Any, of: VariantType, total: Any, other: Any) -> Any:
    """Apply the op element by element. `.rn` keeps the assembler from fusing or reordering."""
    kind, op = total[0].type, of.variant.op
    suffix = {F32: "f32", F64: "f64", I32: "s32", I64: "s64"}[kind]
    if op not in ("min", "max"):
        names = ("mul.rn", "add.rn") if kind in (F32, F64) else ("mul.lo", "add")
        text = f"{names[op != 'prod']}.{suffix} $0, $1, $2;"
    elif kind == F32 and of.arch >= 80:
        text = f"{op}.NaN.f32 $0, $1, $2;"
    elif kind in (F32, F64):  # The plain min and max drop a NaN.
        nan = "0f7fffffff" if kind == F32 else "0d7fffffffffffffff"
        text = f"{{ .reg .pred p; setp.nan.{suffix} p, $1, $2; {op}.{suffix} $0, $1, $2; "
        text += f"selp.{suffix} $0, {nan}, $0, p; }}"
    else:
        text = f"{op}.{suffix} $0, $1, $2;"
    return [
        _asm(builder, text, [kind], *both, pure=True) for both in zip(total, other, strict=True)
    ]


def _round_pair(of: VariantType) -> str:
    """Round floats $1 and $2 to nearest even, into the low and high halves of $0."""
    name = "bf16" if of.variant.dtype.name == "bfloat16" else "f16"
    if of.arch >= 80:
        return f"cvt.rn.{name}x2.f32 $0, $2, $1;"
    one = "cvt.rn.f16.f32 {half}, {value};"
    if name == "bf16":
        one = (
            "mov.b32 bits, {value}; bfe.u32 odd, bits, 16, 1; add.u32 bits, bits, odd; "
            "add.u32 bits, bits, 0x7fff; shr.u32 bits, bits, 16; cvt.u16.u32 {half}, bits; "
            "setp.nan.f32 nan, {value}, {value}; @nan mov.b16 {half}, 0x7fff;"
        )
    both = one.format(half="a", value="$1") + one.format(half="b", value="$2")
    return (
        f"{{ .reg .b16 a, b; .reg .u32 bits, odd; .reg .pred nan; {both} mov.b32 $0, {{a, b}}; }}"
    )


@_primitive(_PAIR)
def narrow(builder: Any, of: VariantType, total: Any) -> Any:
    """Finish a total into a vector: divide for avg, then round once."""
    variant, kind = of.variant, total[0].type
    if variant.op == "avg":
        divide = builder.fdiv if variant.is_float else builder.sdiv
        total = [divide(value, kind(variant.world)) for value in total]
    if len(total) == 2:
        return [builder.bitcast(value, I64) for value in total]
    if len(total) == 8:
        text = _round_pair(of)
        total = [_asm(builder, text, [I32], *total[i : i + 2], pure=True) for i in (0, 2, 4, 6)]
    join = "mov.b64 $0, {$1, $2};"
    return [_asm(builder, join, [I64], *total[i : i + 2], pure=True) for i in (0, 2)]
