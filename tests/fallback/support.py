"""Tiny random checkpoints of any of transformers' model types."""

from types import SimpleNamespace
from unittest import mock

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from hotloop.kernels import runtime
from tests.engine.support import assert_greedy, generate, random_ids, start
from tests.support.checkpoints import EOS, VOCAB, randomize
from tests.support.replay import Recording
from tests.support.triton_device import INTERPRETED

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions max_seq_len",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim ffn_hidden_size intermediate_size_mlp "
    "dense_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    24: "sliding_window attention_chunk_size",
    16: "head_dim kv_channels hidden_size_per_layer_input global_head_dim qk_nope_head_dim "
    "v_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim qk_rope_head_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head "
    "n_heads decoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk num_kv_shared_layers",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_MIXED = ["sliding_attention", "full_attention"] * 2
_PECULIAR = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4},
    },
    "gemma3n_text": {"layer_types": _MIXED},
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"layer_types": _MIXED},
    "gemma4_unified_text": {"layer_types": _MIXED},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
}


def tiny_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    fields = kind.__dataclass_fields__
    settings = {name: size for name, size in _SETTINGS.items() if name in fields}
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = 4
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    return kind(**settings | {"eos_token_id": EOS} | _PECULIAR.get(model_type, {}) | overrides)


def save(folder, model_type, **overrides):
    """Returns the folder's path."""
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides))
    randomize(model, overrides.get("hidden_size", 64)).save_pretrained(folder)
    return str(folder)


def reference_of(model, dtype=torch.float32):
    options = {"dtype": dtype, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(model, **options).eval()


def check_under_pressure(model):
    """The prompts share a prefix, and the cache cannot hold all of them to their end."""
    prompts = [random_ids(28) + random_ids(extra, seed=extra) for extra in (1, 6, 3, 9)]
    cramped = {"block_size": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16}
    if len(set(getattr(AutoConfig.from_pretrained(model), "layer_types", None) or ())) > 1:
        cramped["num_gpu_blocks_override"] *= 2
    with start(model, **cramped) as llm:
        outputs = generate(llm, prompts[:1], 1, logprobs=3, prompt_logprobs=3)
        outputs += generate(llm, prompts, 8, logprobs=3)
        stats = llm.get_stats()
    assert_greedy(reference_of(model), outputs)
    assert stats.cached_tokens > 0 and stats.preemptions > 0


def assert_serves(llm, reference, length=3):
    prompts = [random_ids(30), random_ids(7, seed=1)]
    assert_greedy(reference, generate(llm, prompts, length, logprobs=3))


def can_be_captured(model):
    """Whether a decode and a prefill of a running model survive the stand-in for CUDA graphs."""

    def attend(layer, qkv, *options):
        return qkv[:, : model.shape.heads * model.shape.head_size].contiguous()

    for tokens in (1, 5):
        ids = torch.arange(tokens).int()
        batch = SimpleNamespace(ids=ids, positions=ids, attend=attend, taps=(), wanted=None)
        batch.read = lambda layer, queries, *options: queries.flatten(1)
        try:
            with mock.patch.object(runtime, "target_of", lambda device: INTERPRETED):
                Recording(lambda batch=batch: model.logits(model(batch)))
        except RuntimeError:
            return False
    return True
