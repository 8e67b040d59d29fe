"""Cut groups of rows into tiles, with a grid that does not depend on the groups' sizes.

A group is a request's query rows, or an expert's tokens. Program g takes the first tile of group
g. Each program after those looks at one row in every `ROWS`, and takes the next tile to begin in
that row's group. So the grid grows with groups plus rows, not with groups times the longest.
"""

import triton
import triton.language as tl
from torch import Tensor

MIN_DOT = 16  # `tl.dot` takes no shorter side


def padded(size: int) -> int:
    return max(MIN_DOT, triton.next_power_of_2(size))


def dense_last(x: Tensor) -> Tensor:
    """The kernels take any stride but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


def count_programs(groups: int, rows: int, longest: int, tile_rows: int) -> int:
    return groups + (triton.cdiv(rows, tile_rows) if longest > tile_rows else 0)


@triton.jit
def find_tile(
    starts: tl.tensor,  # [groups + 1]: each group's first item, then the end
    owner: tl.tensor,  # [items]: the item's group, or out of range for an item of none
    groups: tl.tensor,
    ROWS_PER_ITEM: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's group, its first row and the group's end. Idle if row >= end."""
    program = tl.program_id(0)
    later = program >= groups
    seen = tl.maximum(program - groups, 0) * ROWS
    group = tl.load(owner + seen // ROWS_PER_ITEM, later, 0).to(tl.int32)
    group = tl.where(later, tl.minimum(tl.maximum(group, 0), groups - 1), program)
    start = tl.load(starts + group) * ROWS_PER_ITEM
    end = tl.load(starts + group + 1) * ROWS_PER_ITEM
    row = tl.where(seen > start, start + tl.cdiv(seen - start, ROWS) * ROWS, end)
    return group, tl.where(later, row, start), end
