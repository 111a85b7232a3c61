"""BERT and RoBERTa: encoders whose tokens all see each other, normalized after each residual."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.kernels.rope import HeadTransform
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.batch import Batch
from hotloop.worker.models.aliases import Alias, Aliased
from hotloop.worker.models.base import CausalLM, DecoderLayer, Depth, Positive, Shape, Size, parse
from hotloop.worker.models.layers import Embedding, Linear, Normalization, by_inputs, by_outputs


class Settings(msgspec.Struct):
    """config.json, with transformers' defaults."""

    vocab_size: Annotated[int, msgspec.Meta(ge=1, le=2**24)]
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Annotated[int, msgspec.Meta(ge=1, le=64)] = 2
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"] = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = 1


class LayerNorm(Normalization, Aliased):
    def __init__(self, at: str, settings: Settings) -> None:
        super().__init__(f"{at}.LayerNorm", settings.hidden_size, settings.layer_norm_eps, True)

    def aliases(self) -> Iterator[tuple[str, Alias]]:
        """The names that the first checkpoints kept from TensorFlow."""
        for old, new in (("gamma", "weight"), ("beta", "bias")):
            parts: dict[str, Any] = {f"{self.source}.{new}": ()}
            yield f"{self.source}.{old}", Alias(tuple(self.weight.shape), parts)

    def forward(self, stream: Stream) -> None:
        """Unlike a decoder's norm, it replaces the stream."""
        stream.values = add_norm(stream, self.operand).values


def _norm_before(index: int, settings: Settings) -> LayerNorm:
    return LayerNorm(f"encoder.layer.{index - 1}.output" if index else "embeddings", settings)


class Layer(DecoderLayer):
    """It starts with the norm that ends the layer before, as a decoder's layer would."""

    def __init__(self, index: int, settings: Settings) -> None:
        super().__init__()
        at, hidden = f"encoder.layer.{index}", settings.hidden_size
        heads, inner = settings.num_attention_heads, settings.intermediate_size
        product = partial(Linear, bias=True)
        qkv = {f"{at}.attention.self.{x}": hidden for x in ("query", "key", "value")}

        self.index, self.scale = index, (hidden // heads) ** -0.5
        self.activation = settings.hidden_act
        self.input_norm = _norm_before(index, settings)
        self.qkv = product(hidden, qkv, split=by_outputs(heads, heads, heads))
        self.out = product(hidden, {f"{at}.attention.output.dense": hidden}, split=by_inputs(heads))
        self.mlp_norm = LayerNorm(f"{at}.attention.output", settings)
        self.up = product(hidden, {f"{at}.intermediate.dense": inner}, split=by_outputs(inner))
        self.down = product(inner, {f"{at}.output.dense": hidden}, split=by_inputs(inner))

    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        self.input_norm(stream)
        # No later step reads a layer's KV, so each layer overwrites the one plane that there is.
        (plane,) = batch.cache.layers
        return batch.attend(plane, self.qkv(stream), HeadTransform(), self.scale)

    def finish(self, stream: Stream, heads: Tensor) -> None:
        self.out(Stream(heads), into=stream)
        self.mlp_norm(stream)
        inner, exact = self.up(stream), "none" if self.activation == "gelu" else "tanh"
        inner = inner.relu() if self.activation == "relu" else F.gelu(inner, approximate=exact)
        self.down(Stream(inner), into=stream)


class Bert(CausalLM):
    architectures: ClassVar[tuple[str, ...]] = (
        "BertModel",
        "BertForMaskedLM",
        "BertForPreTraining",
    )
    prefix = "bert."
    config_keys = Settings.__struct_fields__
    spare_prefixes = ("embeddings.position_ids", "embeddings.token_type_ids")
    sequence_head = ("pooler.dense", "classifier")
    """The two products of its sequence classifier."""

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        settings = parse(hf_config, Settings)
        table = partial(Embedding, width=settings.hidden_size)
        self.add_embedding("embeddings.word_embeddings")
        self.positions = table("embeddings.position_embeddings", settings.max_position_embeddings)
        self.types = table("embeddings.token_type_embeddings", settings.type_vocab_size)
        self.offset = self.first_position(settings)
        self.layers = nn.ModuleList(Layer(index, settings) for index in layers)
        self.norm = _norm_before(settings.num_hidden_layers, settings)

    @staticmethod
    def first_position(settings: Settings) -> int:
        return 0

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        settings = parse(hf_config, Settings)
        heads = settings.num_attention_heads
        positions = settings.max_position_embeddings - cls.first_position(settings)
        if settings.is_decoder:
            raise CheckpointError("config.json: is_decoder is not supported; this is an encoder")
        if settings.hidden_size % heads or positions < 2:
            raise CheckpointError(
                f"config.json: hidden_size ({settings.hidden_size}) must be a multiple of the "
                f"heads ({heads}), and at least 2 positions must follow the pad's, not {positions}"
            )
        return Shape(
            vocab_size=settings.vocab_size,
            hidden_size=settings.hidden_size,
            num_layers=settings.num_hidden_layers,
            heads=heads,
            kv_heads=heads,
            head_size=settings.hidden_size // heads,
            max_positions=positions,
            tied=False,
        ).checked()

    def embed(self, batch: Batch) -> Tensor:
        """An id is its token's, plus its token type times the size of the vocabulary."""
        ids, vocab = batch.ids, self.shape.vocab_size
        words = self.embedding(ids % vocab) + self.types(ids // vocab)
        return words + self.positions(batch.positions + self.offset)


class Roberta(Bert):
    architectures = (
        "RobertaModel",
        "RobertaForMaskedLM",
        "XLMRobertaModel",
        "XLMRobertaForMaskedLM",
    )
    prefix = "roberta."
    sequence_head = ("classifier.dense", "classifier.out_proj")

    @staticmethod
    def first_position(settings: Settings) -> int:
        return (settings.pad_token_id or 0) + 1


FAMILIES: dict[str, type[Bert]] = {"bert": Bert, "roberta": Roberta, "xlm-roberta": Roberta}
