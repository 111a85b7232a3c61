"""Llama, and the families that differ from it only in details: Mistral, Qwen2, Qwen3, MiMo."""

from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from torch import Tensor, nn

from hotloop.kernels.operands import Stream
from hotloop.kernels.rope import HeadTransform
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import CausalLM, DecoderLayer, Depth, Positive, Shape, Size, parse
from hotloop.worker.models.layers import Linear, Normalization, by_inputs, by_outputs
from hotloop.worker.models.rotary import ROPE_KEYS, Plain, Rotary, read_rope


class Settings(msgspec.Struct):
    """config.json. A default here or in a family is the one that transformers has."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides(self, layer: int, otherwise: bool) -> bool:
        """What `layer_types` says, if it is given."""
        if self.layer_types is None:
            return otherwise
        if len(self.layer_types) < self.num_hidden_layers:
            raise CheckpointError(
                f"config.json: layer_types has {len(self.layer_types)} entries, but "
                f"num_hidden_layers is {self.num_hidden_layers}"
            )
        return self.layer_types[layer] == "sliding_attention"


class Blueprint(NamedTuple):
    """What the layers of one model have in common."""

    settings: Settings
    shape: Shape
    rotary: Rotary
    qkv_bias: bool
    qk_norm: bool
    stacked: bool = False
    """The checkpoint has one tensor for queries, keys and values, and one for gate and up."""


class Attending(DecoderLayer):
    """A layer but for its MLP."""

    def __init__(self, index: int, at: str, model: Blueprint, inputs: int | None = None) -> None:
        """at: its name in the checkpoint. inputs: attention's, if wider than the stream."""
        super().__init__()
        settings, size = model.settings, model.shape.head_size
        hidden, eps = settings.hidden_size, settings.rms_norm_eps
        heads, kv_heads = model.shape.heads, model.shape.kv_heads
        q = heads * size
        self.source = model.shape.kv_sources[index] if model.shape.kv_sources else index
        """The layer whose keys and values it reads."""
        runs = {"q": heads, "k": kv_heads, "v": kv_heads} if self.source == index else {"q": heads}
        qkv = {f"{at}.self_attn.{x}_proj": count * size for x, count in runs.items()}
        if model.stacked:
            qkv = {f"{at}.self_attn.qkv_proj": sum(qkv.values())}

        self.index, self.scale, self.rotary = index, size**-0.5, model.rotary
        self.soft_cap = 0.0
        self.attention_norm = Normalization(f"{at}.input_layernorm", hidden, eps)
        bias, split = settings.attention_bias, by_outputs(*runs.values())
        self.qkv = Linear(inputs or hidden, qkv, bias or model.qkv_bias, split=split)
        self.head_norms = nn.ModuleList(
            Normalization(f"{at}.self_attn.{x}_norm", size, eps)
            for x in "qk"
            if model.qk_norm and x in runs
        )
        self.out = Linear(q, {f"{at}.self_attn.o_proj": hidden}, bias, split=by_inputs(heads))
        self.mlp_norm = Normalization(f"{at}.post_attention_layernorm", hidden, eps)

    @cached_property
    def transform(self) -> HeadTransform:
        norms: list[Any] = list(self.head_norms)
        return HeadTransform(self.rotary.cos_sin, *(norm.operand for norm in norms))

    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        qkv = self.qkv(stream, self.attention_norm)
        attend = batch.attend if self.source == self.index else batch.share
        return attend(self.source, qkv, self.transform, self.scale, self.soft_cap)


class Layer(Attending):
    def __init__(self, index: int, at: str, model: Blueprint, inputs: int | None = None) -> None:
        super().__init__(index, at, model, inputs)
        settings = model.settings
        hidden, inner, bias = settings.hidden_size, settings.intermediate_size, settings.mlp_bias
        gate_up = {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner}
        if model.stacked:
            gate_up = {f"{at}.mlp.gate_up_proj": 2 * inner}
        self.gate_up = Linear(hidden, gate_up, bias, gated=True, split=by_outputs(inner, inner))
        self.down = Linear(inner, {f"{at}.mlp.down_proj": hidden}, bias, split=by_inputs(inner))

    def finish(self, stream: Stream, heads: Tensor) -> None:
        self.out(Stream(heads), into=stream)
        self.down(Stream(self.gate_up(stream, self.mlp_norm)), into=stream)


