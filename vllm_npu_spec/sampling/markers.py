"""What opens and ends a thought, read from the engine's reasoning parser."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.parser.engine.parser_engine_config import ParserEngineConfig, ParserState
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.tokenizers import TokenizerLike, cached_tokenizer_from_config

Marker = list[list[int]]  # for each of its places, the tokens that may stand there


@dataclass
class Markers:
    starts: list[Marker]
    ends: list[Marker]
    call_starts: list[Marker] = field(default_factory=list)  # Each also ends a thought.
    call_ends: list[Marker] = field(default_factory=list)
    turn_ends: list[Marker] = field(default_factory=list)  # They end a thought only in a prompt.


def can_end_thinking(config: VllmConfig) -> bool:
    """Without reasoning markers, vLLM itself refuses a thinking budget."""
    reasoning = config.reasoning_config
    return bool(reasoning and reasoning.enabled) and not ending_is_foreign(config)


def ending_is_foreign(config: VllmConfig) -> bool:
    ending = config.reasoning_config and config.reasoning_config.reasoning_end_token_ids
    return max(ending or [0]) >= config.model_config.get_vocab_size()


def read_markers(config: VllmConfig) -> Markers:
    reasoning = config.reasoning_config
    start, end = reasoning.reasoning_start_token_ids, reasoning.natural_reasoning_end_token_ids
    markers = Markers([_exactly(start)], [_exactly(end)])
    # The forced ending may be a phrase without the model's marker. It must not be forced again.
    forced = reasoning.reasoning_end_token_ids
    if not any(forced[i : i + len(end)] == end for i in range(len(forced))):
        markers.ends.append(_exactly(forced))
    if reasoning.reasoning_parser:
        if plugin := config.structured_outputs_config.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(plugin)
        tokenizer = cached_tokenizer_from_config(config.model_config)
        parser = ReasoningParserManager.get_reasoning_parser(reasoning.reasoning_parser)(
            tokenizer, chat_template_kwargs={"thinking": True, "enable_thinking": True}
        )
        add_parsers_markers(markers, parser, tokenizer, start)
    return markers


def add_parsers_markers(
    markers: Markers, parser: ReasoningParser, tokenizer: TokenizerLike, start: list[int]
) -> None:
    spell = Speller(tokenizer)
    markers.ends += spell(_ending_texts(parser))
    if engine := getattr(parser, "_parser_engine", None):
        rules = engine.parser_engine_config
        thought, in_call = {ParserState.REASONING}, {s for s in ParserState if "TOOL" in s.name}
        outside = set(ParserState) - in_call
        markers.ends += spell(_terminals(rules, thought, outside - thought))
        markers.call_starts += spell(_terminals(rules, thought, in_call))
        markers.call_ends += spell(_terminals(rules, in_call, outside))
        markers.turn_ends += spell(rules.turn_boundary_tokens & spell.vocab.keys())
    # Other parsers, a user's among them, list nothing. So ask about each of the added tokens.
    if not parser.is_reasoning_end(start):
        added = tokenizer.get_added_vocab().values()
        markers.ends.append([[t for t in added if parser.is_reasoning_end([*start, t])]])


def _ending_texts(parser: Any) -> list[str]:
    """The endings that may be several tokens, which each kind of parser keeps in its own place."""
    texts = [parser.reasoning_end_str, *getattr(parser, "valid_response_starts", ())]  # Granite
    texts += map(parser.model_tokenizer.decode, getattr(parser, "_exit_ids", ()))  # Kimi-K3
    if template := getattr(parser, "response_template", None):  # a checkpoint's own format
        thought = template.fields.get("reasoning_content")
        texts += (thought and thought.close_literals) or ()
    return [text for text in texts if text]


def _terminals(
    rules: ParserEngineConfig, before: set[ParserState], after: set[ParserState]
) -> list[str]:
    """Each spelling of what takes the parser from a state of `before` to one of `after`."""
    texts: list[str] = []
    for (state, name), transition in rules.transitions.items():
        if state in before and transition.next_state in after:
            spellings = rules.terminals.get(name, ())
            texts += [spellings] if isinstance(spellings, str) else spellings
    return texts


class Speller:
    """Turns texts into markers. A text's first and last token may merge with the text around it."""

    def __init__(self, tokenizer: TokenizerLike) -> None:
        self.tokenizer, self.vocab = tokenizer, tokenizer.get_vocab()

    def __call__(self, texts: Iterable[str]) -> list[Marker]:
        return [self._spell(text) for text in sorted(set(texts))]

    def _spell(self, text: str) -> Marker:
        if text in self.vocab:
            return [[self.vocab[text]]]
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        marker = _exactly(tokens)
        if len(tokens) > 1:
            first, *_, last = self.tokenizer.convert_ids_to_tokens(tokens)
            first = first.removeprefix("▁")  # SentencePiece puts a space before a text.
            marker[0] = self._tokens_where(lambda piece: piece.endswith(first))
            marker[-1] = self._tokens_where(lambda piece: piece.startswith(last))
        return marker

    def _tokens_where(self, fits: Callable[[str], bool]) -> list[int]:
        return [token for piece, token in self.vocab.items() if fits(piece)]


def _exactly(tokens: list[int]) -> Marker:
    return [[token] for token in tokens]
