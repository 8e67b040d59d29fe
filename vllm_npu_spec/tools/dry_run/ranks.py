"""This process as the first rank of a fake process group. No rank talks to another."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue


@contextlib.contextmanager
def first_rank(config: VllmConfig) -> Iterator[None]:
    """Whichever host's line it is. A sum over the host network finds the other ranks idle."""
    parallel = config.parallel_config
    parallel.node_rank = parallel.data_parallel_rank = parallel.data_parallel_index = 0
    if parallel.data_parallel_size > 1:
        parallel.data_parallel_rank_local = 0
        if not config.model_config.is_moe:  # as vLLM's engine process does
            parallel.reconfigure_for_independent_dp_rank()
    ranks = parallel.world_size_across_dp
    a_node, new_group = max(ranks // parallel.nnodes, 1), dist.new_group

    def fake_group(ranks: list[int] | None = None, **options: Any) -> Any:
        options["backend"] = "fake"
        return new_group(ranks, **options)

    def same_node(group: Any, source_rank: int = 0) -> list[bool]:
        nodes = [rank // a_node for rank in dist.get_process_group_ranks(group)]
        return [node == nodes[source_rank] for node in nodes]

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with (
            patch.object(dist, "new_group", fake_group),
            patch.object(dist, "monitored_barrier", lambda *args, **kwargs: None),  # gloo's alone
            patch.object(parallel_state, "in_the_same_node_as", same_node),
            patch.object(MessageQueue, "create_from_process_group", lambda *args, **kwargs: None),
        ):
            yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
