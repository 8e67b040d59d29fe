"""Reads and writes of a table with a row for each request.

They index the flat table: with a row and a column index, Ascend would leave its AI Cores.
"""

from torch import Tensor


def read(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[rows, columns]`."""
    places = rows * table.shape[1] + columns
    return table.view(-1).index_select(0, places.flatten()).view(places.shape)


def write(table: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> None:
    """`table[rows, columns] = values`."""
    places = rows * table.shape[1] + columns
    table.view(-1).index_copy_(0, places.flatten(), values.flatten().to(table.dtype))


def add(table: Tensor, rows: Tensor, columns: Tensor, values: Tensor) -> None:
    """`table[rows, columns] += values`, where a place may come more than once."""
    places = rows * table.shape[1] + columns
    table.view(-1).index_add_(0, places.flatten(), values.flatten())
