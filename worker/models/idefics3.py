"""Idefics3 and SmolVLM: a SigLIP tower reads square tiles, and a Llama the result."""

from typing import Any, Literal

import msgspec
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.protocol.media import MediaSpec
from hotloop.worker.models import vision
from hotloop.worker.models.base import Depth, Positive, Size, parse
from hotloop.worker.models.layers import Normalization
from hotloop.worker.models.llama import Llama
from hotloop.worker.models.vision import Dense, VisionLM, normalize

_TIED = "tie_word_embeddings"
# Published configs leave out the sizes that are transformers' defaults for a Llama.
_TEXT_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


class TowerSettings(msgspec.Struct, frozen=True):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


class Settings(msgspec.Struct):
    text_config: dict[str, Any]
    vision_config: TowerSettings = TowerSettings()
    image_token_id: Size = 128257
    scale_factor: Size = 2
    tie_word_embeddings: bool = False


class _TextKind(msgspec.Struct):
    model_type: Literal["llama"] = "llama"


class Block(nn.Module):
    def __init__(self, at: str, settings: TowerSettings) -> None:
        super().__init__()
        width, inner, eps = (
            settings.hidden_size,
            settings.intermediate_size,
            settings.layer_norm_eps,
        )
        self.heads = settings.num_attention_heads
        self.attention_norm = Normalization(f"{at}.layer_norm1", width, eps, centered=True)
        self.qkv = nn.ModuleList(Dense(f"{at}.self_attn.{x}_proj", width, width) for x in "qkv")
        self.out = Dense(f"{at}.self_attn.out_proj", width, width)
        self.mlp_norm = Normalization(f"{at}.layer_norm2", width, eps, centered=True)
        self.up = Dense(f"{at}.mlp.fc1", inner, width)
        self.down = Dense(f"{at}.mlp.fc2", width, inner)

    def forward(self, x: Tensor) -> Tensor:
        """[tiles, patches, width]"""
        normal = normalize(x, self.attention_norm)
        x = x + self.out(
            vision.attend(*(p(normal).unflatten(2, (self.heads, -1)) for p in self.qkv))
        )
        return x + self.down(F.gelu(self.up(normalize(x, self.mlp_norm)), approximate="tanh"))


class Tower(nn.Module):
    def __init__(self, settings: TowerSettings, scale: int, outputs: int) -> None:
        super().__init__()
        width, patch, at = settings.hidden_size, settings.patch_size, "vision_model"
        self.patch, self.side, self.scale = patch, settings.image_size // patch, scale
        self.embed = Dense(f"{at}.embeddings.patch_embedding", width, 3, patch, patch)
        self.places = Dense(f"{at}.embeddings.position_embedding", self.side**2, width, bias=False)
        self.blocks = nn.Sequential(
            *(
                Block(f"{at}.encoder.layers.{i}", settings)
                for i in range(settings.num_hidden_layers)
            )
        )
        eps = settings.layer_norm_eps
        self.norm = Normalization(f"{at}.post_layernorm", width, eps, centered=True)
        inputs = width * scale**2
        self.project = Dense("connector.modality_projection.proj", outputs, inputs, bias=False)

    def forward(self, tiles: Tensor) -> Tensor:
        side, patch, scale = self.side, self.patch, self.scale
        patches = tiles.view(-1, side, patch, side, patch, 3).permute(0, 1, 3, 5, 2, 4)
        x = self.embed(patches.reshape(len(tiles), side**2, -1)) + self.places.weight
        x = normalize(self.blocks(x), self.norm)
        squares = x.reshape(len(tiles), side // scale, scale, side // scale, -1).transpose(2, 3)
        return self.project(squares.flatten(3).flatten(0, 2))


class Idefics3(VisionLM):
    architectures = ("Idefics3ForConditionalGeneration",)
    config_keys = Settings.__struct_fields__
    decoder, text_at = Llama, "text_model."

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        settings = parse(hf_config, Settings)
        self.tower = Tower(settings.vision_config, settings.scale_factor, self.shape.hidden_size)

    @classmethod
    def text_config(cls, hf_config: dict[str, Any]) -> dict[str, Any]:
        settings = parse(hf_config, Settings)
        parse(settings.text_config, _TextKind, "config.json: text_config")
        return _TEXT_DEFAULTS | settings.text_config | {_TIED: settings.tie_word_embeddings}

    @classmethod
    def describe_media(cls, hf_config: dict[str, Any]) -> MediaSpec:
        settings = parse(hf_config, Settings)
        tower = settings.vision_config
        size, cell = tower.image_size, tower.patch_size * settings.scale_factor
        vision.check_multiple("image_size", size, "patch_size times scale_factor", cell)
        heads = tower.num_attention_heads
        vision.check_multiple("hidden_size", tower.hidden_size, "num_attention_heads", heads)
        return MediaSpec(
            modality="image",
            dtype="|u1",
            shape=(size, size, 3),
            most_rows=(size // cell) ** 2,
            token_id=settings.image_token_id,
            channels=3,
            files={name: {} for name in vision.PROCESSOR_FILES},
        )
