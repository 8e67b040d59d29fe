"""No drafts: keep the target's inner hidden states, to train a head on."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.declarations import PagedTensor, Pages, Stateful
from vllm_npu_spec.cache.model_state import ModelState
from vllm_npu_spec.models.shapes import is_latent
from vllm_npu_spec.ops.graph_params import RoleParams
from vllm_npu_spec.spec_decode.proposer import Drafting, Drafts, Proposer, Verified
from vllm_npu_spec.state.batch import Batch
from vllm_npu_spec.state.rows import Request, Rows

LAYERS = "eagle_aux_hidden_state_layer_ids"


class KeptStates(nn.Module, Stateful):
    """In pages beside the keys, so that a cached prefix has its states too."""

    layer_name = "kept_states"

    def __init__(self, count: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.pages = Pages((PagedTensor("states", count, width, dtype),), replicated=True)


class Extractor(Proposer):
    has_model = False

    @classmethod
    def max_drafts(cls, decode_rows: int) -> int:
        return 1

    @classmethod
    def check(cls, config: VllmConfig) -> None:
        layers, model = _layers(config), config.model_config
        first, last = int(is_latent(model)), model.get_total_num_hidden_layers()
        if (
            not layers
            or len(set(layers)) < len(layers)
            or not first <= min(layers) <= max(layers) <= last
        ):
            raise ValueError(
                f"{LAYERS} is {layers}. Give distinct numbers from {first} to {last}, in the "
                "hf_config of the speculative config's draft_model_config."
            )
        if config.parallel_config.decode_context_parallel_size > 1:
            raise ValueError(
                "vllm-npu-spec cannot extract hidden states under decode context parallelism. "
                "Start without --decode-context-parallel-size."
            )

    def __init__(self, config: VllmConfig, target: VllmModule, rows: Rows) -> None:
        layers, model = _layers(config), config.model_config
        target.set_aux_hidden_state_layers(tuple(layers))
        self.kept = KeptStates(len(layers), model.get_hidden_size(), model.dtype)
        self.stores, self.state = (self.kept,), ModelState(self.kept, "draft", config)
        self.device = rows.device

    def propose(
        self, batch: Batch, verified: Verified, drafting: Drafting, graph_params: RoleParams
    ) -> Drafts:
        meta = self.state.metadata(batch, batch.layout, verified.start, batch.seq_len_bounds, {})
        slots = meta.slot_mapping.clamp(min=0).long()  # No request owns block 0.
        self.kept.state["states"].flatten(0, 1).index_copy_(0, slots, torch.stack(verified.aux, 1))
        none = torch.zeros_like(verified.computed)
        return Drafts(none[:, None].expand(-1, drafting.num_drafts), none)

    def copy_out(self, request: Request) -> Callable[[], Tensor]:
        """[tokens, layers, hidden], of a prompt whose last step has been launched."""
        pages, length = self.kept.state["states"], request.prompt_len
        blocks = self.kept.group.table[request.row, : -(-length // pages.shape[1])]
        wait = self.device.copy_out([pages[blocks].flatten(0, 1)[:length].view(torch.uint8)])
        return lambda: torch.from_numpy(wait()[0]).view(pages.dtype)


def _layers(config: VllmConfig) -> list[int]:
    return list(getattr(config.speculative_config.draft_model_config.hf_config, LAYERS, ()))
