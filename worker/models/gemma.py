"""Gemma 2 and Gemma 3: Llama with a norm after each half of a layer, GELU and mixed windows."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from hotloop.kernels.operands import Stream
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.batch import Batch
from hotloop.worker.models.aliases import Alias, Aliased
from hotloop.worker.models.base import TIED_HEAD, DecoderLayer, Depth, Positive, Shape, Size, parse
from hotloop.worker.models.layers import Normalization
from hotloop.worker.models.llama import Blueprint, Layer, Llama, Settings
from hotloop.worker.models.rotary import Plain, Rotary, read_rope, rope_sections
from hotloop.worker.models.slots import Slot

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Details(msgspec.Struct):
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = None


class GemmaLayer(Layer):
    def __init__(self, index: int, model: Blueprint, details: Details) -> None:
        at = f"layers.{index}"
        super().__init__(index, at, model)
        self.scale = details.query_pre_attn_scalar**-0.5
        self.soft_cap = details.attn_logit_softcapping or 0.0
        self.gate_up.gelu = True
        self.after_attention, self.mlp_norm, self.after_mlp = (
            Normalization(f"{at}.{name}_layernorm", model.shape.hidden_size, self.mlp_norm.eps)
            for name in ("post_attention", "pre_feedforward", "post_feedforward")
        )

    def finish(self, stream: Stream, heads: Tensor) -> None:
        """Each norm that follows a product runs in the kernel of the norm before the next one."""
        stream.pending_norm = self.after_attention.operand
        self.out(Stream(heads), into=stream)
        inner = self.gate_up(stream, self.mlp_norm)
        stream.pending_norm = self.after_mlp.operand
        self.down(Stream(inner), into=stream)


class Gemma2(Llama):
    architectures: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM", "Gemma2Model")
    config_keys = (*Llama.config_keys, *Details.__struct_fields__)
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 256000,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    fixed: ClassVar = {"hidden_act": "silu", "mlp_bias": False}  # `hidden_activation` counts

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        self.logit_cap = self.details(hf_config).final_logit_softcapping or 0.0
        # Training rounded this factor to the model's type.
        factor = torch.tensor(self.shape.hidden_size**0.5, dtype=torch.float32)
        self._embedding_factors = {dtype: factor.to(dtype).item() for dtype in _FLOATS}
        for module in self.modules():
            if isinstance(module, Normalization):
                module.shifted = True

    def make_layer(self, hf_config: dict[str, Any], index: int, plan: Blueprint) -> DecoderLayer:
        return GemmaLayer(index, plan, self.details(hf_config))

    @classmethod
    def details(cls, hf_config: dict[str, Any]) -> Details:
        return parse(cls.completed(hf_config), Details)

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        if cls.details(hf_config).use_bidirectional_attention:
            raise CheckpointError("config.json: use_bidirectional_attention is not supported")
        return super().describe(hf_config)

    @classmethod
    def slides(cls, settings: Settings, layer: int) -> bool:
        return settings.slides(layer, otherwise=layer % 2 == 0)

    def embed(self, batch: Batch) -> Tensor:
        rows = super().embed(batch)
        return rows.mul_(self._embedding_factors[rows.dtype])

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Pattern(msgspec.Struct):
    num_hidden_layers: Depth
    sliding_window_pattern: Size = 6


class Gemma3(Gemma2):
    """The windowed layers have a RoPE of their own, which is never stretched."""

    architectures: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3TextModel")
    config_keys = (*Gemma2.config_keys, "sliding_window_pattern", "rope_local_base_freq")
    defaults: ClassVar = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    qk_norm = True

    def make_layer(self, hf_config: dict[str, Any], index: int, plan: Blueprint) -> DecoderLayer:
        if self.slides(plan.settings, index):
            if not hasattr(self, "local_rotary"):
                rope = self._rope(hf_config, "sliding_attention", "rope_local_base_freq", 1e4)
                self.local_rotary = Rotary(rope, plan.shape.head_size, len(plan.rotary.cos_sin))
            plan = plan._replace(rotary=self.local_rotary)
        return super().make_layer(hf_config, index, plan)

    @classmethod
    def completed(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        config = super().completed(hf_config)
        if config.get("layer_types") is None:
            count, period = msgspec.structs.astuple(parse(config, Pattern))
            kinds = ["sliding_attention"] * (min(period, count + 1) - 1) + ["full_attention"]
            config["layer_types"] = [kinds[layer % len(kinds)] for layer in range(count)]
        return config

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        if cap := cls.details(hf_config).attn_logit_softcapping:
            raise CheckpointError(
                f"config.json: attn_logit_softcapping is {cap}, but Gemma 3 caps no scores"
            )
        cls._rope(hf_config, "sliding_attention", "rope_local_base_freq", 1e4)
        # This limit already counts the stretching.
        limit = cls.rope(hf_config).max_position_embeddings
        return super().describe(hf_config)._replace(max_positions=limit)

    @classmethod
    def rope(cls, hf_config: dict[str, Any]) -> Plain:
        return cls._rope(hf_config, "full_attention", "rope_theta", 1e6)

    @classmethod
    def _rope(cls, hf_config: dict[str, Any], kind: str, theta_key: str, theta: float) -> Plain:
        """transformers 5 saves a section for each kind of layer. Before, full attention had one."""
        config = cls.completed(hf_config)
        new, old = rope_sections(config)
        section = parse(new.get(kind) or {}, dict[str, Any], f"config.json: {kind} RoPE")
        if kind == "full_attention":
            section = (section if kind in new or "sliding_attention" in new else new) | old
        theta = config.get(theta_key) or section.get("rope_theta", theta)
        own = {"rope_parameters": section, "rope_scaling": None, "rope_theta": theta}
        return read_rope(config | own, parse(config, Settings).max_position_embeddings)


class _Respelled(Aliased):
    """The names in a state dict of transformers 5, which differ from those in its files."""

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__()
        self._shapes = {slot.name: tuple(slot.shape) for slot in slots}

    def slots(self) -> Iterator[Slot]:
        return iter(())

    def aliases(self) -> Iterator[tuple[str, Alias]]:
        for name, shape in self._shapes.items():
            at = "language_model" if name == TIED_HEAD else "model.language_model"
            yield f"{at}.{name}", Alias(shape, {name: ()})


class Gemma3WithoutVision(Gemma3):
    """The text half of a checkpoint that also has a vision tower, which is not loaded."""

    architectures = ("Gemma3ForConditionalGeneration",)
    prefix = "language_model.model."
    config_keys = ("text_config", "tie_word_embeddings")
    text_keys = tuple(sorted({*Gemma3.config_keys} - {*config_keys, "final_logit_softcapping"}))
    spare_prefixes = tuple(
        f"{at}{part}."
        for at in ("", "model.")
        for part in ("vision_tower", "multi_modal_projector")
    )

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        self.other_names = _Respelled(self.slots())

    @classmethod
    def completed(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        text = parse(hf_config.get("text_config") or {}, dict[str, Any], "config.json: text_config")
        tied = hf_config.get("tie_word_embeddings", True)
        # With a vision tower, transformers caps no logits.
        return super().completed(
            text | {"tie_word_embeddings": tied, "final_logit_softcapping": None}
        )
