"""The decorator, record operations and byte readers that all kernel modules use."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from iotctl.native.jit import Array as Array
from iotctl.native.jit import Record as Record
from iotctl.native.jit import kernel as kernel
from iotctl.native.jit import outlined_kernel as outlined_kernel

HashKey = tuple[int, int, int, int, int]
CACHE_LINE_BYTES = 64
PREFETCH_DISTANCE = 4  # in entries of a ring buffer


def _define_clear(_: Any, record: Any) -> Any:
    """Return the signature and code generator of a `memset` of `record` to zero."""

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        cgutils.memset(builder, arguments[0], context.get_constant(numba.intp, record.size), 0)

    return numba.void(record), emit_code


def _define_copy(_: Any, target: Any, source: Any) -> Any:
    """Return the signature and code generator of a `memcpy` from `source` to `target`."""

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        one = context.get_constant(numba.intp, 1)
        cgutils.raw_memcpy(builder, arguments[0], arguments[1], one, target.size)

    return numba.void(target, source), emit_code


def _define_load(_: Any, data: Any, offset: Any) -> Any:
    """Return the signature and code generator of an unaligned load from `data` at `offset`."""

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        start = context.make_array(data)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(64).as_pointer())
        return builder.load(pointer, align=1)

    return numba.uint64(data, numba.int64), emit_code


def _define_add_flags(_: Any, counts: Any, added: Any, removed: Any) -> Any:
    """Return the signature and code generator of `counts[i] += added[i] - removed[i]`.

    `counts` has 16-bit elements, and `i` ranges over the low eight bits of `added` and `removed`.
    """

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        bits, lanes = ir.VectorType(ir.IntType(1), 8), ir.VectorType(ir.IntType(16), 8)
        increments, decrements = (
            builder.zext(builder.bitcast(builder.trunc(flags, ir.IntType(8)), bits), lanes)
            for flags in arguments[1:]
        )
        start = context.make_array(counts)(context, builder, arguments[0]).data
        pointer = builder.bitcast(start, lanes.as_pointer())
        total = builder.add(builder.load(pointer, align=2), builder.sub(increments, decrements))
        builder.store(total, pointer, align=2)

    return numba.void(counts, numba.int64, numba.int64), emit_code


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit with `builder` a prefetch of the cache line at the byte `pointer`."""
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    # The operands mean: for reading, into every cache level, as data.
    builder.call(function, [pointer, *map(cgutils.int32_t, (0, 3, 1))])


def _define_prefetch(_: Any, array: Any, index: Any) -> Any:
    """Return the signature and code generator of a cache prefetch of `array` at `index`."""

    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        start = context.make_array(array)(context, builder, arguments[0]).data
        element = builder.gep(start, [arguments[1]])
        _emit_prefetch(builder, builder.bitcast(element, cgutils.voidptr_t))

    return numba.void(array, numba.int64), emit_code


def _define_record_prefetch(_: Any, record: Any) -> Any:
    """Return the signature and code generator of a prefetch of every cache line of `record`."""

    def emit_code(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        start = builder.bitcast(arguments[0], cgutils.voidptr_t)
        for offset in (*range(0, record.size, CACHE_LINE_BYTES), record.size - 1):
            _emit_prefetch(builder, builder.gep(start, [cgutils.int32_t(offset)]))

    return numba.void(record), emit_code


prefetch_element: Any = intrinsic(_define_prefetch)  # the index may be out of bounds
prefetch_record: Any = intrinsic(_define_record_prefetch)
_load_word: Any = intrinsic(_define_load)
add_flag_counts: Any = intrinsic(_define_add_flags)  # one vector addition
# numba's own code zeroes and assigns records one byte at a time.
clear_record: Any = intrinsic(_define_clear)
copy_record: Any = intrinsic(_define_copy)


# Untrusted bytes are read only through the functions below. `offset` must not be negative.
@kernel
def read_u8(data: Array, offset: int) -> int:
    """Return the byte of `data` at `offset`, or 0 past the end."""
    return int(np.int64(data[np.uintp(offset)])) if offset < len(data) else 0


@kernel
def read_u16(data: Array, offset: int) -> int:
    """Return the big-endian 16-bit integer of `data` at `offset`, or 0 past the end."""
    return read_u8(data, offset) << 8 | read_u8(data, offset + 1) if offset + 1 < len(data) else 0


@kernel
def read_u32(data: Array, offset: int) -> int:
    """Return the big-endian 32-bit integer of `data` at `offset`, or 0 past the end."""
    if offset + 3 < len(data):
        return read_u16(data, offset) << 16 | read_u16(data, offset + 2)
    return 0


@kernel
def read_u48(data: Array, offset: int) -> int:
    """Return the MAC address of `data` at `offset` as a big-endian integer."""
    return read_u16(data, offset) << 32 | read_u32(data, offset + 2)


@kernel
def read_u64(data: Array, offset: int) -> int:
    """Return the 64 bits of `data` at `offset` as a big-endian signed integer."""
    return read_u32(data, offset) << 32 | read_u32(data, offset + 4)


@kernel
def read_u16_le(data: Array, offset: int) -> int:
    """Return the little-endian 16-bit integer of `data` at `offset`; missing bytes are 0."""
    return read_u8(data, offset) | read_u8(data, offset + 1) << 8


@kernel
def mix_hash(state: Any, value: Any) -> Any:
    """Return the unsigned 64-bit hash `state` updated with the integer `value`."""
    product = (np.uint64(state) ^ np.uint64(value)) * np.uint64(0x9E3779B97F4A7C15)
    return product ^ product >> np.uint64(29)


@kernel
def hash_bytes(state: Any, data: Array, start: int, stop: int) -> Any:
    """Return the hash `state` updated with the bytes of `data` from `start` up to `stop`."""
    state, stop = np.uint64(state), min(stop, len(data))
    if stop - start < 8:
        for offset in range(start, stop):
            state = mix_hash(state, read_u8(data, offset))
        return state
    for offset in range(start, stop - 8, 8):
        state = mix_hash(state, _load_word(data, offset))
    return mix_hash(state, _load_word(data, stop - 8))
