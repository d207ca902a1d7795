"""Vectors for the CPU's kernels, which Numba compiles.

Left to itself, the compiler keeps sums in memory and reaches a third of this speed. `Lanes` are a
fixed number of fp32 values, which LLVM maps onto any CPU's registers. They take + - * /, with each
other or with a number. Arrays are contiguous, and are indexed as if flat. One of uint16 holds bf16.

Products read *words*: an fp32, or a uint32 that holds two bf16 which are neighbours in the sum.
"""

# mypy: allow-untyped-defs

import functools
import operator
import os
import threading
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from torch import Tensor

LOG2_E = 1.4426950408889634
ROWS = 4  # Of the block of sums that stays in registers.
_FEATURES = "" if "NUMBA_CPU_NAME" in os.environ else get_host_cpu_features()
COLUMNS = 64 if "+avx512f" in _FEATURES else 16
HAS_BF16 = "+avx512bf16" in _FEATURES
# These allocate nothing, and so need not count references to their arrays.
helper = njit(error_model="numpy", forceinline=True, _nrt=False)  # type: ignore[call-overload]

_one_at_a_time = threading.Lock()  # Some of Numba's pools of threads abort if two kernels run.
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


def kernel(function):
    """An entry point whose `prange` loops run on torch's own threads. It is cached on disk."""
    # Numba looks for changes only in the function's own file.
    function.__qualname__ += f"_{zlib.crc32(Path(__file__).read_bytes()):x}"
    compiled = njit(parallel=True, nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # No folder is writable.
        compiled.enable_caching()

    def run(*arguments):
        with _one_at_a_time:
            _use_threads(torch.get_num_threads(), threading.get_ident())
            return compiled(*arguments)

    return run


@functools.lru_cache(1)
def _use_threads(count, _caller):
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != count:  # Numba's start has reset it.
        torch.set_num_threads(count)
    if count > 1 and numba.threading_layer() != "omp":
        warnings.warn("Two pools of threads compete for the cores. Install libgomp1.", stacklevel=1)


def bits(tensor: Tensor) -> np.ndarray:
    """Shares the memory of a contiguous tensor."""
    array = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()
    return np.ascontiguousarray(array)


def words(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint32) if array.dtype == np.uint16 else array


class _Bfloat(ir.types._BaseFloatType):
    def __str__(self):
        return "bfloat"


_Bfloat._create_instance()


class Lanes(types.Type):
    def __init__(self, count):
        self.count = count
        super().__init__(f"Lanes({count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager, lanes):
        super().__init__(manager, lanes, ir.VectorType(_FLOAT, lanes.count))


def _address(context, builder, kind, array, index, count):
    element = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(element, ir.VectorType(context.get_data_type(kind.dtype), count).as_pointer())


def _spread(builder, value, count):
    if isinstance(value.type, ir.VectorType) and value.type.count == count:
        return value
    if not isinstance(value.type, ir.VectorType):
        value = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
    return builder.shuffle_vector(value, value, ir.VectorType(_INT, count)(None))


def _call(builder, name, result, *arguments, flags=()):
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments, fastmath=flags)


@intrinsic(prefer_literal=True)
def load(_, array, index, count):
    lanes = Lanes(count.literal_value)

    def emit(context, builder, _, arguments):
        values = builder.load(_address(context, builder, array, *arguments[:2], lanes.count), align=2)
        if array.dtype == types.uint16:
            values = builder.zext(values, ir.VectorType(_INT, lanes.count))
            values = builder.shl(values, values.type(16))
        return builder.bitcast(values, context.get_value_type(lanes))

    return lanes(array, types.intp, count), emit


@intrinsic
def store(_, array, index, lanes):
    def emit(context, builder, _, arguments):
        address = _address(context, builder, array, *arguments[:2], lanes.count)
        values = _rounded(builder, arguments[2]) if array.dtype == types.uint16 else arguments[2]
        builder.store(builder.bitcast(values, address.type.pointee), address, align=2)

    return types.void(array, types.intp, lanes), emit


def _rounded(builder, values):
    """The bits of the nearest bf16, or of the even one of two."""
    count = values.type.count
    halves, whole = ir.VectorType(ir.IntType(16), count), ir.VectorType(_INT, count)
    if HAS_BF16:
        return builder.bitcast(builder.fptrunc(values, ir.VectorType(_Bfloat(), count)), halves)
    values = builder.bitcast(values, whole)
    odd = builder.and_(builder.lshr(values, whole(16)), whole(1))
    return builder.trunc(
        builder.lshr(builder.add(builder.add(values, whole(0x7FFF)), odd), whole(16)), halves
    )


@intrinsic
def weave(_, array, row, column, lanes):
    """Store a row of a matrix of words that is summed over its rows. Even rows must come first."""

    def emit(context, builder, _, arguments):
        target, row, column, values = arguments
        paired, whole = array.dtype == types.uint32, ir.VectorType(_INT, lanes.count)
        pitch = builder.extract_value(context.make_array(array)(context, builder, target).shape, 1)
        index = builder.add(builder.mul(builder.lshr(row, row.type(int(paired))), pitch), column)
        address = _address(context, builder, array, target, index, lanes.count)
        if paired:
            low = builder.zext(_rounded(builder, values), whole)
            both = builder.or_(builder.load(address, align=4), builder.shl(low, whole(16)))
            values = builder.select(builder.trunc(row, ir.IntType(1)), both, low)
        builder.store(values, address, align=4)

    return types.void(array, types.intp, types.intp, lanes), emit


@intrinsic
def _add_product(_, sums, array, index, row):
    """`sums` plus a word of `array` times a `row` of words."""

    def emit(context, builder, _, arguments):
        sums, y, whole = arguments[0], arguments[3], ir.VectorType(_INT, row.count)
        x = _spread(builder, builder.load(_address(context, builder, array, *arguments[1:3], 1)), row.count)
        pairs = [(x, y)]
        if array.dtype == types.uint32 and HAS_BF16:
            return _dot_pairs(builder, sums, x, y)
        if array.dtype == types.uint32:
            x, y = x, builder.bitcast(y, whole)
            pairs = [
                [builder.shl(z, whole(16)) for z in (x, y)],
                [builder.and_(z, whole(-65536)) for z in (x, y)],
            ]
        for pair in pairs:
            product = builder.fmul(*(builder.bitcast(z, sums.type) for z in pair), flags=["contract"])
            sums = builder.fadd(sums, product, flags=["contract"])
        return sums

    return sums(sums, array, types.intp, row), emit


def _dot_pairs(builder, *operands):
    """The instruction takes one register, so this halves its operands until they fit."""
    count = operands[0].type.count
    if count == 16:
        pairs = [builder.bitcast(x, ir.VectorType(_Bfloat(), 32)) for x in operands[1:]]
        return _call(builder, "x86.avx512bf16.dpbf16ps.512", operands[0].type, operands[0], *pairs)

    def lanes(first, end):
        return ir.VectorType(_INT, end - first)(list(range(first, end)))

    halves = lanes(0, count // 2), lanes(count // 2, count)
    parts = [_dot_pairs(builder, *(builder.shuffle_vector(x, x, half) for x in operands)) for half in halves]
    return builder.shuffle_vector(*parts, lanes(0, count))


@intrinsic
def prefetch(_, array, index):
    def emit(context, builder, _, arguments):
        address = builder.bitcast(_address(context, builder, array, *arguments, 1), _INT.as_pointer())
        _call(builder, "prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return types.void(array, types.intp), emit


def at_least(x, floor):
    """The larger of each pair, or NaN where `x` is."""


def _elementwise(function, emit):
    """Define a function of two, of which one may be a number or a single lane."""

    def widest(*kinds):
        return max((kind for kind in kinds if isinstance(kind, Lanes)), key=lambda x: x.count, default=None)

    def lower(context, builder, signature, arguments):
        x, y = (
            value if isinstance(kind, Lanes) else context.cast(builder, value, kind, types.float32)
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return emit(builder, *(_spread(builder, value, signature.return_type.count) for value in (x, y)))

    type_callable(function)(lambda _: lambda x, y: widest(x, y))
    for kinds in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *kinds)(lower)


_elementwise(operator.add, lambda builder, x, y: builder.fadd(x, y, flags=["contract"]))
_elementwise(operator.sub, lambda builder, x, y: builder.fsub(x, y, flags=["contract"]))
_elementwise(operator.mul, lambda builder, x, y: builder.fmul(x, y, flags=["contract"]))
_elementwise(operator.truediv, lambda builder, x, y: builder.fdiv(x, y))
_elementwise(
    at_least, lambda builder, x, floor: builder.select(builder.fcmp_ordered("<", x, floor), floor, x)
)


@intrinsic
def largest(_, lanes):
    name = f"vector.reduce.fmax.v{lanes.count}f32"
    return types.float32(lanes), lambda _, b, __, x: _call(b, name, _FLOAT, *x, flags=["nnan"])


@intrinsic
def total(_, lanes):
    name = f"vector.reduce.fadd.v{lanes.count}f32"
    return types.float32(lanes), lambda _, b, __, x: _call(
        b, name, _FLOAT, _FLOAT(-0.0), *x, flags=["reassoc"]
    )


@intrinsic
def keep(_, lanes, first, end, other):
    """Lanes first:end, and the number `other` in the rest."""

    def emit(_, builder, __, arguments):
        values, first, end, other = (_spread(builder, value, lanes.count) for value in arguments)
        index = first.type(list(range(lanes.count)))
        inside = builder.and_(builder.icmp_signed(">=", index, first), builder.icmp_signed("<", index, end))
        return builder.select(inside, values, other)

    return lanes(lanes, types.int32, types.int32, types.float32), emit


@intrinsic
def _shift_into_exponent(_, lanes):
    def emit(_, builder, __, arguments):
        whole = ir.VectorType(_INT, lanes.count)
        shifted = builder.shl(builder.bitcast(arguments[0], whole), whole(23))
        return builder.bitcast(shifted, arguments[0].type)

    return lanes(lanes), emit


@helper
def exp2(x):
    """To fp32's precision for x below 128, and 0 from -127 down."""
    x = at_least(x, -127)
    rounded = x + (2**23 + 127)  # Its low bits are those of the nearest power of two's exponent.
    y = (x - (rounded - (2**23 + 127))) * 0.6931471805599453
    series = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720))))))
    return series * _shift_into_exponent(rounded)


