"""Which layers share a block table, and where their pages lie."""

from types import SimpleNamespace

import pytest
import torch

from vllm_npu_spec.cache.declarations import PagedTensor, Pages
from vllm_npu_spec.cache.grouping import group_layers
from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.devices import get_device


def layers(*kinds, any_group=True):
    """From pairs of a count and a window."""
    tensors = (PagedTensor("key", 2, 8, torch.bfloat16),)
    windows = [window for count, window in kinds for _ in range(count)]
    return {f"layer.{i}": Pages(tensors, w, any_group=any_group) for i, w in enumerate(windows)}


@pytest.mark.parametrize(
    ("pages", "max_len", "windows"),
    [
        pytest.param(layers((32, None)), 32768, [None], id="no window"),
        pytest.param(layers((32, 4096)), 32768, [4096], id="Mistral"),
        pytest.param(layers((32, 4096)), 4096, [None], id="a window that no text outgrows"),
        pytest.param(layers((32, 4096)), None, [None], id="turned off"),
        pytest.param(layers((10, None), (52, 1024)), 131072, [None] + [1024] * 5, id="Gemma3-27B"),
        pytest.param(layers((36, None), (1, 2048)), 32768, [None], id="too little to gain"),
        pytest.param(layers((36, None), (5, 2048)), 32768, [None] * 6 + [2048], id="a block head"),
        pytest.param(layers((2, None), (1, 16), any_group=False), 1024, [None], id="indivisible"),
    ],
)
def test_windows_get_groups_where_that_saves_memory(pages, max_len, windows):
    groups = group_layers(pages, max_len)
    assert [group.window for group in groups] == windows
    assert sorted(name for group in groups for name in group.layers) == sorted(pages)
    assert all(pages[n].window == g.window for g in groups if g.window for n in g.layers)


def test_groups_share_their_memory_and_each_tensor_has_its_own_dtype():
    values, scales = PagedTensor("key", 1, 8, torch.int8), PagedTensor("scale", 1, 1, torch.float32)
    pages = {"full": Pages((values, scales)), "window": Pages((values,), window=4)}
    both = {name: SimpleNamespace(pages=each, per_row={}) for name, each in pages.items()}
    (device := get_device()).open(0)
    cache = Cache(device, both, group_layers(pages, 1000), (2, 9), block_size=16)
    cache.allocate(num_blocks=5, spare=0, alignment=256)
    full, window = (layer.state for layer in both.values())
    assert both["full"].group is not both["window"].group
    assert full["key"].data_ptr() == window["key"].data_ptr()
    assert [(x.dtype, x.data_ptr() % 256) for x in full.values()] == [
        (torch.int8, 0),
        (torch.float32, 0),
    ]
    assert cache.nbytes(5) == sum(x.nbytes for x in full.values()) == 5 * 16 * (8 + 4)
