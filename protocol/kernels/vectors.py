"""Fixed-width vectors for numba, with numpy's operators.

A loop written in these is SIMD on any CPU, whatever LLVM's loop vectoriser would have made of it. Every
operation is one IEEE operation per lane. A scalar operand is first converted to the vector's type.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..scratch import Array
from .normal import BLOCK

Block = Any  # a vector of BLOCK lanes

# No kernel allocates, so none needs numba's reference counts.
OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
inlined: Callable[[Any], Callable[..., Any]] = njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)
# For the parts of one kernel: they are compiled with it, and not by themselves first, which is quicker.
pasted: Callable[[Any], Callable[..., Any]] = njit(inline="always", **OPTIONS)

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_AHEAD_BYTES = 4096


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        self.floating = isinstance(dtype, types.Float)
        super().__init__(f"syncline.Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    blank = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, vector.dtype), _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(_I32, vector.lanes), None))


def _compare(builder: Any, vector: Vector, sign: str, left: Any, right: Any) -> Any:
    if vector.floating:
        return builder.fcmp_ordered(sign, left, right)
    return (builder.icmp_signed if vector.dtype.signed else builder.icmp_unsigned)(sign, left, right)


def _define(function: Any, build: Callable[..., Any], mask: bool = False) -> None:
    """Give `function` a meaning for a vector and a like vector or a scalar."""

    def typer(left: Any, right: Any) -> Vector | None:
        if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
            return Vector(types.boolean, left.lanes) if mask else left
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        return build(builder, vector, args[0], _as_vector(context, builder, args[1], other, vector))

    type_callable(function)(lambda context: typer)
    lower_builtin(function, Vector, Vector)(lower)
    lower_builtin(function, Vector, types.Number)(lower)


_define(operator.add, lambda b, v, x, y: b.fadd(x, y) if v.floating else b.add(x, y))
_define(operator.sub, lambda b, v, x, y: b.fsub(x, y) if v.floating else b.sub(x, y))
_define(operator.mul, lambda b, v, x, y: b.fmul(x, y) if v.floating else b.mul(x, y))
_define(operator.truediv, lambda b, v, x, y: b.fdiv(x, y))
_define(operator.and_, lambda b, v, x, y: b.and_(x, y))
_define(operator.or_, lambda b, v, x, y: b.or_(x, y))
_define(operator.xor, lambda b, v, x, y: b.xor(x, y))
_define(operator.lshift, lambda b, v, x, y: b.shl(x, y))
_define(operator.rshift, lambda b, v, x, y: b.ashr(x, y) if v.dtype.signed else b.lshr(x, y))
_define(operator.lt, lambda b, v, x, y: _compare(b, v, "<", x, y), mask=True)
_define(operator.gt, lambda b, v, x, y: _compare(b, v, ">", x, y), mask=True)
_define(min, lambda b, v, x, y: b.select(_compare(b, v, "<", x, y), x, y))
_define(max, lambda b, v, x, y: b.select(_compare(b, v, ">", x, y), x, y))


def _call(builder: Any, name: str, vector: Vector, value: Any, result: Any) -> Any:
    suffix = f"v{vector.lanes}{'f' if vector.floating else 'i'}{vector.dtype.bitwidth}"
    signature = ir.FunctionType(result, [value.type])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"{name}.{suffix}"), [value]
    )


def _dtype(named: Any) -> Any:
    return named.instance_type if isinstance(named, types.NumberClass) else named.dtype


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], _as_vector(context, builder, args[2], otherwise, chosen))

    return chosen(mask, chosen, otherwise), lower


@intrinsic
def convert(typing: Any, vector: Any, like: Any) -> Any:
    """As numpy's astype, to a dtype or to that of an array or vector. Never from floats to integers."""
    result = Vector(_dtype(like), vector.lanes)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = context.get_value_type(result)
        if result.floating and not vector.floating:
            return builder.sitofp(args[0], target)
        narrower = result.dtype.bitwidth < vector.dtype.bitwidth
        if result.floating:
            return (builder.fptrunc if narrower else builder.fpext)(args[0], target)
        widen = builder.sext if vector.dtype.signed else builder.zext
        return (builder.trunc if narrower else widen)(args[0], target)

    return result(vector, like), lower


@intrinsic
def reinterpret(typing: Any, value: Any) -> Any:
    """Floats as signed integers with the same bits, or the reverse. Also for scalars."""
    dtype = value.dtype if isinstance(value, Vector) else value
    other = getattr(types, f"{'int' if isinstance(dtype, types.Float) else 'float'}{dtype.bitwidth}")
    result = Vector(other, value.lanes) if isinstance(value, Vector) else other
    return result(value), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def magnitude(typing: Any, vector: Any) -> Any:
    """The bits of abs(vector). They order as the magnitudes do, with infinity and then NaN on top."""
    result = Vector(getattr(types, f"int{vector.dtype.bitwidth}"), vector.lanes)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = context.get_value_type(result)
        return builder.and_(builder.bitcast(args[0], bits), bits([result.dtype.maxval] * result.lanes))

    return result(vector), lower


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda _, builder, __, args: _call(
        builder, "llvm.sqrt", vector, args[0], args[0].type
    )


