"""Tiny checkpoints whose windows are far shorter than the tests' prompts."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import DECODER, EOS, randomize

_WINDOWED = {"sliding_window": 22, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24}
SLIDING, FULL = "sliding_attention", "full_attention"


def long_rope(pairs):
    return {
        "rope_type": "longrope",
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [1.0 + pair for pair in range(pairs)],
    }


FAMILIES = {
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"use_sliding_window": True, "layer_types": [SLIDING, FULL], "head_dim": 8}),
    "mixtral": ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, SLIDING, FULL, SLIDING],
            "tie_word_embeddings": False,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
                SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "phi3": ("phi3", {}),
    "phi4-mini": (
        "phi3",
        {
            "sliding_window": None,
            "original_max_position_embeddings": 200,
            "rope_parameters": long_rope(6) | {"partial_rotary_factor": 0.75},
        },
    ),
}


def settings_of(family, **overrides):
    return DECODER | _WINDOWED | FAMILIES[family][1] | overrides


def save(folder, family, **overrides):
    config = AutoConfig.for_model(FAMILIES[family][0], **settings_of(family, **overrides))
    randomize(AutoModelForCausalLM.from_config(config), config.hidden_size).save_pretrained(folder)
    return str(folder)


def reference_of(model, dtype=torch.float32):
    """Of transformers' kinds of attention, only this one caps scores."""
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")
