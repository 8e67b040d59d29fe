"""Distil the head from the generated shards. A rerun resumes from the last checkpoint."""

import json
import random
import time
from collections.abc import Iterable, Iterator
from itertools import accumulate, count
from pathlib import Path

import torch
import torch.nn.functional as F
from common import NUM_DRAFTS, Recipe, make_parser, save_atomically
from head import Batch, Head
from safetensors.torch import save_file
from torch import Tensor

BATCH_TOKENS = 1536
VALIDATION_CHATS = 48
LEARNING_RATE = 0.03
WEIGHT_DECAY = 0.08
MOMENTUM = 0.9
NOISE = 0.3
TEACHER_TEMPERATURE = 0.7
TEACHER_TOP_K = 48
REGRESSION_WEIGHT = 3.0
CHECKPOINT_SECONDS = 180


def prepare(head: Head, chat: dict) -> dict:
    """Add the head's inputs and labels to `chat`, once: they are the same in every epoch."""
    if "aux" not in chat:
        states, first = chat["states"].float(), chat["answer_start"]
        last = states[1:, -1]
        logits = F.linear(last[first - 1 :], head.teacher) / TEACHER_TEMPERATURE
        scores, ids = logits.topk(TEACHER_TOP_K)
        chat["aux"] = (states[:-1, :-1].flatten(1) @ head.white_aux).bfloat16()
        chat["next_last"] = (last @ head.white_last).bfloat16()
        chat["label_ids"] = F.pad(ids, (0, 0, first - 1, 0))
        chat["label_weights"] = F.pad(scores.softmax(-1), (0, 0, first - 1, 0))
    return chat


def collate(head: Head, chats: list[dict], rng: random.Random | None = None) -> Batch:
    positions, has_label = [], []
    for chat in chats:
        index = torch.arange(len(chat["tokens"]) - 1)
        has_label.append((index >= chat["answer_start"] - 1) & (index < index[-1]))
        # A jump in the positions stands in for a context longer than any that was generated.
        if rng and rng.random() < 0.25:
            index = index + (index > rng.randrange(24)) * rng.randrange(2048)
        positions.append(index)

    def join(key: str) -> Tensor:
        return torch.cat([prepare(head, chat)[key] for chat in chats])

    return Batch(
        aux=join("aux").float(),
        next_last=join("next_last").float(),
        label_ids=join("label_ids"),
        label_weights=join("label_weights"),
        next_tokens=torch.cat([chat["tokens"][1:] for chat in chats]),
        positions=torch.cat(positions),
        bounds=[0, *accumulate(map(len, positions))],
        has_label=torch.cat(has_label),
    )


def batches(chats: list[dict]) -> Iterator[list[dict]]:
    group, tokens = [], 0
    for epoch in count():
        for chat in random.Random(epoch).sample(chats, len(chats)):
            group.append(chat)
            tokens += len(chat["tokens"]) - chat["answer_start"]
            if tokens >= BATCH_TOKENS:
                yield group
                group, tokens = [], 0


def distillation_loss(head: Head, batch: Batch) -> Tensor:
    total = torch.zeros(())
    for rows, hidden, logits in head(batch, NUM_DRAFTS, NOISE):
        log_probs = logits.log_softmax(-1).gather(1, batch.label_ids[rows])
        total = total - (log_probs * batch.label_weights[rows]).sum()
        total = total + REGRESSION_WEIGHT * (hidden - batch.next_last[rows]).square().mean(-1).sum()
    return total / batch.has_label.sum()


