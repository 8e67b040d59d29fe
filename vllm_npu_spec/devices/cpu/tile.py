"""The inner loop of matmul and attention: a few rows times a panel of 16 columns.

It is written in LLVM's vector types, which compile to the host's own SIMD. Each output is summed
in one fixed order, so a row's result does not depend on the rows beside it.

numba renews a cached kernel only when the kernel's own file changes: after an edit here, delete
`__pycache__`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
MAX_ROWS = 6  # Their sums fill 12 of AVX2's 16 registers.
PREFETCH_BYTES = 1024  # With several rows, the core itself does not look far enough ahead.

FLOAT, INT, BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(8)
BYTES = BYTE.as_pointer()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)


@intrinsic(prefer_literal=True)
def _tile(typing: Any, out: Any, x: Any, panel: Any, first: Any, rows: Any) -> Any:
    """`multiply` for `rows` rows, a constant, from `first` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        outs = context.make_array(out)(context, builder, args[0])
        xs = context.make_array(x)(context, builder, args[1])
        strands = [
            context.make_array(panel.dtype)(context, builder, strand)
            for strand in cgutils.unpack_tuple(builder, args[2])
        ]
        index = args[3].type

        def at(array: Any, indices: list[Any], kind: Any) -> Any:
            address = builder.bitcast(array.data, BYTES)
            for axis, place in enumerate(indices):
                stride = builder.extract_value(array.strides, axis)
                address = builder.gep(address, [builder.mul(place, stride)])
            return builder.bitcast(address, kind.as_pointer())

        def input_at(row: Any, k: Any) -> Any:
            if x.layout == "C":  # With a constant stride, the addresses fit in the registers.
                return builder.load(builder.gep(at(xs, [row], FLOAT), [k]))
            return builder.load(at(xs, [row, k], FLOAT))

        def load_rows(strand: Any, step: Any) -> list[Any]:
            if panel.dtype.dtype == types.float32:
                return [builder.load(at(strand, [step], FLOATS), align=4)]
            pairs = builder.load(at(strand, [step], INTS), align=4)
            low = builder.shl(pairs, INTS([16] * LANES))
            high = builder.and_(pairs, INTS([-1 << 16] * LANES))
            return [builder.bitcast(half, FLOATS) for half in (low, high)]

        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(FLOATS, [FLOATS] * 3), f"llvm.fmuladd.v{LANES}f32"
        )
        prefetch = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [BYTES, *[INT] * 3]), "llvm.prefetch.p0"
        )
        indices = [builder.add(args[3], index(i)) for i in range(rows.literal_value)]
        places = [at(outs, [row], FLOATS) for row in indices]
        sums = [cgutils.alloca_once_value(builder, builder.load(p, align=4)) for p in places]
        with cgutils.for_range(builder, builder.extract_value(strands[0].shape, 0)) as loop:
            if len(strands) > 1:  # a weight, which comes from memory
                for strand in strands:
                    ahead = builder.gep(at(strand, [loop.index], BYTE), [index(PREFETCH_BYTES)])
                    builder.call(prefetch, [ahead, INT(0), INT(3), INT(1)])  # read, keep, data
            rights = [right for strand in strands for right in load_rows(strand, loop.index)]
            for turn, right in enumerate(rights):
                k = builder.add(builder.mul(loop.index, index(len(rights))), index(turn))
                for row, total in zip(indices, sums, strict=True):
                    left = builder.insert_element(FLOATS(None), input_at(row, k), INT(0))
                    left = builder.shuffle_vector(left, left, INTS(None))
                    added = builder.call(multiply_add, [left, right, builder.load(total)])
                    builder.store(added, total)
        for place, total in zip(places, sums, strict=True):
            builder.store(builder.load(total), place, align=4)

    if isinstance(rows, types.IntegerLiteral):
        return types.void(out, x, panel, types.intp, rows), emit
    return None


@njit(fastmath=False)
def multiply(out: np.ndarray, x: np.ndarray, panel: tuple[np.ndarray, ...]) -> None:
    """out [M, LANES] += x [M, K] @ panel [K, LANES].

    The panel is float32, or int32 with two rows of bfloat16 in each of its own. Its rows are dealt
    out in turn to one or more arrays, its strands. They and the rows of `out` must be contiguous;
    `x` may have any strides.
    """
    first = 0
    while first < len(x):
        left = len(x) - first
        # Two even tiles beat a full one and a thin one, whose few sums wait on each other.
        rows = (left + 1) // 2 if MAX_ROWS < left < 2 * MAX_ROWS else min(left, MAX_ROWS)
        if rows == 6:
            _tile(out, x, panel, first, 6)
        elif rows == 5:
            _tile(out, x, panel, first, 5)
        elif rows == 4:
            _tile(out, x, panel, first, 4)
        elif rows == 3:
            _tile(out, x, panel, first, 3)
        elif rows == 2:
            _tile(out, x, panel, first, 2)
        else:
            _tile(out, x, panel, first, 1)
        first += rows
