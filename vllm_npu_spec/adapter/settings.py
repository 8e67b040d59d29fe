"""The plugin's own settings: `--additional-config '{"npu_spec": {...}}'`."""

from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from pydantic import TypeAdapter, ValidationError
from vllm.config import VllmConfig

from vllm_npu_spec.log import logger

KEY = "npu_spec"


@dataclass(frozen=True)
class Settings:
    adaptive: bool = False  # pick the number of drafts from measured step times and acceptance
    fused: bool = True  # use the device's fused operators, where plain ones would also do
    force_async: bool = False  # keep async scheduling, even where its slack rows are costly

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        given = _additional(config).get(KEY) or {}
        if not isinstance(given, dict):
            raise ValueError(f'{KEY} must be an object, such as {{"{KEY}": {{"adaptive": true}}}}.')
        known, values = [field.name for field in fields(cls)], {}
        for name, value in given.items():
            key = str(name).strip().lower()
            if key not in known:
                close = get_close_matches(key, known, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(known)}."
                raise ValueError(f"{KEY} has no setting {name!r}. {hint}")
            values[key] = _boolean(key, value)
        return cls(**values)


def _boolean(key: str, value: object) -> bool:
    """An empty text is false, as an unset shell variable gives one."""
    try:
        return TypeAdapter(bool).validate_python(str(value).strip() or False)
    except ValidationError:
        raise ValueError(f"{KEY}.{key} must be true or false, not {value!r}.") from None


def _additional(config: VllmConfig) -> dict[str, Any]:
    return config.additional_config if isinstance(config.additional_config, dict) else {}


def check_settings(config: VllmConfig) -> None:
    if Settings.of(config).adaptive and config.speculative_config is None:
        raise ValueError(f"{KEY}.adaptive needs a drafter. Add --speculative-config, or drop it.")
    foreign = sorted(set(_additional(config)) - {KEY})
    for name in foreign:
        if get_close_matches(name.strip().lower(), [KEY], cutoff=0.8):
            raise ValueError(f"--additional-config has the key {name!r}. Did you mean {KEY!r}?")
    if foreign:
        logger.warning_once(
            "vllm-npu-spec ignores these --additional-config keys: %s. Its own go under %r.",
            ", ".join(foreign),
            KEY,
        )
