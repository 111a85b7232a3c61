"""EAGLE 1 and 2: Llama layers that predict the target's next hidden state, for its own head."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.batch import Batch
from hotloop.worker.models import llama
from hotloop.worker.models.base import Positive, parse
from hotloop.worker.models.layers import Embedding, Linear
from hotloop.worker.models.llama import Blueprint, Layer, Llama
from hotloop.worker.speculation.models.base import DraftModel, Source
from hotloop.worker.speculation.models.vocabulary import Vocabulary

EMBEDDING = "embed_tokens.weight"


class Settings(msgspec.Struct):
    bias: bool | None = None
    """Whether `fc` has one. Most checkpoints do not say."""
    qkv_bias: bool = False
    logit_scale: Positive = 1.0


class _Windowed(Llama):
    @classmethod
    def slides(cls, settings: llama.Settings, layer: int) -> bool:
        is_late = layer >= settings.max_window_layers
        return settings.slides(layer, otherwise=settings.use_sliding_window and is_late)


def blueprint(source: Source, hf_config: dict[str, Any], first_layer: str) -> Blueprint:
    """Whatever the target, configs describe a Llama. Only the tensors show Qwen's details."""
    at, stated = f"{first_layer}.self_attn", parse(hf_config, Settings).qkv_bias
    return _Windowed.blueprint(hf_config, source.context)._replace(
        qkv_bias=stated or f"{at}.q_proj.bias" in source.tensors,
        qk_norm=f"{at}.q_norm.weight" in source.tensors,
    )


def settled(stream: Stream) -> Tensor:
    return stream.values if stream.pending is None else add_norm(stream, None).values


def scaled(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)


class Embedder(DraftModel):
    """A drafter that embeds tokens as its target does, unless it brings an embedding."""

    def __init__(self, source: Source, model: Blueprint, rows: int | None = None) -> None:
        super().__init__()
        shape = self.attention = model.shape
        self.state_size = shape.hidden_size
        self.vocabulary = Vocabulary(source, shape.vocab_size, rows)
        self.embedding, self._shared = None, source.target.embedding.forward
        if EMBEDDING in source.tensors or shape.hidden_size != source.target.shape.hidden_size:
            self.embedding = Embedding("embed_tokens", shape.vocab_size, shape.hidden_size)

    def embed(self, ids: Tensor) -> Tensor:
        if self.embedding is None:
            return self._shared(ids)
        return self.embedding(self.vocabulary.to_drafter(ids))


class Unnormalized(Layer):
    """The first layer, whose attention reads the stream as it is."""

    def __init__(self, index: int, at: str, model: Blueprint) -> None:
        super().__init__(index, at, model)
        del self.attention_norm

    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        return batch.attend(self.index, self.qkv(stream), self.transform, self.scale)


class Eagle(Embedder):
    borrows_head = True

    def __init__(self, source: Source) -> None:
        if "transformer_layer_config" in source.hf_config:
            raise CheckpointError("of the speculators format, only eagle3 is supported")
        model = blueprint(source, source.hf_config, "layers.0")
        size = model.shape.hidden_size
        source.check_hidden_size(size)
        super().__init__(source, model)
        settings = parse(source.hf_config, Settings)
        bias = "fc.bias" in source.tensors if settings.bias is None else settings.bias
        self.fc = Linear(2 * size, {"fc": size}, bias)
        for index in range(model.shape.num_layers):
            self.layers.append((Layer if index else Unnormalized)(index, f"layers.{index}", model))
        self._head, self._scale = source.target.logits, settings.logit_scale

    def read(self, batch: Batch, hidden: Tensor | None, auxiliary: Tensor | None) -> Tensor:
        assert hidden is not None
        return self.extend(0, batch, hidden)

    def extend(self, depth: int, batch: Batch, states: Tensor) -> Tensor:
        stream = Stream(self.fc(Stream(torch.cat((self.embed(batch.ids), states), dim=1))))
        layers: list[Any] = list(self.layers)
        for layer in layers:
            layer.finish(stream, layer.attend(stream, batch))
        return settled(stream)

    def logits(self, depth: int, states: Tensor) -> Tensor:
        return scaled(self._head(states), self._scale)
