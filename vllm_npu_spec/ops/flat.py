"""Reads and writes of a table with a row for each request, and the n-gram search in one.

They index the flat table: with a row and a column index, Ascend would leave its AI Cores.
"""

import torch
import torch.nn.functional as F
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


def longest_match(tokens: Tensor, rows: Tensor, last: Tensor, most: int) -> tuple[Tensor, Tensor]:
    text, last = tokens.index_select(0, rows), last[:, None]
    width = text.shape[1]
    matching = torch.arange(width, device=text.device) < last  # by where a match ends
    lengths = torch.zeros_like(text, dtype=torch.float32)
    for back in range(min(most, width)):
        same = text == text.gather(1, (last - back).clamp(min=0))
        matching = matching & F.pad(same[:, : width - back], (back, 0))
        lengths += matching
    length, end = lengths.max(1)
    return length.long(), end
