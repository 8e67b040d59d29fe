"""Prompts: the user's file, the built-in ones or random ones, as token ids."""

import json
import random
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_npu_spec.tools.bench.tables import is_table, read_table
from vllm_npu_spec.tools.bench.workload import BenchError, Prompts

# One user message, or a chat: {"messages": [...]}, perhaps with "tools".
Prompt = str | dict[str, Any]

CHAT_PROMPTS = (
    "Explain how a bicycle's gears make climbing easier.",
    "Write a short email that moves our meeting from Monday to Thursday.",
    "Write a Python function that checks whether a year is a leap year.",
    "Give me some tips for sleeping better.",
    "Tell a short story about a cat who runs a bakery.",
    "What caused the Industrial Revolution?",
    "How do I cook a simple tomato soup?",
    "Compare living in a city with living in the countryside.",
)
# Where a record may hold its prompt. `body` is of OpenAI's batch files, `conversations` of
# ShareGPT, and `turns` of MT-Bench.
KEYS = ("body", "messages", "conversations", "turns", "prompt", "question", "text")
SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")


class NothingToAnswer(ValueError):
    """Collections of real chats, such as ShareGPT, hold some like this."""


def read_prompts(path: Path) -> list[Prompt]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise BenchError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    prompts, unanswerable = [], []
    for place, record in _records(path, text).items():
        try:
            prompts.append(_prompt(record))
        except NothingToAnswer as error:
            unanswerable.append(f"{place}: {error}")
        except ValueError as error:
            raise BenchError(f"{path}, {place}: {error}.") from error
    if not prompts:
        raise BenchError(", ".join([f"{path} holds no prompt", *unanswerable[:1]]) + ".")
    if unanswerable:
        count, first = len(unanswerable), unanswerable[0]
        print(f"Skipping {count} of the chats in {path}, such as {first}.", file=sys.stderr)
    return prompts


def _records(path: Path, text: str) -> dict[str, Any]:
    """By their place in the file, which is one JSON value, JSON Lines, a table or plain lines."""
    # Not `splitlines`, which also splits at separators that a JSON string may hold.
    lines = {f"line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    whole, first = _container(text), next(iter(lines.values()), "")
    if isinstance(whole, dict) or _is_chat(whole):
        return {"item 1": whole}
    if whole is not None:
        return {f"item {n}": record for n, record in enumerate(whole, 1)}
    if path.suffix in (".jsonl", ".ndjson") or _container(first):
        return {place: _parse(line, f"{path}, {place},") for place, line in lines.items()}
    if path.suffix == ".json" or first.strip() in ("[", "{"):
        return {"item 1": _parse(text, str(path))}
    return read_table(path, text, first) if lines and is_table(path, first) else lines


def _container(text: str) -> list[Any] | dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), list | dict):
            return value
    return None


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BenchError(f"{where} is not JSON: {error}") from error


def _is_chat(value: Any) -> bool:
    if not (value and isinstance(value, list)):
        return False
    return all(isinstance(m, dict) and ("role" in m or "from" in m) for m in value)


def _prompt(record: Any, tools: Any = None) -> Prompt:
    if isinstance(record, str) and record:
        return record
    if isinstance(record, dict) and (key := next((k for k in KEYS if record.get(k)), None)):
        value = record[key]
        first_turn = key == "turns" and isinstance(value, list)
        return _prompt(value[0] if first_turn else value, record.get("tools"))
    if isinstance(record, dict) and record.keys() & {"messages", "conversations", "turns"}:
        raise NothingToAnswer("the chat is empty")
    if not _is_chat(record):
        raise ValueError(
            f"a prompt is a text, a list of chat messages, or an object with one of them under "
            f"{', '.join(KEYS)}; not {json.dumps(record)[:60]}"
        )
    messages = [_message(message) for message in record]
    while messages and messages[-1]["role"] == "assistant":  # A logged chat holds its answer.
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        raise NothingToAnswer("the chat has no message to answer")
    return {"messages": messages, "tools": tools}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if "role" not in message:
        speaker = str(message["from"])
        message = {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError("a message may hold only text")
    if not content and message["role"] == "user":
        raise NothingToAnswer("a user's message has no content")
    return message | {"content": "\n".join(part["text"] for part in parts)}


def chat_prompts(model: str, prompts: Sequence[Prompt], **options: Any) -> Prompts:
    """Through the model's chat template. A base model gets the texts alone."""
    from jinja2 import TemplateError
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, **options)

    def encode(number: int, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = {"messages": [{"role": "user", "content": prompt}]}
        messages, tools = prompt["messages"], prompt.get("tools")
        if tokenizer.chat_template is None:
            return tokenizer.encode("\n\n".join(message["content"] for message in messages))
        try:
            return tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, return_dict=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise BenchError(f"The chat template refuses prompt {number}: {error}") from error

    return [encode(number, prompt) for number, prompt in enumerate(prompts, 1)]


def random_prompts(count: int, length: int, vocab: int) -> Prompts:
    rng = random.Random(length)
    return [rng.choices(range(vocab), k=length) for _ in range(count)]
