"""A few steps of TRL's GRPO, with rollouts drafted by the demo head. It runs on a CPU.

    pip install trl
    python examples/grpo.py

After each update it prints how far the rollouts' logprobs were from the trainer's own.
"""

import json
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import trl.generation.vllm_generation
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from vllm import LLM

HEAD = Path(__file__).parent / "smollm2-135m-eagle3"
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTER = {"method": "eagle3", "model": str(HEAD), "num_speculative_tokens": 3}


def short_words(completions: list[list[dict[str, str]]], **unused: object) -> list[float]:
    texts = (completion[0]["content"] for completion in completions)
    return [len(text.split()) / max(len(text), 1) for text in texts]


def main() -> None:
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    # TRL has no setting for a drafter, so its module gets an `LLM` that has one.
    trl.generation.vllm_generation.LLM = partial(LLM, speculative_config=DRAFTER)
    questions = json.loads((HEAD / "eval_prompts.json").read_text(encoding="utf-8"))
    prompts = [{"prompt": [{"role": "user", "content": text}]} for text in questions]
    with TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_enable_sleep_mode=True,
            vllm_max_model_length=256,
            num_generations=4,
            per_device_train_batch_size=4,
            max_completion_length=24,
            max_steps=4,
            learning_rate=2e-5,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=not torch.accelerator.is_available(),
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(TARGET, short_words, settings, Dataset.from_list(prompts))
        trainer.train()
    for entry in trainer.state.log_history[:-1]:
        gap = entry["sampling/sampling_logp_difference/max"]
        print(f"step {entry['step']}: reward {entry['reward']:.3f}, largest logprob gap {gap:.1e}")
    print(json.dumps(trainer.vllm_generation.llm.collective_rpc("graph_stats")[0]))


if __name__ == "__main__":
    main()
