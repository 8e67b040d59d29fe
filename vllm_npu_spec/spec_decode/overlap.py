"""How far the host may run ahead of the device."""

from vllm.config import VllmConfig

from vllm_npu_spec.config.settings import Settings
from vllm_npu_spec.config.speculation import in_lockstep, overlap_slack
from vllm_npu_spec.devices.interface import Device
from vllm_npu_spec.log import logger
from vllm_npu_spec.models.checks import is_served
from vllm_npu_spec.models.shapes import shape_of
from vllm_npu_spec.spec_decode.methods import PROPOSERS


def configure_overlap(config: VllmConfig, device: Device) -> None:
    # Any deeper, vLLM may hold a step back for its grammar until a later turn of its loop, while
    # the other ranks wait for that step inside theirs.
    if in_lockstep(config) and config.scheduler_config.async_scheduling_depth > 2:
        config.scheduler_config.async_scheduling_depth = 2
        logger.info("--async-scheduling-depth becomes 2: ranks that share experts step together.")
    if config.scheduler_config.async_scheduling and (reason := _obstacle(config, device)):
        config.scheduler_config.async_scheduling = False
        logger.info("Async scheduling is off, as %s. A step is still one replay.", reason)


def _obstacle(config: VllmConfig, device: Device) -> str | None:
    """Where attention takes its lengths from the host, running ahead costs slack rows."""
    spec = config.speculative_config
    if spec is None or spec.method not in PROPOSERS or not is_served(config.model_config):
        return None
    shape, slack = shape_of(config.model_config, config), overlap_slack(config)
    if shape.indexer and spec.draft_model_config:  # Then only a dense drafter needs slack rows.
        shape = shape_of(spec.draft_model_config, config)
    verified = spec.num_speculative_tokens + 1
    if reason := device.overlap_obstacle(
        shape, verified + PROPOSERS[spec.method].extra_rows, slack
    ):
        return reason
    # By now vLLM has turned its default into True, which hides an explicit --async-scheduling.
    if not Settings.of(config).force_async and (
        cost := device.costly_slack(shape, verified, slack)
    ):
        return f"{cost} (npu_spec.force_async keeps it on)"
    return None
