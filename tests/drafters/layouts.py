"""Tiny random targets and drafters, saved as each method's authors and tools publish them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.drafters import references
from tests.support.checkpoints import VOCAB, randomize, tiny_config, tiny_model

SIZE = 64
DRAFTS = 3


@dataclass
class Pair:
    """A target and its drafter. A test may change `config` and `tensors` before `save`."""

    method: str
    target: torch.nn.Module
    reference: torch.nn.Module
    config: dict
    tensors: dict
    file: str = "model.safetensors"

    def save(self, folder, **options):
        """The engine's arguments, which leave the method for it to find."""
        model, drafter = Path(folder, "target"), Path(folder, "drafter")
        speculation = {"num_speculative_tokens": DRAFTS, "adaptive": False}
        if self.method == "mtp":
            drafter = model
        else:
            self.target.save_pretrained(model)
            speculation["model"] = str(drafter)
        drafter.mkdir(parents=True, exist_ok=True)
        (drafter / "config.json").write_text(json.dumps(self.config))
        if self.file.endswith(".safetensors"):
            save_file({name: t.clone() for name, t in self.tensors.items()}, drafter / self.file)
        else:
            torch.save(self.tensors, drafter / self.file)
        return {"model": str(model), "speculative_config": speculation | options}


def drawn(module):
    return randomize(module, SIZE, seed=1)


def drawn_eagle(config, bias):
    """Nothing normalizes its states, which must not grow with each draft if 16 bits are to do."""
    reference = drawn(references.Eagle(config, bias))
    reference.fc.weight.data *= 0.25
    return reference


def small_model(family, **settings):
    model = drawn(tiny_model(family, **settings))
    reference, tensors = references.SmallModel(model), model.state_dict()
    return Pair("draft_model", tiny_model(), reference, model.config.to_dict(), tensors)


def eagle():
    """yuhuili/EAGLE-*: a Llama's config, an unannounced bias, the target's embedding in fp16."""
    target, config = tiny_model(), tiny_config(num_hidden_layers=1, max_position_embeddings=32)
    reference = drawn_eagle(config, bias=True)
    reference.embed_tokens = target.model.embed_tokens
    tensors = reference.state_dict()
    tensors["embed_tokens.weight"] = tensors["embed_tokens.weight"].half()
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    saved = config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
    return Pair("eagle", target, reference, saved, tensors, "pytorch_model.bin")


def eagle_for_qwen():
    """Biased attention, two layers of which one has a window, and an embedding of its own."""
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    config = tiny_config("qwen2", num_key_value_heads=4, logit_scale=0.5, **window)
    reference = drawn_eagle(config, bias=False)
    saved = config.to_dict() | {"architectures": ["Qwen2ForCausalLM"], "bias": False}
    return Pair("eagle", tiny_model("qwen2"), reference, saved, reference.state_dict())


def eagle3(layers=8, taps=(2, 4, 5), **settings):
    """yuhuili/EAGLE3-*: no embedding, and nothing in its config on which layers it reads."""
    target = tiny_model(num_hidden_layers=layers)
    config = tiny_config(num_hidden_layers=1, max_position_embeddings=32)
    reference = drawn(references.Eagle3(config, taps, SIZE, rows=256))
    reference.embed_tokens = target.model.embed_tokens
    tensors = reference.state_dict()
    del tensors["embed_tokens.weight"]
    saved = config.to_dict() | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 256}
    return Pair("eagle3", target, reference, saved | settings, tensors, "pytorch_model.bin")


def eagle3_from_specforge():
    ids = {"eagle_aux_hidden_state_layer_ids": [0, 1], "use_aux_hidden_state": True}
    pair = eagle3(3, (1, 2), architectures=["LlamaForCausalLMEagle3"], eagle_config=ids)
    pair.file = "model.safetensors"
    return pair


def eagle3_from_speculators():
    """With a window, and narrower than its target, which is a Granite."""
    window = {"layer_types": ["sliding_attention"], "sliding_window": 6}
    config = tiny_config(num_hidden_layers=1, hidden_size=32, head_dim=16, logit_scale=2, **window)
    reference = drawn(references.Eagle3(config, (0, 1), SIZE, 256, norm_before_residual=True))
    tensors = {k.replace("midlayer", "layers.0"): v for k, v in reference.state_dict().items()}
    saved = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": config.to_dict(),
        "draft_vocab_size": 256,
        "target_hidden_size": SIZE,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": [0, 1],
    }
    return Pair("eagle3", tiny_model("granite"), reference, saved, tensors)


