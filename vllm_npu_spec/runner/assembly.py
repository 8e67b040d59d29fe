"""Load the models, and assemble the step around them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from safetensors import SafetensorError
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import get_model
from vllm.utils.gc_utils import freeze_gc_heap

from vllm_npu_spec.aliases import VllmModule
from vllm_npu_spec.cache.declarations import stateful_layers
from vllm_npu_spec.cache.forward import Forward
from vllm_npu_spec.cache.grouping import group_layers
from vllm_npu_spec.cache.pool import Cache
from vllm_npu_spec.decisions import Decisions
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.layers.moe import fold_output_scale, report_routes
from vllm_npu_spec.loading.packing import Packer
from vllm_npu_spec.loading.refill import Shapes, shapes_of
from vllm_npu_spec.loading.rotation import fold_rotation
from vllm_npu_spec.loading.unloaded import check_loaded, checked_loading
from vllm_npu_spec.lora.slots import Slots
from vllm_npu_spec.models.checks import is_listed
from vllm_npu_spec.models.family import MissingWeights
from vllm_npu_spec.models.registry import HEADS
from vllm_npu_spec.models.standard import check_layers
from vllm_npu_spec.proof.choosing import choose_ways
from vllm_npu_spec.runner.step import Step
from vllm_npu_spec.sampling.sampler import Sampler
from vllm_npu_spec.spec_decode.acceptance import SyntheticAcceptance
from vllm_npu_spec.spec_decode.fitting import cover_context, drafter_ranks
from vllm_npu_spec.spec_decode.lookup import Lookup
from vllm_npu_spec.spec_decode.proposer import Proposer
from vllm_npu_spec.spec_decode.registry import method_of, proposer_of
from vllm_npu_spec.spec_decode.window import narrow_window
from vllm_npu_spec.state.rows import Rows


class Models(NamedTuple):
    """As the checkpoints have them, until `packer` has run."""

    target: VllmModule
    proposer: Proposer | None
    modules: list[VllmModule]  # the target, and the drafter if it has a model
    shapes: list[Shapes]  # of each
    packer: Packer


def read_models(config: VllmConfig, rows: Rows, with_drafter: bool) -> Models:
    spec, packer = config.speculative_config, Packer(rows.device.kernels, config.model_config)
    with checked_loading(config):
        with _explaining(config.model_config.model, Proposer.if_weights_missing):
            target = get_model(vllm_config=config)
            check_loaded(target)
        check_layers(target, config.model_config, config)
        proposer = _load_proposer(config, target, rows) if with_drafter else None
    modules = [target]
    packer.survey(target, is_listed(config.model_config) and not config.lora_config)
    if proposer and proposer.model:
        cover_context(proposer.model, config.model_config.max_model_len)
        narrow_window(proposer.model, Decisions.of(config).draft_window)
        fold_rotation(config, target, proposer.model)
        packer.survey(proposer.model, spec.method in HEADS or is_listed(spec.draft_model_config))
        modules.append(proposer.model)
    for layer in (x for model in modules for x in model.modules() if isinstance(x, MoERunner)):
        fold_output_scale(layer)
    shapes = [shapes_of(model, model is not target) for model in modules]
    return Models(target, proposer, modules, shapes, packer)


def load(device: Device, config: VllmConfig) -> tuple[Step, Models]:
    # Loading and capture collect garbage many times, and each would walk all that was imported.
    freeze_gc_heap()
    spec = config.speculative_config
    rows = Rows(
        device,
        max_requests=config.scheduler_config.max_num_seqs,
        max_len=config.model_config.max_model_len,
        max_drafts=config.num_speculative_tokens,
    )
    if config.model_config.supports_multimodal_inputs:
        rows.expect_pictures(config.model_config.get_vocab_size(), config.model_config.uses_mrope)
    models = read_models(config, rows, with_drafter=spec is not None)
    if config.model_config.supports_multimodal_inputs and config.model_config.is_mm_prefix_lm:
        for layer in stateful_layers(models.target).values():
            vars(layer)["sees_pictures_whole"] = True
    choose_ways(device, config, models.modules)  # before packing, which depends on them
    models.packer.pack(layer for model in models.modules for layer in model.modules())
    if config.aux_output_config.enabled:
        report_routes(models.target)

    synthetic = spec and spec.rejection_sample_method == "synthetic"
    vocab = config.model_config.get_vocab_size()
    stores = models.proposer.stores if models.proposer else ()
    step = Step(
        rows=rows,
        cache=_cache_for([*models.modules, *stores], config, rows),
        target=Forward(models.target, "target", config, rows),
        sampler=Sampler(device, config, rows.padding + 1),
        proposer=models.proposer,
        lookup=Lookup(rows, vocab) if Decisions.of(config).lookup else None,
        adapters=Slots(config, models.target, rows) if config.lora_config else None,
        synthetic=SyntheticAcceptance(device, spec) if synthetic else None,
        counts_nans=envs.VLLM_COMPUTE_NANS_IN_LOGITS,  # VLLM_RAISE_ON_LOGIT_NANS sets it too
    )
    return step, models


def _cache_for(models: list[VllmModule], config: VllmConfig, rows: Rows) -> Cache:
    layers = {name: layer for model in models for name, layer in stateful_layers(model).items()}
    pages = {name: layer.pages for name, layer in layers.items() if layer.pages}
    groupings = group_layers(pages, Decisions.of(config).grouping_len)
    block_size = config.cache_config.block_size
    # Draft passes and slack rows reach past the longest text. They find block 0 there.
    reach = config.model_config.max_model_len + 3 * rows.max_drafts + 2
    columns = reach // (block_size * config.parallel_config.decode_context_parallel_size) + 2
    shape, snapshots = (rows.padding + 1, columns), Decisions.of(config).snapshots
    return Cache(rows.device, layers, groupings, shape, block_size, snapshots)


def _load_proposer(config: VllmConfig, target: VllmModule, rows: Rows) -> Proposer:
    spec = config.speculative_config
    kind = proposer_of(method_of(spec))
    with _explaining(spec.model, kind.if_weights_missing), drafter_ranks(config):
        proposer = kind(config, target, rows)
        if proposer.model:
            check_loaded(proposer.model)
    return proposer


@contextmanager
def _explaining(model: str, if_weights_missing: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(
            f"A weight file of {model} is truncated or damaged ({error}). Download it again."
        ) from error
    except MissingWeights as error:
        raise ValueError(if_weights_missing.format(model=model, names=error)) from None