@intrinsic
def highest(typing: Any, vector: Any) -> Any:
    """The largest lane of signed integers."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.vector.reduce.smax", vector, args[0], args[0].type.element)

    return vector.dtype(vector), lower


@intrinsic
def tally(typing: Any, mask: Any) -> Any:
    """The number of true lanes."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ones = builder.sext(args[0], ir.VectorType(_I32, mask.lanes))
        return builder.neg(
            _call(builder, "llvm.vector.reduce.add", Vector(types.int32, mask.lanes), ones, _I32)
        )

    return types.int32(mask), lower


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of lanes of uint8 or int32. It must fit 32 bits."""
    wide = Vector(types.int32, vector.lanes)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.zext(args[0], context.get_value_type(wide))
        return _call(builder, "llvm.vector.reduce.add", wide, lanes, _I32)

    return types.int32(vector), lower


@intrinsic
def pack(typing: Any, mask: Any) -> Any:
    """A mask as bytes, the first lane in the lowest bit."""
    result = Vector(types.uint8, mask.lanes // 8)
    return result(mask), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def unpack(typing: Any, packed: Any) -> Any:
    """The reverse of `pack`, as int8: -1 for a true lane, and 0 for a false one."""
    result = Vector(types.int8, 8 * packed.lanes)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Without AVX-512, LLVM would turn a bitcast to a mask into a move for each lane.
        octets = context.get_value_type(result)
        spread = _shuffle(builder, args[0], args[0], [lane // 8 for lane in range(result.lanes)])
        own = octets([1 << lane % 8 for lane in range(result.lanes)])
        return builder.sext(builder.icmp_unsigned("==", builder.and_(spread, own), own), octets)

    return result(packed), lower


@intrinsic
def as_bits(typing: Any, mask: Any) -> Any:
    """64 lanes of a mask as an integer, the first lane lowest."""
    return types.int64(mask), lambda _, builder, __, args: builder.bitcast(args[0], _I64)


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda _, builder, __, args: builder.cttz(args[0], cgutils.false_bit)


@intrinsic
def halves(typing: Any, vector: Any) -> Any:
    half = vector.lanes // 2
    result = types.UniTuple(Vector(vector.dtype, half), 2)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [_shuffle(builder, args[0], args[0], list(range(start, start + half))) for start in (0, half)]
        return context.make_tuple(builder, result, parts)

    return result(vector), lower


@intrinsic
def join(typing: Any, first: Any, second: Any) -> Any:
    result = Vector(first.dtype, 2 * first.lanes)
    lanes = list(range(result.lanes))
    return result(first, second), lambda _, builder, __, args: _shuffle(builder, args[0], args[1], lanes)


@intrinsic
def itemsize(typing: Any, holder: Any) -> Any:
    """That of an array or vector, as a constant. An array's own attribute is only known at run time."""
    return types.int64(holder), lambda *_: _I64(holder.dtype.bitwidth // 8)


def _window(context: Any, builder: Any, signature: Any, args: Any, held: Any) -> tuple[Any, ...]:
    """A value's address in an array, whether the array ends within it, its bytes inside, and stack for it."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    start = context.cast(builder, args[1], signature.args[1], types.int64)
    left = builder.mul(builder.sub(array.nitems, start), _I64(signature.args[0].dtype.bitwidth // 8))
    short = builder.icmp_signed("<", left, _I64(context.get_abi_sizeof(held)))
    inside = builder.select(builder.icmp_signed("<", left, _I64(0)), _I64(0), left)
    # alloca_once would clear the stack here, on every pass.
    with builder.goto_entry_block():
        stack = builder.alloca(_I64, -(-context.get_abi_sizeof(held) // 8))
    address = builder.gep(array.data, [start])
    return (
        builder.bitcast(address, held.as_pointer()),
        short,
        inside,
        builder.bitcast(stack, held.as_pointer()),
    )


@intrinsic(prefer_literal=True)
def load_as(typing: Any, array: Any, start: Any, like: Any, lanes: Any) -> Any:
    """The memory from array[start] on, at any alignment, with zeros past its end. One lane is a scalar."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    result = Vector(_dtype(like), lanes.literal_value) if lanes.literal_value > 1 else _dtype(like)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        held = context.get_value_type(result)
        address, short, inside, stack = _window(context, builder, signature, args, held)
        with cgutils.if_unlikely(builder, short):
            cgutils.memset(builder, stack, _I64(context.get_abi_sizeof(held)), 0)
            cgutils.raw_memcpy(builder, stack, address, inside, 1)
        return builder.load(builder.select(short, stack, address), align=1)

    return result(array, start, like, lanes), lower


@intrinsic
def store(typing: Any, array: Any, start: Any, value: Any) -> Any:
    """Write a vector's or scalar's bytes from array[start] on, except those past the array's end."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, short, inside, stack = _window(context, builder, signature, args, args[2].type)
        builder.store(args[2], builder.select(short, stack, address), align=1)
        with cgutils.if_unlikely(builder, short):
            cgutils.raw_memcpy(builder, address, stack, inside, 1)

    return types.none(array, start, value), lower


@intrinsic
def prefetch(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """Ask for the memory that a loop loading `vector` at array[start] will reach in a few passes."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        declared = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        for line in range(0, context.get_abi_sizeof(args[2].type), 64):
            builder.call(hint, [builder.gep(address, [_I64(_AHEAD_BYTES + line)]), _I32(0), _I32(2), _I32(1)])

    return types.none(array, types.int64, vector), lower


@inlined
def load_block(array: Array, start: int) -> Block:
    block = load_as(array, start, array, BLOCK)
    prefetch(array, start, block)
    return block
