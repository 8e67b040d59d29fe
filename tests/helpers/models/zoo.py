"""Checkpoints on disk, each made once for a test run."""

from dataclasses import dataclass
from functools import cache
from itertools import count

import torch

from tests.helpers.models.targets import EXTRA_TOKEN, make_target, make_tokenizer


@dataclass(frozen=True)
class Checkpoint:
    path: str
    module: torch.nn.Module  # the float32 reference


class Zoo:
    def __init__(self, root):
        self._folders = (root / f"model-{i}" for i in count())
        self.target = cache(self._target)
        self.noisy = cache(self._noisy)
        self.with_mtp = cache(self._with_mtp)

    def folder(self):
        folder = next(self._folders)
        folder.mkdir()
        return folder

    def save(self, module):
        folder = self.folder()
        module.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return Checkpoint(str(folder), module)

    def with_larger_tokenizer(self, checkpoint):
        saved, tokenizer = self.save(checkpoint.module), make_tokenizer()
        tokenizer.add_tokens([EXTRA_TOKEN])
        tokenizer.save_pretrained(saved.path)
        return saved

    def _target(self, family="llama", **changes):
        return self.save(make_target(family, **changes))

    def _with_mtp(self, family, trained=False, **changes):
        """Return the checkpoint and its MTP module's reference."""
        from tests.helpers.models.hybrid import HYBRIDS, hybrid_with_mtp
        from tests.helpers.models.mtp import save_with_mtp

        if family in HYBRIDS:
            return hybrid_with_mtp(self, family, trained, **changes)
        return save_with_mtp(self, family, trained, **changes)

    @torch.no_grad()
    def _noisy(self, family="llama", **changes):
        """The target with a little noise: as its drafter, it is right about two times in three."""
        module, generator = make_target(family, **changes), torch.Generator().manual_seed(1)
        weight = module.lm_head.weight
        weight += 0.25 * weight.std() * torch.randn(weight.shape, generator=generator)
        return self.save(module)
