"""Qwen2.5-VL: a Qwen2 whose tokens have three positions each, and a tower for any size of image."""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from hotloop.kernels.operands import Stream
from hotloop.kernels.rope import HeadTransform
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.media import MediaSpec
from hotloop.worker.batch import Batch
from hotloop.worker.models import vision
from hotloop.worker.models.aliases import Alias, Aliased
from hotloop.worker.models.base import TIED_HEAD, Size, parse
from hotloop.worker.models.llama import Blueprint, Layer, Qwen2
from hotloop.worker.models.qwen_vl_tower import Tower, TowerSettings
from hotloop.worker.models.rotary import Rotary
from hotloop.worker.models.slots import Slot
from hotloop.worker.models.vision import VisionLM

_MOST_ROWS = 16384
"""Of one image, as in the published checkpoints' `max_pixels`."""
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")


class Settings(msgspec.Struct):
    text_config: dict[str, Any] | None = None
    vision_config: TowerSettings = TowerSettings()
    image_token_id: Size = 151655


class _Sections(msgspec.Struct):
    mrope_section: tuple[Size, Size, Size] = (16, 24, 24)


class SpatialRotary(Rotary):
    """M-RoPE: each channel turns with one of a token's three positions."""

    axes: Tensor

    def __init__(self, plain: Rotary, sections: tuple[int, ...]) -> None:
        context, head_size = plain.cos_sin.shape
        super().__init__(plain.rope, head_size, context)
        if 2 * sum(sections) != head_size:
            raise CheckpointError(
                f"config.json: mrope_section {list(sections)} must add up to {head_size // 2}"
            )
        self.sections = sections
        self.register_buffer("axes", torch.empty(head_size, dtype=torch.int64, device="meta"))

    def fill(self) -> None:
        super().fill()
        self.axes.copy_(torch.repeat_interleave(torch.tensor(self.sections)).repeat(2))

    def at(self, positions: Tensor) -> Tensor:
        """[tokens, 3] to a table like `cos_sin` that has a row for each token."""
        return self.cos_sin.gather(0, positions.long().index_select(1, self.axes))


class SpatialLayer(Layer):
    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        if batch.images is None:
            return super().attend(stream, batch)
        qkv = self.qkv(stream, self.attention_norm)
        return batch.attend(self.index, qkv, HeadTransform(batch.images.cos_sin), self.scale)


class _InMemoryNames(Aliased):
    """What transformers calls the decoder's tensors once it has loaded them."""

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__()
        self.shapes = {slot.name: tuple(slot.shape) for slot in slots if slot.name != TIED_HEAD}

    def slots(self) -> Iterator[Slot]:
        yield from ()

    def aliases(self) -> Iterator[tuple[str, Alias]]:
        for name, shape in self.shapes.items():
            yield f"language_model.{name}", Alias(shape, {name: ()})


class Qwen25VL(VisionLM):
    architectures = ("Qwen2_5_VLForConditionalGeneration",)
    config_keys = (*Settings.__struct_fields__, *Qwen2.config_keys)
    may_be_flat = True
    decoder, text_at, layer, spatial = Qwen2, "", SpatialLayer, True
    text_defaults: ClassVar = {"rms_norm_eps": 1e-5, "num_key_value_heads": 8}
    rotary: SpatialRotary

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        self.other_names = _InMemoryNames(self.slots())
        self.tower = Tower(parse(hf_config, Settings).vision_config, self.shape.hidden_size)

    @classmethod
    def text_config(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        """Older configs have the decoder's settings at the top. Of both, the nested ones count."""
        flat = {k: hf_config[k] for k in Qwen2.config_keys if hf_config.get(k) is not None}
        text = cls.text_defaults | (parse(hf_config, Settings).text_config or flat)
        text["tie_word_embeddings"] = any(x.get("tie_word_embeddings") for x in (flat, text))
        for key in _ROPE_SECTIONS:
            if isinstance(section := text.get(key), dict):
                text[key] = {k: "default" if v == "mrope" else v for k, v in section.items()}
        if not any("rope_theta" in part for part in (text, cls._rope(text))):
            text["rope_theta"] = 1e6
        return text

    @staticmethod
    def _rope(text: dict[str, Any]) -> dict[str, Any]:
        return parse(next(filter(None, map(text.get, _ROPE_SECTIONS)), {}), dict[str, Any])

    @classmethod
    def blueprint(cls, hf_config: dict[str, Any], context: int) -> Blueprint:
        plan = super().blueprint(hf_config, context)
        sections = parse(cls._rope(cls.text_config(hf_config)), _Sections).mrope_section
        return plan._replace(rotary=SpatialRotary(plan.rotary, sections))

    @classmethod
    def describe_media(cls, hf_config: dict[str, Any]) -> MediaSpec:
        settings = parse(hf_config, Settings)
        tower = settings.vision_config
        cell = tower.patch_size * tower.spatial_merge_size
        vision.check_multiple("window_size", tower.window_size, "a merged patch's side", cell)
        vision.check_multiple("hidden_size", tower.hidden_size, "4 num_heads", 4 * tower.num_heads)
        return MediaSpec(
            modality="image",
            dtype="|u1",
            shape=(0, 0, 3),
            most_rows=min(_MOST_ROWS, Qwen2.describe(cls.text_config(hf_config)).max_positions),
            cell=cell,
            token_id=settings.image_token_id,
            channels=3,
            files={name: {} for name in vision.PROCESSOR_FILES},
        )

    def forward(self, batch: Batch) -> Tensor:
        """The layers look their angles up by a token's place in the batch.

        Slots and attention have had their plain positions by now.
        """
        if (images := batch.images) is not None:
            cos_sin = self.rotary.at(batch.positions[:, None] + images.shifts)
            images = images._replace(cos_sin=cos_sin)
            batch = dataclasses.replace(batch, positions=images.order, images=images)
        return super().forward(batch)
