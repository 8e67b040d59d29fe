"""A checkpoint whose tokenizer has markers for a thought."""

from pathlib import Path

from tests.helpers.models.targets import EOS, make_target

START, END = EOS + 1, EOS + 2


def thinker(zoo):
    """A tiny target whose last two tokens are think markers. Its template opens a thought."""
    module = make_target("llama", max_position_embeddings=2048)
    module.lm_head.weight.data[EOS:] = 0  # It does not stop or close a thought of its own accord.
    target = zoo.save(module)
    folder = Path(target.path)
    for file in folder.glob("tokenizer*.json"):
        text = file.read_text(encoding="utf-8").replace('"special": true', '"special": false')
        text = text.replace("<user>", "<think>").replace("<model>", "</think>")
        file.write_text(text, encoding="utf-8")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}<think>")
    return target
