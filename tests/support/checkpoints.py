"""Tiny random checkpoints, written by transformers, and the real ones that tests download."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

VOCAB = 320
EOS = 2

DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def _llama(**rope):
    return "llama", DECODER | {"rope_parameters": {"rope_theta": 5000.0, **rope}}


FAMILIES = {
    "llama": _llama(rope_type="default"),
    "llama-linear": _llama(rope_type="linear", factor=4.0),
    "llama-llama3": _llama(
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "llama-yarn": _llama(rope_type="yarn", factor=4.0, original_max_position_embeddings=128),
    "llama-yarn-tuned": _llama(
        rope_type="yarn",
        factor=4.0,
        original_max_position_embeddings=128,
        beta_fast=8.0,
        beta_slow=2.0,
        attention_factor=1.3,
        truncate=False,
    ),
    "llama-yarn-mscale": _llama(
        rope_type="yarn",
        factor=8.0,
        original_max_position_embeddings=64,
        mscale=1.5,
        mscale_all_dim=0.5,
    ),
    "llama-biased": ("llama", DECODER | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", DECODER | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", DECODER | {"head_dim": 32}),
    "mistral": ("mistral", DECODER | {"sliding_window": None, "num_key_value_heads": 1}),
    "granite": (
        "granite",
        DECODER
        | {
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.125,
            "residual_multiplier": 0.4,
            "logits_scaling": 1.5,
            "rms_norm_eps": 0.05,
        },
    ),
    "gpt2": (
        "gpt2",
        {"vocab_size": VOCAB, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    ),
}

_QWEN3_MOE = DECODER | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
MOE_FAMILIES = {
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", _QWEN3_MOE | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3-moe-mixed": (  # only layer 1 has experts
        "qwen3_moe",
        _QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "granite-moe": (
        "granitemoe",
        FAMILIES["granite"][1]
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "tie_word_embeddings": True},
    ),
}


def tiny_model(family="llama", **overrides):
    """A transformers model in which every weight, norms and biases too, affects the logits."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(tiny_config(family, **overrides))
    return randomize(model, model.config.hidden_size)


def tiny_config(family="llama", **overrides):
    from transformers import AutoConfig

    model_type, settings = (FAMILIES | MOE_FAMILIES)[family]
    settings = settings | {"bos_token_id": 1, "eos_token_id": EOS} | overrides
    return AutoConfig.for_model(model_type, **settings)


def randomize(model, width, seed=0):
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim >= 2:
                weight.normal_(0, 1.5 / width**0.5, generator=generator)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.2, generator=generator)
    return model.eval()


def save_tiny(folder, family="llama", **overrides):
    """Write `tiny_model` to a folder, with no tokenizer, and return the folder's path."""
    tiny_model(family, **overrides).save_pretrained(folder)
    return str(folder)
