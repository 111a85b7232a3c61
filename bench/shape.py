"""A model's dimensions, read from its config.json."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

SHAPES = Path(__file__).resolve().parent / "shapes"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral")
WEIGHT_RANGE = 1e-3
"""Every engine's random weights are uniform between minus and plus this value."""


def shape_names() -> list[str]:
    return sorted(path.parent.name for path in SHAPES.glob("*/config.json"))


@dataclass(frozen=True)
class Shape:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def load(cls, name: str) -> Self:
        """`name` is one of `shape_names()`, or a folder that holds a config.json."""
        folder = SHAPES / name if name in shape_names() else Path(name).resolve()
        if not (folder / "config.json").is_file():
            raise ValueError(
                f"{name!r} is neither a folder with a config.json nor one of {shape_names()}"
            )
        config = json.loads((folder / "config.json").read_text())
        if (family := config.get("model_type")) not in FAMILIES:
            raise ValueError(f"the benchmark knows the model types {FAMILIES}, not {family!r}")
        return cls(folder, config)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def vocab(self) -> int:
        return self.config["vocab_size"]

    @property
    def max_positions(self) -> int:
        return self.config["max_position_embeddings"]

    @property
    def is_saved_in_16_bits(self) -> bool:
        return self.config.get("dtype", self.config.get("torch_dtype")) in ("bfloat16", "float16")

    @property
    def layers(self) -> int:
        return self.config["num_hidden_layers"]

    @property
    def head_dim(self) -> int:
        config = self.config
        return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    @property
    def query_width(self) -> int:
        return self.config["num_attention_heads"] * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.config["num_key_value_heads"] * self.head_dim

    @property
    def experts(self) -> int:
        """In a layer that has any."""
        return self.config.get("num_local_experts") or self.config.get("num_experts") or 0

    @property
    def top_k(self) -> int:
        return self.config["num_experts_per_tok"] if self.experts else 0

    @property
    def expert_width(self) -> int:
        return self.config.get("moe_intermediate_size") or self.config["intermediate_size"]

    @property
    def layer_weights(self) -> int:
        """The elements of the layers' matrices that every token goes through."""
        return self._elements(of_experts=False)

    @property
    def expert_weights(self) -> int:
        """The elements of all the experts."""
        return self._elements(of_experts=True)

    @property
    def head_weights(self) -> int:
        return self.vocab * self.config["hidden_size"]

    def extra(self, key: str) -> dict[str, Any]:
        """From bench.json: "settings" for every engine on a GPU, or each engine's "caveats"."""
        path = self.folder / "bench.json"
        return json.loads(path.read_text()).get(key, {}) if path.is_file() else {}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and size of each tensor in a checkpoint of this shape."""
        hidden = self.config["hidden_size"]
        tensors: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (self.vocab, hidden)}
        for layer in range(self.layers):
            for name, size in self._layer_tensors(layer).items():
                tensors[f"model.layers.{layer}.{name}"] = size
        tensors["model.norm.weight"] = (hidden,)
        if not self.config.get("tie_word_embeddings"):
            tensors["lm_head.weight"] = (self.vocab, hidden)
        return tensors

    def _elements(self, of_experts: bool) -> int:
        return sum(
            math.prod(size)
            for layer in range(self.layers)
            for name, size in self._layer_tensors(layer).items()
            if len(size) == 2 and (".experts." in name) == of_experts
        )

    def _mlp_matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        config, hidden = self.config, self.config["hidden_size"]
        at, names = "mlp", ("gate_proj", "up_proj", "down_proj")
        if config["model_type"] == "mixtral":
            at, names = "block_sparse_moe", ("w1", "w3", "w2")
        skipped = (layer + 1) % config.get("decoder_sparse_step", 1)
        if skipped or not self.experts or layer in (config.get("mlp_only_layers") or ()):
            inner, mlps, matrices = config["intermediate_size"], [at], {}
        else:
            inner, mlps = self.expert_width, [f"{at}.experts.{n}" for n in range(self.experts)]
            matrices = {f"{at}.gate": (self.experts, hidden)}
        sizes = dict(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
        return matrices | {f"{mlp}.{name}": size for mlp in mlps for name, size in sizes.items()}

    def _layer_tensors(self, layer: int) -> dict[str, tuple[int, ...]]:
        config, hidden = self.config, self.config["hidden_size"]
        out_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
        qkv_bias = out_bias or config["model_type"] == "qwen2"
        tensors: dict[str, tuple[int, ...]] = {}
        for name, rows, columns, bias in [
            ("self_attn.q_proj", self.query_width, hidden, qkv_bias),
            ("self_attn.k_proj", self.kv_width, hidden, qkv_bias),
            ("self_attn.v_proj", self.kv_width, hidden, qkv_bias),
            ("self_attn.o_proj", hidden, self.query_width, out_bias),
            *((name, *size, mlp_bias) for name, size in self._mlp_matrices(layer).items()),
        ]:
            tensors[f"{name}.weight"] = (rows, columns)
            if bias:
                tensors[f"{name}.bias"] = (rows,)
        tensors["input_layernorm.weight"] = tensors["post_attention_layernorm.weight"] = (hidden,)
        if config["model_type"] in ("qwen3", "qwen3_moe"):
            tensors["self_attn.q_norm.weight"] = (self.head_dim,)
            tensors["self_attn.k_norm.weight"] = (self.head_dim,)
        return tensors