@torch.no_grad()
def validate(head: Head, chats: list[dict]) -> list[float]:
    """Return the share of answer positions from which 1, 2, ... drafts match the chat's text."""
    batch = collate(head, chats)
    matches = [
        (head.vocab[logits.argmax(-1)] == batch.next_tokens[rows + 1]).sum()
        for rows, _, logits in head(batch, NUM_DRAFTS, noise=0.0)
    ]
    return [round(float(matched / batch.has_label.sum()), 3) for matched in matches]


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum in float32; torch's own uses bfloat16, which most CPUs emulate."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {})

    @torch.no_grad()
    def update(self, rate: float) -> None:
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            x = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
            rows, columns = weight.shape
            x = x.T if rows > columns else x
            for iteration in range(4):
                gram = x @ x.T
                square = gram @ gram
                if iteration == 0:  # A tight bound on the spectral norm saves an iteration.
                    norm = square.norm() ** 0.25
                    x, gram, square = x / norm, gram / norm**2, square / norm**4
                x = torch.addmm(x, 2.0315 * square - 4.7750 * gram, x, beta=3.4445)
            x = x.T * (rows / columns) ** 0.5 if rows > columns else x
            weight.mul_(1 - rate * WEIGHT_DECAY).sub_(x, alpha=rate)
            weight.grad = None


def new_head(recipe: Recipe, chats: list[dict]) -> Head:
    answers = torch.cat([chat["tokens"][chat["answer_start"] :] for chat in chats])
    # Chats count, not occurrences alone: a rare word that one chat repeats is still rare.
    once = torch.cat([chat["tokens"].unique() for chat in chats])
    counts = 4 * once.bincount(minlength=recipe.vocab) + answers.bincount(minlength=recipe.vocab)
    sample = chats[:: max(1, len(chats) // 400)]
    states = torch.cat([chat["states"][chat["answer_start"] :] for chat in sample]).float()
    head = Head(recipe, counts, states)
    head.align(collate(head, sample))
    return head


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--output", type=Path, help="the weights; config.json goes beside them")
    parser.add_argument("--minutes", type=float, default=36, help="length of the whole schedule")
    args = parser.parse_args()
    recipe = Recipe(args)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)

    shards = sorted(recipe.work_dir.glob("shard-*.pt"))
    if not shards:
        parser.error(f"no shards in {recipe.work_dir}: run generate.py first")
    chats = [chat for shard in shards for chat in torch.load(shard, mmap=True)]
    held_out = min(VALIDATION_CHATS, 1 + len(chats) // 10)
    validation, chats = chats[:held_out], chats[held_out:]
    if not chats:
        parser.error(f"too few chats in {recipe.work_dir}: run generate.py with more --shards")
    head = new_head(recipe, chats)
    optimizer = Muon(head.parameters())
    checkpoint, done, seconds = recipe.work_dir / "checkpoint.pt", 0, 0.0
    if checkpoint.exists():
        head_state, optimizer_state, done, seconds = torch.load(checkpoint)
        head.load_state_dict(head_state)
        optimizer.load_state_dict(optimizer_state)

    start, saved, budget = time.monotonic() - seconds, seconds, args.minutes * 60
    for step, group in enumerate(batches(chats), 1):
        if seconds >= budget:
            break
        if step <= done:
            continue
        loss = distillation_loss(head, collate(head, group, random.Random(step)))
        loss.backward()
        optimizer.update(LEARNING_RATE * min(step / 10, 1 - seconds / budget))
        seconds = time.monotonic() - start
        if seconds >= min(saved + CHECKPOINT_SECONDS, budget):
            saved = seconds
            save_atomically((head.state_dict(), optimizer.state_dict(), step, seconds), checkpoint)
            accepted = validate(head, validation)
            print(f"step {step}, {seconds:.0f} s: loss {loss.item():.2f}, {accepted}", flush=True)
    output = args.output or recipe.head_dir / "model.safetensors"
    output.parent.mkdir(parents=True, exist_ok=True)
    save_file(head.export(), output, metadata={"format": "pt"})
    output.with_name("config.json").write_text(json.dumps(recipe.head_config(), indent=2) + "\n")
    print(f"The head is in {output.parent}.")


if __name__ == "__main__":
    main()
