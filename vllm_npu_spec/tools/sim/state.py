"""What the simulated device is doing. One process drives one device."""

from dataclasses import dataclass
from typing import Any

from vllm_npu_spec.tools.sim.errors import SimError


@dataclass
class State:
    device: int | None = None
    capture: Any = None  # the NPUGraph being captured
    update: Any = None  # the open task update
    pending: Any = None  # the replay that still waits for events
    replaying: bool = False
    largest_result: int = 0  # bytes that one kernel returned, since the peak was last reset

    def require_device(self) -> int:
        if self.device is None:
            raise SimError("the NPU is used before torch.npu.set_device")
        return self.device


STATE = State()
