"""Tells whether a checkpoint's config describes the model that is running."""

import re
from typing import Any

import msgspec

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import CheckpointError
from hotloop.worker import models
from hotloop.worker.models.rotary import LongRope, Plain, Yarn

# Trainers change these freely, and they change no result.
_WITHOUT_EFFECT = re.compile(
    r"dropout|drop$|padding_idx|token_id|use_cache|initializer|init_std|aux_loss|router_logits"
    r"|max_position|max_seq_len|name_or_path|transformers_version|dtype|architectures|label"
    r"|mtp|nextn|pretraining_tp|problem_type|chunk_size_feed|summary_|jitter|max_window_layers"
)


def check_same(hf_config: dict[str, Any], config: EngineConfig, folder: str) -> None:
    """Configs spell the same setting in many ways, so compare the models that they describe."""
    ours, theirs = _settings(config.model.hf_config, config), _settings(hf_config, config)
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name) and not _WITHOUT_EFFECT.search(name):
            raise CheckpointError(
                f"{folder} holds another model: its {name} is {theirs.get(name)!r}, and the "
                f"engine's is {ours.get(name)!r}; start a new engine for it"
            )


def _settings(hf_config: dict[str, Any], config: EngineConfig) -> dict[str, object]:
    family = models.family_of(hf_config)
    shape = family.describe(hf_config)
    found: dict[str, object] = {"model_type": hf_config["model_type"], **shape._asdict()}
    model = family(hf_config, range(shape.num_layers), config.max_model_len)
    found |= model.further_settings()
    for prefix, module in model.named_modules():
        found[prefix] = type(module).__name__
        for name, value in vars(module).items():
            if isinstance(value, Plain) and not isinstance(value, Yarn | LongRope):
                value = msgspec.structs.replace(value, max_position_embeddings=1)
            if name != "shape" and _is_setting(value):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(each is None or _is_setting(each) for each in value)
    return isinstance(value, int | float | str | msgspec.Struct)