@helper
def multiply(out, out_row, keeps, a, a_start, a_row, a_step, b, depth, columns, ahead=None):
    """a [ROWS, depth] @ b [depth, columns] goes to `out` from `out_row` on, or is added if it `keeps`.

    Row r of `a` starts at `a_start + r * a_row`, and goes on by `a_step`. Columns come in whole runs.
    `a` and `b` are words. `ahead` is (start, step): a word of `b` to fetch for each of its rows.
    """
    width = out.shape[1]
    for column in range(0, columns, COLUMNS):
        at, kept = out_row * width + column, COLUMNS * keeps
        sum0, sum1 = (
            keep(load(out, at, COLUMNS), 0, kept, 0),
            keep(load(out, at + width, COLUMNS), 0, kept, 0),
        )
        sum2 = keep(load(out, at + 2 * width, COLUMNS), 0, kept, 0)
        sum3 = keep(load(out, at + 3 * width, COLUMNS), 0, kept, 0)
        for k in range(depth):
            row, index = load(b, k * b.shape[1] + column, COLUMNS), a_start + k * a_step
            if ahead is not None:
                prefetch(b, ahead[0] + k * ahead[1])
            sum0 = _add_product(sum0, a, index, row)
            sum1 = _add_product(sum1, a, index + a_row, row)
            sum2 = _add_product(sum2, a, index + 2 * a_row, row)
            sum3 = _add_product(sum3, a, index + 3 * a_row, row)
        store(out, at, sum0)
        store(out, at + width, sum1)
        store(out, at + 2 * width, sum2)
        store(out, at + 3 * width, sum3)


