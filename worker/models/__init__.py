"""The model families, by the `model_type` of their config.json."""

import re
from typing import Any

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.models import bert
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.gemma import Gemma2, Gemma3, Gemma3WithoutVision
from hotloop.worker.models.gpt2 import GPT2
from hotloop.worker.models.granite import Granite
from hotloop.worker.models.idefics3 import Idefics3
from hotloop.worker.models.llama import Llama, MiMo, Mistral, Qwen2, Qwen3
from hotloop.worker.models.mixtral import GraniteMoe, Mixtral, Qwen3Moe
from hotloop.worker.models.phi3 import Phi3
from hotloop.worker.models.qwen_vl import Qwen25VL
from hotloop.worker.models.whisper import Whisper

FAMILIES: dict[str, type[CausalLM]] = {
    **bert.FAMILIES,
    "gemma2": Gemma2,
    "gemma3": Gemma3WithoutVision,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "idefics3": Idefics3,
    "llama": Llama,
    "mimo": MiMo,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen2_5_vl": Qwen25VL,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "whisper": Whisper,
}


WRAPPED = "hotloop_runs_transformers_code"
"""In a config, it says that `model_impl` chose transformers' modelling code."""


def choose_code(hf_config: dict[str, Any], model_impl: str) -> dict[str, Any]:
    """The config with the choice in it, which then goes wherever the config does."""
    hf_config = {key: value for key, value in hf_config.items() if key != WRAPPED}
    is_ours = str(hf_config.get("model_type")) in FAMILIES
    wrapped = model_impl == "transformers" or (model_impl == "auto" and not is_ours)
    return hf_config | {WRAPPED: True} if wrapped else hf_config


def family_of(hf_config: dict[str, Any]) -> type[CausalLM]:
    model_type = hf_config.get("model_type")
    family: type[CausalLM]
    if hf_config.get(WRAPPED):
        from hotloop.worker.models.fallback.model import family_for  # it takes seconds

        family = family_for(hf_config)
    elif isinstance(model_type, str) and model_type in FAMILIES:
        family = FAMILIES[model_type]
    else:
        raise CheckpointError(
            f"config.json: model_type {model_type!r} is not supported; "
            f"supported are {', '.join(FAMILIES)}, and others with model_impl='auto'"
        )
    names = hf_config.get("architectures") or family.architectures
    # A classifier is its family's base model, to which the engine adds the head.
    listed = names if isinstance(names, list | tuple) else ()
    bases = (re.sub("For(Sequence|Token)Classification$", "Model", str(name)) for name in listed)
    if not any(base in family.architectures for base in bases):
        has_base = any(name.endswith("Model") for name in family.architectures)
        raise CheckpointError(
            f"config.json: architectures {names!r} is not supported; a {model_type} model is a "
            f"{family.architectures[0]}{', or a classifier' if has_base else ''}"
        )
    return family
