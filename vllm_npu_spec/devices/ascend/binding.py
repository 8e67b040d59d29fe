"""All that ties the Ascend device to real hardware, and so all that the test rig replaces."""

from typing import Any

import torch

from vllm_npu_spec.devices.interface import Binding


def check_torch_build() -> None:
    """Loading torch_npu beside a CUDA build aborts the process, which Python cannot catch."""
    if torch.version.cuda is not None:
        raise RuntimeError(
            f"torch {torch.__version__} is a CUDA build, and torch-npu cannot share a process "
            "with it. Install the CPU builds of torch, torchvision and torchaudio "
            "(see docs/install.md)."
        )


def hccl_name(group: Any) -> str:
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(group.rank())


BINDING = Binding("npu", "PrivateUse1", "hccl", check_torch_build, hccl_name)
