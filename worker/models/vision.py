"""What the families that read images share: a Llama-like decoder, and a tower's layers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.batch import Batch
from hotloop.worker.media.images import ImageEncoder
from hotloop.worker.models.base import CausalLM, Shape
from hotloop.worker.models.layers import Loadable, Normalization, placeholder
from hotloop.worker.models.llama import TEXT_KEYS, Blueprint, Layer, Llama
from hotloop.worker.models.slots import Slot

if TYPE_CHECKING:
    from hotloop.worker.runner import Runner

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")


class Dense(Loadable):
    """A tower's product. It is torch's own, and ranks, adapters and FP8 leave it whole."""

    def __init__(self, source: str, *shape: int, bias: bool = True) -> None:
        """shape: the outputs, then the inputs, which a convolution has in several axes."""
        super().__init__()
        self.source = source
        self.weight = placeholder(*shape)
        self.bias = placeholder(shape[0]) if bias else None

    def slots(self) -> Iterator[Slot]:
        yield Slot(f"{self.source}.weight", self.weight)
        if self.bias is not None:
            yield Slot(f"{self.source}.bias", self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.flatten(1), self.bias)


def normalize(x: Tensor, norm: Normalization) -> Tensor:
    if norm.bias is None:
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each patch sees all of its group. [groups, patches, heads, size], and the result is flat."""
    heads = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return heads.transpose(1, 2).flatten(2)


def check_multiple(name: str, value: int, of: str, unit: int) -> None:
    if value % unit:
        raise CheckpointError(
            f"config.json: vision_config's {name} ({value}) must be a multiple of {of} ({unit})"
        )


class VisionLM(CausalLM):
    """Its `tower` takes [images, height, width, 3] to [rows, hidden_size]."""

    prefix = "model."
    text_keys = TEXT_KEYS
    decoder: ClassVar[type[Llama]]
    text_at: ClassVar[str]
    """What the decoder's tensor names start with, after `prefix`."""
    layer: ClassVar[type[Layer]] = Layer
    spatial: ClassVar[bool] = False
    """Whether it uses M-RoPE."""
    tower: nn.Module

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        plan, at = self.blueprint(hf_config, context), self.text_at
        self.add_embedding(f"{at}embed_tokens")
        self.rotary = plan.rotary
        self.layers = nn.ModuleList(self.layer(i, f"{at}layers.{i}", plan) for i in layers)
        self.norm = Normalization(f"{at}norm", self.shape.hidden_size, plan.settings.rms_norm_eps)

    @classmethod
    def text_config(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        """The config of the decoder alone."""
        raise NotImplementedError

    @classmethod
    def blueprint(cls, hf_config: dict[str, Any], context: int) -> Blueprint:
        return cls.decoder.blueprint(cls.text_config(hf_config), context)

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        cls.describe_media(hf_config)
        return cls.decoder.describe(cls.text_config(hf_config))

    def make_encoder(self, runner: "Runner") -> ImageEncoder:
        return ImageEncoder(runner, self.spatial)

    def embed(self, batch: Batch) -> Tensor:
        text = super().embed(batch)
        if (images := batch.images) is None:  # as another model's drafter, it sees only text
            return text
        rows = images.outputs.index_select(0, images.sources.clamp(min=0))
        return torch.where(images.sources[:, None] < 0, text, rows)