def mimo():
    target = tiny_model("qwen2", tie_word_embeddings=False)
    reference = drawn(references.MiMoLayer(target.config))
    tensors = target.state_dict() | reference.state_dict(prefix="model.mtp_layers.0.")
    saved = target.config.to_dict() | {
        "model_type": "mimo",
        "architectures": ["MiMoForCausalLM"],
        "attention_bias": True,
        "num_nextn_predict_layers": 1,
    }
    return Pair("mtp", target, reference, saved, tensors)


def medusa():
    """FasterDecoding/medusa-*: more heads than its config states, and no sizes there."""
    reference = drawn(references.Medusa(SIZE, VOCAB, heads=5, layers=1))
    saved = {"base_model_name_or_path": "target", "medusa_num_heads": 2, "medusa_num_layers": 1}
    tensors = reference.state_dict()
    return Pair("medusa", tiny_model(), reference, saved, tensors, "medusa_lm_head.pt")


def medusa_for_vllm(shared_output=False):
    reference = drawn(references.Medusa(SIZE, VOCAB, heads=4, layers=2, bias=False))
    reference.token_map, reference.scale = torch.randperm(VOCAB)[:256], 0.5
    for head in reference if shared_output else ():
        head[2] = reference[0][2]
    tensors = {"token_map": reference.token_map}
    for name, tensor in reference.state_dict().items():
        name = re.sub(r"^(\d)\.(\d)\.linear", r"blocks.\1.layers.\2", name)
        tensors[re.sub(r"^(\d)\.2", r"lm_heads.\1", name)] = tensor
    saved = {"model_type": "medusa", "architectures": ["MedusaModel"], "num_heads": 4}
    saved |= {"hidden_size": SIZE, "vocab_size": VOCAB, "truncated_vocab_size": 256}
    saved |= {"num_hidden_layers": 2, "logit_scale": 0.5, "original_lm_head": shared_output}
    return Pair("medusa", tiny_model(), reference, saved, tensors)


def mlp_speculator(tied=False, file="model.safetensors"):
    """ibm-ai-platform/*-accelerator. safetensors holds a tied tensor once, torch's format often."""
    sizes = {"vocab_size": VOCAB, "emb_dim": SIZE, "inner_dim": 48 if tied else 0, "n_predict": 4}
    settings = sizes | {"tie_weights": tied, "scale_input": tied}
    reference = drawn(references.MLPSpeculator(**settings))
    once = file.endswith(".safetensors")
    tensors = {k: v.data for k, v in reference.named_parameters("speculator", True, once)}
    saved = {"model_type": "mlp_speculator", "top_k_tokens_per_head": [4, 3, 2, 2]} | settings
    return Pair("mlp_speculator", tiny_model(), reference, saved, tensors, file)


LAYOUTS = {
    "draft_model": lambda: small_model(
        "qwen3", vocab_size=VOCAB - 16, num_hidden_layers=1, max_position_embeddings=32
    ),
    "draft_model-gpt2": lambda: small_model("gpt2", vocab_size=VOCAB + 16, n_positions=32),
    "eagle": eagle,
    "eagle-qwen2": eagle_for_qwen,
    "eagle3": eagle3,
    "eagle3-specforge": eagle3_from_specforge,
    "eagle3-speculators": eagle3_from_speculators,
    "mtp": mimo,
    "medusa": medusa,
    "medusa-vllm": medusa_for_vllm,
    "medusa-one-output": lambda: medusa_for_vllm(shared_output=True),
    "mlp_speculator": mlp_speculator,
    "mlp_speculator-tied": lambda: mlp_speculator(tied=True),
    "mlp_speculator-tied-bin": lambda: mlp_speculator(tied=True, file="pytorch_model.bin"),
}
METHODS = [name for name in LAYOUTS if "-" not in name]


def make(layout):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LAYOUTS[layout]()
