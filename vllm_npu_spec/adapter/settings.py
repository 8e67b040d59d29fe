"""The plugin's own settings: `--additional-config '{"npu_spec": {...}}'`."""

import os
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, TypeAdapter, ValidationError
from vllm.config import VllmConfig

from vllm_npu_spec.ops.ways import Offers

KEY = "npu_spec"
WAYS, PROOF_SECONDS = "NPU_SPEC_WAYS", "NPU_SPEC_PROOF_SECONDS"  # environment variables


@dataclass(frozen=True)
class Settings:
    adaptive: bool = False  # pick the number of drafts from measured step times and acceptance
    lookup: bool = True  # let a match in the request's own text overrule the drafter
    draft_window: int | None = None  # 0 for none; by default, the length that a head was trained on
    int8_cache: bool | None = None  # for sparse attention; by default, as the checkpoint asks
    fused: bool = True  # use the device's fused operators, where plain ones would also do
    force_async: bool = False  # never wait for exact lengths, even where slack rows are costly

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        given = additional(config).get(KEY) or {}
        if not isinstance(given, dict):
            raise ValueError(f'{KEY} must be an object, such as {{"{KEY}": {{"adaptive": true}}}}.')
        known, values = [field.name for field in fields(cls)], dict[str, Any]()
        for name, value in given.items():
            key = str(name).strip().lower()
            if key not in known:
                close = get_close_matches(key, known, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(known)}."
                raise ValueError(f"{KEY} has no setting {name!r}. {hint}")
            read = _tokens if key == "draft_window" else _boolean
            values[key] = (
                None if (key, value) == ("int8_cache", None) else read(f"{KEY}.{key}", value)
            )
        return cls(**values)


def _boolean(key: str, value: object) -> bool:
    """An empty text is false, as an unset shell variable gives one."""
    try:
        return TypeAdapter(bool).validate_python(str(value).strip() or False)
    except ValidationError:
        raise ValueError(f"{key} must be true or false, not {value!r}.") from None


def _tokens(key: str, value: object) -> int | None:
    if value is None or value == "":
        return None
    try:
        return TypeAdapter(NonNegativeInt).validate_python(0 if value is False else str(value))
    except ValidationError:
        raise ValueError(
            f"{key} must be a number of tokens, or 0 for none, not {value!r}."
        ) from None


def switch(config: VllmConfig, key: str) -> bool | None:
    """One of vllm-ascend's keys, if it is given."""
    value = additional(config).get(key)
    return None if value is None else _boolean(key, value)


def pinned_ways(settings: Settings, offers: Offers) -> tuple[tuple[str, str], ...]:
    pins = {"lengths": "ahead"} if settings.force_async and "lengths" in offers else {}
    for pin in filter(str.strip, os.environ.get(WAYS, "").split(",")):
        work, _, way = (word.strip() for word in pin.partition("="))
        if work not in offers:
            known = ", ".join(offers) or "none"
            raise ValueError(f"{WAYS} names the work {work!r}, and this device has: {known}.")
        if way not in (names := [each.name for each in offers[work].ways]):
            raise ValueError(f"{WAYS} has {pin.strip()!r}. Give {work} one of: {', '.join(names)}.")
        pins[work] = way
    return tuple(pins.items())


def proof_seconds() -> float:
    try:
        return TypeAdapter(NonNegativeFloat).validate_python(os.environ.get(PROOF_SECONDS) or 60)
    except ValidationError:
        raise ValueError(
            f"{PROOF_SECONDS} must be a number of seconds, or 0 for no proof."
        ) from None


def additional(config: VllmConfig) -> dict[str, Any]:
    return config.additional_config if isinstance(config.additional_config, dict) else {}


def check_settings(config: VllmConfig) -> None:
    if Settings.of(config).adaptive and config.speculative_config is None:
        raise ValueError(f"{KEY}.adaptive needs a drafter. Add --speculative-config, or drop it.")
    for name in sorted(set(additional(config)) - {KEY}):
        if get_close_matches(name.strip().lower(), [KEY], cutoff=0.8):
            raise ValueError(f"--additional-config has the key {name!r}. Did you mean {KEY!r}?")
