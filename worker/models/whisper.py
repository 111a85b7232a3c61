"""Whisper: an encoder of log-mel frames, and a decoder that attends to its output as well."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.kernels.rope import HeadTransform
from hotloop.protocol import speech
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.media import MediaSpec
from hotloop.worker.batch import Batch
from hotloop.worker.media.speech import SpeechEncoder
from hotloop.worker.models.base import CausalLM, DecoderLayer, Depth, Shape, Size, parse
from hotloop.worker.models.layers import (
    Embedding,
    Linear,
    Loadable,
    Normalization,
    by_inputs,
    by_outputs,
    placeholder,
)
from hotloop.worker.models.slots import Slot

if TYPE_CHECKING:
    from hotloop.worker.runner import Runner

# Not cuDNN's, which compiles a kernel for each new number of clips.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_norm = partial(Normalization, eps=1e-5, centered=True)


class Settings(msgspec.Struct):
    """config.json, with transformers' defaults."""

    vocab_size: Size = 51865
    num_mel_bins: Size = 80
    d_model: Size = 384
    encoder_layers: Depth = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_layers: Depth = 4
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False
    tie_word_embeddings: Literal[True] = True


class Heads(Linear):
    """Some of an attention's "qkv" in one product. Its keys have no bias in the checkpoint."""

    def __init__(self, at: str, kinds: str, hidden: int, heads: int) -> None:
        sources = {f"{at}.{kind}_proj": hidden for kind in kinds}
        super().__init__(hidden, sources, bias=True, split=by_outputs(*[heads] * len(kinds)))
        self.kinds = kinds

    def slots(self) -> Iterator[Slot]:
        return (slot for slot in super().slots() if not slot.name.endswith("k_proj.bias"))

    @property
    def key_bias(self) -> Tensor:
        assert self.bias is not None
        return self.bias.chunk(len(self.kinds))[self.kinds.index("k")]


