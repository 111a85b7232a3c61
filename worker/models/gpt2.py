"""GPT-2: learned positions, LayerNorm, a GELU MLP, and matrices that are stored transposed."""

from functools import partial
from typing import Any, Literal

import msgspec
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.kernels.operands import Stream
from hotloop.kernels.rope import HeadTransform
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import CausalLM, DecoderLayer, Depth, Positive, Shape, Size, parse
from hotloop.worker.models.layers import Embedding, Linear, Normalization, by_inputs, by_outputs


class Settings(msgspec.Struct):
    """config.json, with transformers' defaults."""

    vocab_size: Size
    n_embd: Size
    n_layer: Depth
    n_head: Size
    n_positions: Size = 1024
    n_inner: Size | None = None
    activation_function: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head})")


class Layer(DecoderLayer):
    def __init__(self, index: int, settings: Settings) -> None:
        super().__init__()
        at, hidden, inner = f"h.{index}", settings.n_embd, settings.n_inner or 4 * settings.n_embd
        product = partial(Linear, bias=True, stored_transposed=True)
        norm = partial(Normalization, width=hidden, eps=settings.layer_norm_epsilon, centered=True)

        self.index = index
        self.scale = (hidden // settings.n_head) ** -0.5 if settings.scale_attn_weights else 1.0
        if settings.scale_attn_by_inverse_layer_idx:
            self.scale /= index + 1
        self.approximation = "none" if settings.activation_function == "gelu" else "tanh"
        self.attention_norm = norm(f"{at}.ln_1")
        heads = settings.n_head
        self.qkv = product(
            hidden, {f"{at}.attn.c_attn": 3 * hidden}, split=by_outputs(*[heads] * 3)
        )
        self.out = product(hidden, {f"{at}.attn.c_proj": hidden}, split=by_inputs(heads))
        self.mlp_norm = norm(f"{at}.ln_2")
        self.up = product(hidden, {f"{at}.mlp.c_fc": inner}, split=by_outputs(inner))
        self.down = product(inner, {f"{at}.mlp.c_proj": hidden}, split=by_inputs(inner))

    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        qkv = self.qkv(stream, self.attention_norm)
        return batch.attend(self.index, qkv, HeadTransform(), self.scale)

    def finish(self, stream: Stream, heads: Tensor) -> None:
        self.out(Stream(heads), into=stream)
        inner = F.gelu(self.up(stream, self.mlp_norm), approximate=self.approximation)
        self.down(Stream(inner), into=stream)


class GPT2(CausalLM):
    architectures = ("GPT2LMHeadModel", "GPT2Model")
    prefix = "transformer."
    config_keys = Settings.__struct_fields__

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        settings = parse(hf_config, Settings)
        self.add_embedding("wte")
        self.positions = Embedding("wpe", settings.n_positions, settings.n_embd)
        self.outruns_positions = context > settings.n_positions
        """As a drafter may, for a target with a longer context."""
        self.layers = nn.ModuleList(Layer(index, settings) for index in layers)
        self.norm = Normalization("ln_f", settings.n_embd, settings.layer_norm_epsilon, True)

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        settings = parse(hf_config, Settings)
        return Shape(
            vocab_size=settings.vocab_size,
            hidden_size=settings.n_embd,
            num_layers=settings.n_layer,
            heads=settings.n_head,
            kv_heads=settings.n_head,
            head_size=settings.n_embd // settings.n_head,
            max_positions=settings.n_positions,
            tied=settings.tie_word_embeddings,
        ).checked()

    def embed(self, batch: Batch) -> Tensor:
        positions = batch.positions
        if self.outruns_positions:
            positions = positions.clamp(max=self.shape.max_positions - 1)
        return self.embedding(batch.ids) + self.positions(positions)
