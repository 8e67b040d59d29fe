"""The reference takes the experts that the engine took, which must be nearly its own choice.

Rounding settles a near tie between two experts either way, and another expert moves the logits by
far more than any margin. So workers log each token's input to an MoE layer, with its experts. The
reference finds a token in the logs by that input, whichever rank, batch or pass it was in.
"""

import os
import pickle
import uuid
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from vllm.model_executor.layers.fused_moe import RoutedExperts

from tests.helpers.margins import is_exact
from vllm_npu_spec.ops.packed import Packed
from vllm_npu_spec.worker import Worker

WORKER = "tests.helpers.routing.LoggingWorker"
STEP_ROWS = 1 << 15  # tokens times MoE layers
SAME_TOKEN = 0.25  # the distance between two inputs, as a share of their length
ROUTER_MARGIN = 0.16  # how far rounding may move a router's logit, whose standard deviation is 1


def folder():
    return Path(os.environ["TEST_ROUTINGS"])


class LoggingWorker(Worker):
    """It notes the choices on the device, so a replay notes them too."""

    log = None

    def load_model(self, **options):
        super().load_model(**options)
        step = self.runner.step
        models = filter(None, [step.target.model, step.proposer and step.proposer.model])
        layers = [x for model in models for x in model.modules() if isinstance(x, RoutedExperts)]
        if is_exact(self.vllm_config) or not layers:
            return
        self.log, self.count = folder() / uuid.uuid4().hex, torch.tensor([0], device=self.device)
        self.inputs = torch.zeros(STEP_ROWS, layers[0].hidden_size, device=self.device)
        self.ids = self.inputs.new_zeros(STEP_ROWS, layers[0].top_k, dtype=torch.int32)
        note = self.note

        class Noting(Packed):
            """Its function stays the same, as a reload compares that."""

            def __call__(self, x, weights, ids, *rest):
                note(x, ids)
                return super().__call__(x, weights, ids, *rest)

        for layer in layers:
            layer.packed.__class__ = Noting

    def note(self, x, ids):
        rows = (self.count + torch.arange(len(x), device=self.device)).clamp(max=STEP_ROWS - 1)
        self.inputs.index_copy_(0, rows, x.float())
        self.ids.index_copy_(0, rows, ids)
        self.count.add_(len(x))

    @torch.inference_mode()
    def sample_tokens(self, grammar_output):
        if not self.log:
            return super().sample_tokens(grammar_output)
        self.count.zero_()
        output = super().sample_tokens(grammar_output)
        self.synchronize_device()
        count = int(self.count)
        assert count <= STEP_ROWS
        with self.log.open("ab") as file:
            file.write(pickle.dumps([x[:count].cpu().numpy() for x in (self.inputs, self.ids)]))
        return output


def is_router(module):
    return type(module).__name__.lower().endswith("topkrouter")


def has_experts(checkpoint):
    module = getattr(checkpoint, "module", None)
    return module is not None and any(map(is_router, module.modules()))


def forget_routings():
    """Two engines may route one token differently, and only one of them is being judged."""
    for log in folder().iterdir():
        log.unlink()


def as_the_engine_routed():
    """A context for a pass of transformers' models. Without logs, they route by themselves."""
    logs = [read(path, path.stat().st_size) for path in sorted(folder().iterdir())]
    return register_module_forward_pre_hook(partial(follow, logs)) if logs else nullcontext()


@lru_cache(maxsize=8)
def read(path, size):
    """Inputs [N, hidden] and their experts [N, top_k], without padding that holds a NaN."""
    steps = []
    with path.open("rb") as file:
        while file.tell() < size:
            steps.append(map(torch.from_numpy, pickle.load(file)))
    inputs, ids = map(torch.cat, zip(*steps, strict=True))
    finite = inputs.isfinite().all(-1)
    return inputs[finite], ids[finite].long().sort().values


def follow(logs, router, arguments):
    """Move a router's input just so far that it picks the engine's experts."""
    if not is_router(router):
        return None
    x, rest = arguments[0].flatten(0, -2).clone(), arguments[1:]
    logs = [log for log in logs if log[0].shape[1] == x.shape[1]]
    if not logs:
        return None
    inputs, ids = map(torch.cat, zip(*logs, strict=True))
    distance, nearest = torch.cdist(x, inputs).min(-1)
    found, theirs = distance < SAME_TOKEN * x.norm(dim=-1), ids[nearest]

    def differs():
        own = router.forward(x, *rest)[2].sort().values
        return found & (own != theirs).any(-1)

    # The direction that raises the logits of their experts by 1, and lowers all others by 1.
    signs = torch.full((len(x), len(router.weight)), -1.0).scatter(1, theirs, 1.0)
    direction = signs @ torch.linalg.pinv(router.weight).T
    for _ in range(16):
        x += ROUTER_MARGIN / 16 * direction * differs()[:, None]
    wrong = differs().nonzero()[:, 0].tolist()
    assert not wrong, f"the experts of tokens {wrong} are no near tie with the reference's"
    return x.view_as(arguments[0]), *rest
