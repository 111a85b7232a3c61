"""Mixtral, Qwen3-MoE and GraniteMoE: dense families with experts in place of their MLPs."""

from typing import Annotated, Any, ClassVar

import msgspec
from torch import Tensor

from hotloop.kernels.operands import Stream
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import DecoderLayer, Shape, Size, parse
from hotloop.worker.models.granite import Factors, Granite
from hotloop.worker.models.llama import Attending, Blueprint, Llama, Mistral, Qwen3, Settings
from hotloop.worker.models.moe import Experts, Mixture, Names
from hotloop.worker.models.rotary import override_rope

Count = Annotated[int, msgspec.Meta(ge=0, le=1024)]


class MixtureSettings(msgspec.Struct):
    intermediate_size: Size
    num_local_experts: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 8
    num_experts_per_tok: Size = 2


class QwenSettings(msgspec.Struct):
    num_experts: Count = 128
    num_local_experts: Count | None = None
    """transformers 5 saves `num_experts` under this name."""
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


class SparseLayer(Attending):
    def __init__(self, index: int, model: Blueprint, names: Names, mixture: Mixture) -> None:
        super().__init__(index, f"layers.{index}", model)
        self.experts = Experts(f"layers.{index}", names, model.shape.hidden_size, mixture)

    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        stream.marks = batch.slots[0]
        return super().attend(stream, batch)

    def finish(self, stream: Stream, heads: Tensor) -> None:
        self.out(Stream(heads), into=stream)
        self.experts(stream, self.mlp_norm)


class Sparse(Llama):
    names: ClassVar[Names]

    def make_layer(self, hf_config: dict[str, Any], index: int, plan: Blueprint) -> DecoderLayer:
        if mixture := self.mixture(hf_config, index):
            return SparseLayer(index, plan, self.names, mixture)
        return super().make_layer(hf_config, index, plan)

    @classmethod
    def mixture(cls, hf_config: dict[str, Any], layer: int) -> Mixture | None:
        """None for a layer that has a plain MLP."""
        found = parse(hf_config, MixtureSettings)
        experts, top_k = found.num_local_experts, found.num_experts_per_tok
        return Mixture(experts, top_k, found.intermediate_size, renormalize=True)

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        shape = super().describe(hf_config)
        mixtures = (cls.mixture(hf_config, layer) for layer in range(shape.num_layers))
        if (mixture := next(filter(None, mixtures), None)) and mixture.top_k > mixture.experts:
            raise CheckpointError(
                f"config.json: num_experts_per_tok ({mixture.top_k}) must be at most the number "
                f"of experts ({mixture.experts})"
            )
        return shape


class Mixtral(Sparse, Mistral):
    architectures = ("MixtralForCausalLM", "MixtralModel")
    config_keys = (*Llama.config_keys, *MixtureSettings.__struct_fields__)
    defaults: ClassVar = Mistral.defaults | {"sliding_window": None, "rms_norm_eps": 1e-5}
    fixed: ClassVar = Mistral.fixed | {"layer_types": None}
    names = Names(
        router=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
        expert=(
            "block_sparse_moe.experts.{}.w1",
            "block_sparse_moe.experts.{}.w3",
            "block_sparse_moe.experts.{}.w2",
        ),
        gate_up=("mlp.experts.gate_up_proj",),
        down=("mlp.experts.down_proj",),
    )

    @classmethod
    def blueprint(cls, hf_config: dict[str, Any], context: int) -> Blueprint:
        rope = override_rope(hf_config, {"rope_parameters": None})
        default = {} if rope["rope_theta"] else {"rope_theta": 1e6}
        return super().blueprint(hf_config | default, context)


class Qwen3Moe(Sparse, Qwen3):
    architectures = ("Qwen3MoeForCausalLM", "Qwen3MoeModel")
    config_keys = (*Llama.config_keys, *QwenSettings.__struct_fields__)
    defaults: ClassVar = Qwen3.defaults | {"num_key_value_heads": 4, "head_dim": None}
    names = Names(
        router=("mlp.gate.weight",),
        expert=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"),
        gate_up=("mlp.experts.gate_up_proj",),
        down=("mlp.experts.down_proj",),
    )

    @classmethod
    def mixture(cls, hf_config: dict[str, Any], layer: int) -> Mixture | None:
        found = parse(hf_config, QwenSettings)
        experts = found.num_experts if found.num_local_experts is None else found.num_local_experts
        if hf_config.get("num_experts", experts) != experts:
            raise CheckpointError(
                f"config.json: num_experts ({found.num_experts}) and num_local_experts "
                f"({experts}) name the same setting, but differ"
            )
        dense = layer in (found.mlp_only_layers or ()) or (layer + 1) % found.decoder_sparse_step
        if dense or not experts:
            return None
        inner = found.moe_intermediate_size
        return Mixture(experts, found.num_experts_per_tok, inner, found.norm_topk_prob)

    @classmethod
    def slides(cls, settings: Settings, layer: int) -> bool:
        return settings.use_sliding_window


class GraniteMoe(Granite, Sparse):
    """Its checkpoints hold all experts in one tensor, so the names of single ones are our own."""

    architectures = ("GraniteMoeForCausalLM", "GraniteMoeModel")
    config_keys = (*Mixtral.config_keys, *Factors.__struct_fields__)
    names = Names(
        router=("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
        expert=(
            "block_sparse_moe.experts.{}.gate_proj",
            "block_sparse_moe.experts.{}.up_proj",
            "block_sparse_moe.experts.{}.down_proj",
        ),
        gate_up=("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        down=("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    )