def _rectangles(combine):
    @helper
    def apply(target, at, target_row, source, start, source_row, rows, columns):
        whole = columns & ~15
        for column in range(0, whole, 16):
            for row in range(rows):
                place, values = (
                    at + row * target_row + column,
                    load(source, start + row * source_row + column, 16),
                )
                store(target, place, combine(load(target, place, 16), values))
        for column in range(whole, columns):
            for row in range(rows):
                place, values = (
                    at + row * target_row + column,
                    load(source, start + row * source_row + column, 1),
                )
                store(target, place, combine(load(target, place, 1), values))

    return apply


# A rectangle of `source` goes to `target`. Each has its own start, and distance between rows.
copy, add = _rectangles(helper(lambda _, new: new)), _rectangles(helper(lambda old, new: old + new))


@helper
def scale_row(array, start, count, factor):
    whole = start + (count & ~15)
    for at in range(start, whole, 16):
        store(array, at, load(array, at, 16) * factor)
    for at in range(whole, start + count):
        store(array, at, load(array, at, 1) * factor)


@njit
def matrix(rows, columns, dtype):
    """Zeros, padded for `multiply`, with every row starting on a cache line."""
    rows, columns = -(-rows // ROWS) * ROWS, -(-columns // COLUMNS) * COLUMNS
    room = np.zeros(rows * columns + 16, dtype)
    skip = -np.int64(room.ctypes.data) // 4 % 16
    return room[skip : skip + rows * columns].reshape(rows, columns)
