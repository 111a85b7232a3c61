"""Phi-3, Phi-3.5 and Phi-4: Llama with stacked tensors, LongRoPE and RoPE on part of a head."""

from typing import Any, ClassVar

from hotloop.worker.models.base import Shape, parse
from hotloop.worker.models.llama import Llama, Settings
from hotloop.worker.models.rotary import LongRope, Plain, read_rope, rope_sections


class Phi3(Llama):
    architectures = ("Phi3ForCausalLM", "Phi3Model")
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    fixed: ClassVar = {"attention_bias": False, "mlp_bias": False}
    stacked = True

    @classmethod
    def rope(cls, hf_config: dict[str, Any]) -> Plain:
        config = cls.completed(hf_config)
        new, old = rope_sections(config)
        section = old or new
        if (section.get("rope_type") or section.get("type")) in ("su", "yarn"):  # earlier names
            config["rope_scaling"] = section | {"rope_type": "longrope"}
        return read_rope(config, parse(config, Settings).max_position_embeddings, phi=True)

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        shape, rope = super().describe(hf_config), cls.rope(hf_config)
        if (
            isinstance(rope, LongRope)
            and rope.original_max_position_embeddings < shape.max_positions
        ):
            return shape._replace(usual_context=rope.original_max_position_embeddings)
        return shape

    @classmethod
    def slides(cls, settings: Settings, layer: int) -> bool:
        return True
