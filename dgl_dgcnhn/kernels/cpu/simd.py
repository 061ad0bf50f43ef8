"""A fixed-width vector of float32 columns as a Numba value.

Numba keeps an accumulator array in memory, and loads and stores it at every edge. A tile is an LLVM vector, so a
row's running sums stay in registers, on whatever vector width the processor has.

Matrices are C-contiguous, with a multiple of `TILE` columns. One of dtype int16 holds bfloat16 bits.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

TILE = 32  # two accumulators of this width leave half of AVX2's registers free
CACHE_LINE = 64

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), TILE)
_WORDS = ir.VectorType(_I32, TILE)
_HALVES = ir.VectorType(ir.IntType(16), TILE)


class _TileType(types.Type):
    pass


_tile = _TileType("float32_tile")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _words(value: int) -> ir.Constant:
    return ir.Constant(_WORDS, [value] * TILE)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The tile at matrix[row, column], from a call's first three arguments."""
    kind = signature.args[0]
    matrix = context.make_array(kind)(context, builder, args[0])
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    pointer = cgutils.get_item_pointer(context, builder, kind, matrix, index)
    return builder.bitcast(pointer, (_FLOATS if kind.dtype == types.float32 else _HALVES).as_pointer())


def _as_tile(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _tile:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(_FLOATS, None), scalar, _I32(0))
    return builder.shuffle_vector(first, first, _words(0))


@intrinsic
def zeros(_: Any) -> Any:
    return _tile(), lambda *_: ir.Constant(_FLOATS, None)


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_address(context, builder, signature, args), align=2, typ=stored)
        if stored is _FLOATS:
            return value
        return builder.bitcast(builder.shl(builder.zext(value, _WORDS), _words(16)), _FLOATS)

    stored = _FLOATS if matrix.dtype == types.float32 else _HALVES
    return _tile(matrix, row, column), generate


@intrinsic
def load_shuffled(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`load`, but of bfloat16 it gives the even columns and then the odd ones, which takes half the instructions."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, pairs = _address(context, builder, signature, args), ir.VectorType(_I32, TILE // 2)
        if matrix.dtype == types.float32:
            return builder.load(address, align=2, typ=_FLOATS)
        value = builder.load(builder.bitcast(address, pairs.as_pointer()), align=2, typ=pairs)
        even = builder.shl(value, ir.Constant(pairs, [16] * pairs.count))
        odd = builder.and_(value, ir.Constant(pairs, [-(2**16)] * pairs.count))
        return builder.bitcast(builder.shuffle_vector(even, odd, ir.Constant(_WORDS, list(range(TILE)))), _FLOATS)

    return _tile(matrix, row, column), generate


@intrinsic
def unshuffled(_: Any, matrix: Any, value: Any) -> Any:
    """For a sum of what `load_shuffled` gave of that matrix."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        order = ir.Constant(_WORDS, [column // 2 + column % 2 * TILE // 2 for column in range(TILE)])
        return args[1] if matrix.dtype == types.float32 else builder.shuffle_vector(args[1], args[1], order)

    return _tile(matrix, value), generate


def _store(context: Any, builder: Any, signature: Any, args: Any, align: int = 2) -> Any:
    value = args[3]
    if signature.args[0].dtype != types.float32:
        bits = builder.bitcast(value, _WORDS)
        to_even = builder.add(builder.and_(builder.lshr(bits, _words(16)), _words(1)), _words(0x7FFF))
        value = builder.trunc(builder.lshr(builder.add(bits, to_even), _words(16)), _HALVES)
    return builder.store(value, _address(context, builder, signature, args), align=align)


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(*call: Any) -> None:
        _store(*call)

    return types.void(matrix, row, column, value), generate


@intrinsic
def store_past_cache(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """For values that nothing reads soon. The matrix must start on a cache line."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        instruction = _store(context, builder, signature, args, align=CACHE_LINE)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(matrix, row, column, value), generate


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, TILE * matrix.dtype.bitwidth // 8, CACHE_LINE):
            builder.call(function, [builder.gep(start, [_I32(offset)]), _I32(0), _I32(3), _I32(1)])

    return types.void(matrix, row, column), generate


@intrinsic
def total(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _FLOATS])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{TILE}f32")
        return builder.call(function, [ir.FloatType()(0), args[0]], fastmath=("reassoc",))

    return types.float32(value), generate


@intrinsic
def reaches(_: Any, value: Any, limit: Any) -> Any:
    """Whether any column is at least `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        passing = builder.fcmp_ordered(">=", args[0], _as_tile(context, builder, args[1], signature.args[1]))
        return builder.icmp_unsigned("!=", builder.bitcast(passing, ir.IntType(TILE)), ir.IntType(TILE)(0))

    return types.boolean(value, limit), generate


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    """Make `symbol` work between tiles, and between a tile and a number."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = [_as_tile(context, builder, *pair) for pair in zip(args, signature.args, strict=True)]
            return getattr(builder, instruction)(*operands, flags=("contract",))

        return _tile(a, b), generate

    @overload(symbol)
    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature here as on the lambda
        return (lambda a, b: apply(a, b)) if _tile in (a, b) else None


for _symbol, _instruction in (
    (operator.add, "fadd"),
    (operator.iadd, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
):
    _define(_symbol, _instruction)
