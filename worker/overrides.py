"""Applies `hf_overrides` to a checkpoint's config, and refuses one that would have no effect."""

import difflib
from collections.abc import Iterable
from typing import Any

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError
from hotloop.worker import models
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.rotary import override_rope, rope_sections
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
_TEXT, _TIED = "text_config", "tie_word_embeddings"
_OF_ANY_ROPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section"}


def overridden(saved: dict[str, Any], args: EngineArgs) -> dict[str, Any]:
    given = dict(args.hf_overrides or {})
    hf_config = models.choose_code(_merged(saved, given), args.model_impl)
    family = models.family_of(hf_config)
    if family.text_keys:
        hf_config = _with_decoder(saved, given, family)
    _check_known(given, [*saved, *_COMMON_KEYS, *family.config_keys, *family.text_keys], hf_config)
    _check_effect(given, hf_config)
    return hf_config


def _with_decoder(
    saved: dict[str, Any], given: dict[str, Any], family: type[CausalLM]
) -> dict[str, Any]:
    """The decoder's settings may be given, and may be saved, at the top or in `text_config`."""
    if not isinstance(nested := given.get(_TEXT, {}), dict):
        raise ConfigError(f"hf_overrides: {_TEXT} must be a dict, got {nested!r}")
    text = saved.get(_TEXT) if isinstance(saved.get(_TEXT), dict) else None
    outer = {key: value for key, value in given.items() if key not in (_TEXT, *family.text_keys)}
    inner = {key: given[key] for key in (*family.text_keys, _TIED) if key in given} | nested
    if text is None and family.may_be_flat:
        hf_config = _merged(saved, outer | {k: v for k, v in inner.items() if k != "model_type"})
    else:
        hf_config = saved | outer | {_TEXT: _merged(text or {}, inner)}
    if "model_type" not in nested:  # or else it is a whole config, with all its defaults
        _check_known(nested, [*(text or saved), *family.text_keys], hf_config)
        _check_effect(nested, hf_config)
    return hf_config


def _merged(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    return saved | given | override_rope(saved, given)


def _check_known(keys: Iterable[str], known: list[str], hf_config: dict[str, Any]) -> None:
    for key in set(keys).difference(known):
        nearest = difflib.get_close_matches(str(key), known, n=1, cutoff=0)[0]
        raise _in_vain(key, hf_config, f"the nearest name is {nearest!r}")


def _check_effect(given: dict[str, Any], hf_config: dict[str, Any]) -> None:
    """Of keys that are known, but that the family or another key switches off."""
    family = models.family_of(hf_config)
    for key, only in getattr(family, "fixed", {}).items():
        if given.get(key, only) != only:
            raise _in_vain(key, hf_config, f"it is always {only!r}")
    for section in rope_sections(given):
        if (section.get("rope_type") or section.get("type") or "default") == "default":
            for key in sorted(section.keys() - _OF_ANY_ROPE):
                if not isinstance(section[key], dict):  # as one kind of layer's section is
                    raise _in_vain(key, hf_config, "give a rope_type that scales")
    for key in ("sliding_window", "use_sliding_window"):
        if given.get(key) and not any(family.describe(hf_config).windows):
            advice = "no layer would have a window; see layer_types and use_sliding_window"
            raise _in_vain(key, hf_config, advice)


def _in_vain(key: str, hf_config: dict[str, Any], why: str) -> ConfigError:
    model = hf_config["model_type"]
    return ConfigError(f"hf_overrides: {key!r} would have no effect on a {model} model; {why}")
