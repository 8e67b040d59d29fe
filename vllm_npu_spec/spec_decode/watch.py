"""A broken drafter still gives correct text, so its only sign is acceptance near zero."""

import numpy as np

from vllm_npu_spec.log import logger

WINDOW = 300  # proposals
NEAR_ZERO = 0.02


class AcceptanceWatch:
    def __init__(self) -> None:
        self._proposals = self._hits = 0
        self._warned = False

    def observe(self, verified: np.ndarray, accepted: np.ndarray, copied: int) -> None:
        """Copies do not count, or lookup would hide the fault."""
        self._proposals += int(np.count_nonzero(verified))
        self._hits += int(accepted.sum()) - copied
        if self._proposals < WINDOW:
            return
        if self._hits < NEAR_ZERO * self._proposals and not self._warned:
            self._warned = True
            logger.warning(
                "Only %d of the drafter's own drafts were accepted in the last %d proposals, so it "
                "slows this server down. Likely causes: a drafter made for another target or "
                "fine-tune, wrong Eagle3 layer ids, prompts without the chat template, or a very "
                "high temperature. npu_spec.adaptive stops drafting while it does not pay.",
                self._hits,
                self._proposals,
            )
        self._proposals = self._hits = 0
