"""Applies `hf_overrides` to a checkpoint's config, and refuses one that would have no effect."""

import difflib
from collections.abc import Iterable
from typing import Any

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError
from hotloop.worker import models
from hotloop.worker.models.rotary import override_rope
from hotloop.worker.pooling import settings as pooling

_COMMON_KEYS = (
    "model_type",
    "architectures",
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "quantization_config",
    *pooling.CONFIG_KEYS,
)
_TEXT = "text_config"


def overridden(saved: dict[str, Any], args: EngineArgs) -> dict[str, Any]:
    given = dict(args.hf_overrides or {})
    hf_config = models.choose_code(_merged(saved, given), args.model_impl)
    family = models.family_of(hf_config)
    if family.text_keys and isinstance(text := saved.get(_TEXT), dict):
        # The decoder's settings may be given at the top, or as they are saved.
        if not isinstance(inner := given.pop(_TEXT, {}), dict):
            raise ConfigError(f"hf_overrides: {_TEXT} must be a dict, got {inner!r}")
        inner = {key: given.pop(key) for key in family.text_keys if key in given} | inner
        _check_known(inner, [*text, *family.text_keys], hf_config)
        hf_config = saved | given | {_TEXT: _merged(text, inner)}
    _check_known(given, [*saved, *_COMMON_KEYS, *family.config_keys], hf_config)
    return hf_config


def _merged(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return saved | given | override_rope(saved, given)


def _check_known(keys: Iterable[str], known: list[str], hf_config: dict[str, Any]) -> None:
    for key in set(keys).difference(known):
        raise ConfigError(
            f"hf_overrides: {key!r} would have no effect on a {hf_config['model_type']} model; "
            f"the nearest name is {difflib.get_close_matches(key, known, n=1, cutoff=0)[0]!r}"
        )