class Llama(CausalLM):
    architectures: ClassVar[tuple[str, ...]] = (
        "LlamaForCausalLM",
        "LLaMAForCausalLM",
        "LlamaModel",
    )
    prefix = "model."
    config_keys = (*Settings.__struct_fields__, *ROPE_KEYS)
    defaults: ClassVar[dict[str, Any]] = {}
    fixed: ClassVar[dict[str, Any]] = {}
    """Settings that the family does not have, whatever config.json says."""
    qkv_bias = False
    qk_norm = False
    stacked = False

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        plan = self.blueprint(hf_config, context)
        self.add_embedding("embed_tokens")
        self.rotary = plan.rotary
        self.layers = nn.ModuleList(self.make_layer(hf_config, index, plan) for index in layers)
        self.norm = Normalization("norm", self.shape.hidden_size, plan.settings.rms_norm_eps)

    def make_layer(self, hf_config: dict[str, Any], index: int, plan: Blueprint) -> DecoderLayer:
        return Layer(index, f"layers.{index}", plan)

    @classmethod
    def completed(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        """The decoder's settings, with the family's defaults."""
        return cls.defaults | hf_config | cls.fixed

    @classmethod
    def rope(cls, hf_config: dict[str, Any]) -> Plain:
        config = cls.completed(hf_config)
        return read_rope(config, parse(config, Settings).max_position_embeddings)

    @classmethod
    def blueprint(cls, hf_config: dict[str, Any], context: int) -> Blueprint:
        settings, shape = parse(cls.completed(hf_config), Settings), cls.describe(hf_config)
        rotary = Rotary(cls.rope(hf_config), shape.head_size, context)
        return Blueprint(settings, shape, rotary, cls.qkv_bias, cls.qk_norm, cls.stacked)

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        settings = parse(cls.completed(hf_config), Settings)
        return Shape(
            vocab_size=settings.vocab_size,
            hidden_size=settings.hidden_size,
            num_layers=settings.num_hidden_layers,
            heads=settings.num_attention_heads,
            kv_heads=settings.num_key_value_heads or settings.num_attention_heads,
            head_size=settings.head_dim or settings.hidden_size // settings.num_attention_heads,
            max_positions=cls.rope(hf_config).max_positions,
            tied=settings.tie_word_embeddings,
            windows=cls.windows(settings),
        ).checked()

    @classmethod
    def windows(cls, settings: Settings) -> tuple[int, ...]:
        layers, size = range(settings.num_hidden_layers), settings.sliding_window or 0
        windows = tuple(size if size and cls.slides(settings, layer) else 0 for layer in layers)
        return windows if any(windows) else ()

    @classmethod
    def slides(cls, settings: Settings, layer: int) -> bool:
        """Whether a layer attends only within `sliding_window`."""
        return False


TEXT_KEYS = tuple(key for key in Llama.config_keys if key != "tie_word_embeddings")
"""For a family that has a Llama in its `text_config`, and ties its head at the top."""


class Mistral(Llama):
    architectures = ("MistralForCausalLM", "MistralModel")
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    fixed: ClassVar = {"attention_bias": False, "mlp_bias": False}

    @classmethod
    def slides(cls, settings: Settings, layer: int) -> bool:
        return settings.slides(layer, otherwise=True)


class Qwen2(Llama):
    architectures = ("Qwen2ForCausalLM", "Qwen2Model")
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }
    fixed: ClassVar = Mistral.fixed
    qkv_bias = True

    @classmethod
    def slides(cls, settings: Settings, layer: int) -> bool:
        late = layer >= settings.max_window_layers
        return settings.use_sliding_window and settings.slides(layer, otherwise=late)


class Qwen3(Qwen2):
    architectures = ("Qwen3ForCausalLM", "Qwen3Model")
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}
    fixed: ClassVar = {"mlp_bias": False}
    qkv_bias = False
    qk_norm = True


class MiMo(Qwen2):
    """Its checkpoint also holds a layer that drafts tokens."""

    architectures = ("MiMoForCausalLM", "MiMoModel")
    spare_prefixes = ("mtp_layers.",)