class Convolution(Loadable):
    """Over three frames, as a matrix product."""

    def __init__(self, source: str, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.source, self.stride = source, stride
        self.weight, self.bias = placeholder(outputs, inputs, 3), placeholder(outputs)

    def slots(self) -> Iterator[Slot]:
        yield Slot(f"{self.source}.weight", self.weight)
        yield Slot(f"{self.source}.bias", self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """[clips, frames, inputs] to [clips, frames / stride, outputs], through GELU."""
        windows = F.pad(x, (0, 0, 1, 1)).unfold(1, 3, self.stride).flatten(2)
        return F.gelu(F.linear(windows, self.weight.flatten(1), self.bias))


class Block(DecoderLayer):
    """The self-attention and the MLP, which the encoder's and the decoder's layers both have."""

    def __init__(self, at: str, hidden: int, heads: int, inner: int) -> None:
        super().__init__()
        self.size = hidden // heads
        self.attention_norm = _norm(f"{at}.self_attn_layer_norm", hidden)
        self.qkv = Heads(f"{at}.self_attn", "qkv", hidden, heads)
        self.out = Linear(
            hidden, {f"{at}.self_attn.out_proj": hidden}, bias=True, split=by_inputs(heads)
        )
        self.mlp_norm = _norm(f"{at}.final_layer_norm", hidden)
        self.up = Linear(hidden, {f"{at}.fc1": inner}, bias=True, split=by_outputs(inner))
        self.down = Linear(inner, {f"{at}.fc2": hidden}, bias=True, split=by_inputs(inner))

    def add_mlp(self, stream: Stream) -> None:
        self.down(Stream(F.gelu(self.up(stream, self.mlp_norm))), into=stream)


class Layer(Block):
    def __init__(self, index: int, settings: Settings) -> None:
        at, hidden = f"decoder.layers.{index}", settings.d_model
        heads = settings.decoder_attention_heads
        super().__init__(at, hidden, heads, settings.decoder_ffn_dim)
        self.index, self.cross_index = index, settings.decoder_layers + index
        self.cross_norm = _norm(f"{at}.encoder_attn_layer_norm", hidden)
        self.cross_q = Heads(f"{at}.encoder_attn", "q", hidden, heads)
        self.cross_kv = Heads(f"{at}.encoder_attn", "kv", hidden, heads)
        self.cross_out = Linear(
            hidden, {f"{at}.encoder_attn.out_proj": hidden}, bias=True, split=by_inputs(heads)
        )

    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        qkv, scale = self.qkv(stream, self.attention_norm), self.size**-0.5
        self.out(Stream(batch.attend(self.index, qkv, HeadTransform(), scale)), into=stream)
        queries = self.cross_q(stream, self.cross_norm).unflatten(1, (-1, self.size))
        return batch.read(self.cross_index, queries, scale)

    def finish(self, stream: Stream, heads: Tensor) -> None:
        self.cross_out(Stream(heads), into=stream)
        self.add_mlp(stream)


class AudioTower(nn.Module):
    """Every rank holds all of it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        hidden, heads = settings.d_model, settings.encoder_attention_heads
        self.first = Convolution("encoder.conv1", settings.num_mel_bins, hidden, 1)
        self.second = Convolution("encoder.conv2", hidden, hidden, 2)
        self.positions = Embedding("encoder.embed_positions", settings.max_source_positions, hidden)
        self.layers = nn.ModuleList(
            Block(f"encoder.layers.{index}", hidden, heads, settings.encoder_ffn_dim)
            for index in range(settings.encoder_layers)
        )
        self.norm = _norm("encoder.layer_norm", hidden)

    def forward(self, features: Tensor) -> Tensor:
        """[clips, mels, 2 * positions] to [clips * positions, hidden]."""
        x = self.second(self.first(features.transpose(1, 2))) + self.positions.weight
        stream, layers = Stream(x.flatten(0, 1).contiguous()), list[Any](self.layers)
        with sdpa_kernel(_BACKENDS):
            for layer in layers:
                qkv = layer.qkv(stream, layer.attention_norm).view(*x.shape[:2], 3, -1, layer.size)
                heads = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
                heads = heads.transpose(1, 2).reshape(stream.values.shape).contiguous()
                layer.out(Stream(heads), into=stream)
                layer.add_mlp(stream)
        return add_norm(stream, self.norm.operand).values


class Whisper(CausalLM):
    architectures = ("WhisperForConditionalGeneration",)
    tasks = ("transcription",)
    prefix = "model."
    config_keys = Settings.__struct_fields__
    spare_prefixes = ("proj_out.",)  # a copy of the embedding

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        settings, hidden = parse(hf_config, Settings), self.shape.hidden_size
        self.tower = AudioTower(settings)
        self.add_embedding("decoder.embed_tokens")
        self.positions = Embedding("decoder.embed_positions", self.shape.max_positions, hidden)
        self.layers = nn.ModuleList(Layer(index, settings) for index in layers)
        self.norm = _norm("decoder.layer_norm", hidden)

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        settings = parse(hf_config, Settings)
        hidden, heads = settings.d_model, settings.decoder_attention_heads
        if hidden % heads or hidden % settings.encoder_attention_heads:
            raise CheckpointError(f"config.json: the heads do not divide d_model ({hidden})")
        return Shape(
            vocab_size=settings.vocab_size,
            hidden_size=hidden,
            num_layers=settings.decoder_layers,
            heads=heads,
            kv_heads=heads,
            head_size=hidden // heads,
            max_positions=settings.max_target_positions,
            tied=True,
        ).checked()

    @classmethod
    def describe_media(cls, hf_config: dict[str, Any]) -> MediaSpec:
        settings = parse(hf_config, Settings)
        return MediaSpec(
            modality="audio",
            dtype="<f4",
            shape=(settings.num_mel_bins, 2 * settings.max_source_positions),
            most_rows=settings.max_source_positions,
            files={name: {} for name in speech.FILES},
        )

    def make_encoder(self, runner: "Runner") -> SpeechEncoder:
        return SpeechEncoder(runner, self)

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding(batch.ids) + self.positions(batch.positions)

    def clear_key_biases(self) -> None:
        """No checkpoint or trainer fills them, and a deep sleep loses them."""
        parts = (part for part in self.modules() if isinstance(part, Heads) and "k" in part.kinds)
        torch._foreach_zero_([part.key_bias for part in parts])
