"""A vLLM platform plugin for Ascend NPUs: one graph replay for each speculative decode step."""


def register() -> str | None:
    """The `vllm.platform_plugins` entry point. None leaves vLLM on its own platform."""
    from vllm_npu_spec.devices.selection import takes_over

    return "vllm_npu_spec.platform.NpuSpecPlatform" if takes_over() else None
