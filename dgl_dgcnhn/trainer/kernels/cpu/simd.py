"""A fixed-width vector of float32 columns as a Numba value.

Numba keeps an accumulator array in memory, and loads and stores it at every edge. A tile is an LLVM vector, so a
row's running sums stay in registers, on whatever vector width the processor has.

Matrices are C-contiguous, with a multiple of the tile's columns. One of dtype int16 holds bfloat16 bits.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

TILE = 32  # two accumulators of this width leave half of AVX2's registers free
_TILES = (8, 16, TILE)
CACHE_LINE = 64

_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_F32 = ir.FloatType()


def _tile_for(width: int) -> int:
    return next((tile for tile in _TILES if width <= tile), TILE)


def padded_width(width: int) -> int:
    return width + -width % _tile_for(width)


@cache
def lanes_for(width: int) -> np.ndarray:
    """An empty array whose dtype states the tile for tables of that width. Numba compiles a kernel for each dtype."""
    return np.empty(0, [("lanes", np.uint8, (_tile_for(width),))])


class _TileType(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"float32_tile_{count}")
        self.count = count


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: _TileType) -> None:
        super().__init__(manager, tile, ir.VectorType(_F32, tile.count))


def _words(count: int, value: int | list[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(_I32, count), value if isinstance(value, list) else [value] * count)


def _address(context: Any, builder: Any, signature: Any, args: Any, kind: ir.Type) -> Any:
    """Of matrix[row, column], from a call's first three arguments."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    index = [context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2)]
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, signature.args[0], matrix, index), kind.as_pointer()
    )


def _read(context: Any, builder: Any, signature: Any, args: Any, element: ir.Type, count: int) -> Any:
    kind = ir.VectorType(element, count)
    return builder.load(_address(context, builder, signature, args, kind), align=2, typ=kind)


def _as_tile(context: Any, builder: Any, value: Any, kind: Any, count: int) -> Any:
    if isinstance(kind, _TileType):
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(ir.Constant(ir.VectorType(_F32, count), None), scalar, _I32(0))
    return builder.shuffle_vector(first, first, _words(count, 0))


@intrinsic
def columns(_: Any, lanes: Any) -> Any:
    return types.intp(lanes), lambda context, *_: context.get_constant(types.intp, lanes.dtype.size)


@intrinsic
def zeros(_: Any, lanes: Any) -> Any:
    count = lanes.dtype.size
    return _TileType(count)(lanes), lambda *_: ir.Constant(ir.VectorType(_F32, count), None)


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if matrix.dtype == types.float32:
            return _read(context, builder, signature, args, _F32, count)
        words = builder.zext(_read(context, builder, signature, args, _I16, count), ir.VectorType(_I32, count))
        return builder.bitcast(builder.shl(words, _words(count, 16)), ir.VectorType(_F32, count))

    count = lanes.dtype.size
    return _TileType(count)(matrix, row, column, lanes), generate


@intrinsic
def load_shuffled(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """`load`, but of bfloat16 it gives the even columns and then the odd ones, which takes half the instructions."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if matrix.dtype == types.float32:
            return _read(context, builder, signature, args, _F32, count)
        pairs = _read(context, builder, signature, args, _I32, count // 2)
        even = builder.shl(pairs, _words(count // 2, 16))
        odd = builder.and_(pairs, _words(count // 2, -(2**16)))
        joined = builder.shuffle_vector(even, odd, _words(count, list(range(count))))
        return builder.bitcast(joined, ir.VectorType(_F32, count))

    count = lanes.dtype.size
    return _TileType(count)(matrix, row, column, lanes), generate


@intrinsic
def unshuffled(_: Any, matrix: Any, value: Any) -> Any:
    """For a sum of what `load_shuffled` gave of that matrix."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        order = _words(value.count, [column // 2 + column % 2 * value.count // 2 for column in range(value.count)])
        return args[1] if matrix.dtype == types.float32 else builder.shuffle_vector(args[1], args[1], order)

    return value(matrix, value), generate


def _store(context: Any, builder: Any, signature: Any, args: Any, align: int = 2) -> Any:
    value = args[3]
    count = signature.args[3].count
    if signature.args[0].dtype != types.float32:
        bits = builder.bitcast(value, ir.VectorType(_I32, count))
        sixteen = _words(count, 16)
        to_even = builder.add(builder.and_(builder.lshr(bits, sixteen), _words(count, 1)), _words(count, 0x7FFF))
        value = builder.trunc(builder.lshr(builder.add(bits, to_even), sixteen), ir.VectorType(_I16, count))
    return builder.store(value, _address(context, builder, signature, args, value.type), align=align)


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(*call: Any) -> None:
        _store(*call)

    return types.void(matrix, row, column, value), generate


@intrinsic
def store_past_cache(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """For values that nothing reads soon. The matrix must start on a cache line."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        align = min(CACHE_LINE, value.count * matrix.dtype.bitwidth // 8)
        instruction = _store(context, builder, signature, args, align)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(matrix, row, column, value), generate


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = _address(context, builder, signature, args, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, lanes.dtype.size * matrix.dtype.bitwidth // 8, CACHE_LINE):
            builder.call(function, [builder.gep(start, [_I32(offset)]), _I32(0), _I32(3), _I32(1)])

    return types.void(matrix, row, column, lanes), generate


@intrinsic
def total(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_F32, [_F32, args[0].type])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{value.count}f32")
        return builder.call(function, [_F32(0), args[0]], fastmath=("reassoc",))

    return types.float32(value), generate


@intrinsic
def reaches(_: Any, value: Any, limit: Any) -> Any:
    """Whether any column is at least `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limits = _as_tile(context, builder, args[1], signature.args[1], value.count)
        mask = ir.IntType(value.count)
        return builder.icmp_unsigned("!=", builder.bitcast(builder.fcmp_ordered(">=", args[0], limits), mask), mask(0))

    return types.boolean(value, limit), generate


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    """Make `symbol` work between tiles, and between a tile and a number."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = [
                _as_tile(context, builder, *pair, tile.count) for pair in zip(args, signature.args, strict=True)
            ]
            return getattr(builder, instruction)(*operands, flags=("contract",))

        tile = a if isinstance(a, _TileType) else b
        return tile(a, b), generate

    @overload(symbol)
    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature here as on the lambda
        return (lambda a, b: apply(a, b)) if _TileType in (type(a), type(b)) else None


for _symbol, _instruction in (
    (operator.add, "fadd"),
    (operator.iadd, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
):
    _define(_symbol, _instruction)
