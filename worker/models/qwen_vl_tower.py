"""Qwen2.5-VL's tower. Most of its layers attend within windows, and a few over the whole image."""

import itertools
from typing import Any, Literal

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.worker.models import vision
from hotloop.worker.models.base import Depth, Positive, Size
from hotloop.worker.models.layers import Normalization
from hotloop.worker.models.vision import Dense, normalize

_EPS = 1e-6

Groups = list[tuple[int, int]]
"""Runs of equal windows, in order: how many, and the patches in each."""


class _Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10000.0
    rope_type: Literal["axial", "default"] = "axial"


class TowerSettings(msgspec.Struct, frozen=True):
    depth: Depth = 32
    hidden_size: Size = 3584
    hidden_act: Literal["silu", "swish"] = "silu"
    intermediate_size: Size = 3420
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Size = 14
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    rope_parameters: _Rope | None = None


class Block(nn.Module):
    def __init__(self, at: str, settings: TowerSettings) -> None:
        super().__init__()
        width, inner, self.heads = (
            settings.hidden_size,
            settings.intermediate_size,
            settings.num_heads,
        )
        self.attention_norm = Normalization(f"{at}.norm1", width, _EPS)
        self.qkv = Dense(f"{at}.attn.qkv", 3 * width, width)
        self.out = Dense(f"{at}.attn.proj", width, width)
        self.mlp_norm = Normalization(f"{at}.norm2", width, _EPS)
        self.gate = Dense(f"{at}.mlp.gate_proj", inner, width)
        self.up = Dense(f"{at}.mlp.up_proj", inner, width)
        self.down = Dense(f"{at}.mlp.down_proj", width, inner)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, groups: Groups) -> Tensor:
        """x: [images, patches, width]. cos, sin: float32 [patches, 1, 1, head_size / 2]."""
        qkv = self.qkv(normalize(x, self.attention_norm)).unflatten(2, (3, self.heads, -1))
        low, high = qkv[:, :, :2].float().chunk(2, dim=4)
        qkv[:, :, :2] = torch.cat((low * cos - high * sin, high * cos + low * sin), dim=4)
        heads = []
        for run, (_, size) in zip(qkv.split([n * s for n, s in groups], 1), groups, strict=True):
            windows = run.reshape(-1, size, *run.shape[2:])
            heads.append(vision.attend(*windows.unbind(2)).reshape(len(x), -1, x.shape[2]))
        x = x + self.out(torch.cat(heads, dim=1))
        normal = normalize(x, self.mlp_norm)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


class Tower(nn.Module):
    """A cell is the square of patches that becomes one token."""

    def __init__(self, settings: TowerSettings, outputs: int) -> None:
        super().__init__()
        self.settings = settings
        width, patch = settings.hidden_size, settings.patch_size
        kernel = (3, settings.temporal_patch_size, patch, patch)
        self.embed = Dense("visual.patch_embed.proj", width, *kernel, bias=False)
        self.blocks = nn.ModuleList(
            Block(f"visual.blocks.{index}", settings) for index in range(settings.depth)
        )
        merged = width * settings.spatial_merge_size**2
        self.norm = Normalization("visual.merger.ln_q", width, _EPS)
        self.merge = Dense("visual.merger.mlp.0", merged, merged)
        self.project = Dense("visual.merger.mlp.2", outputs, merged)

    def forward(self, images: Tensor) -> Tensor:
        settings, count = self.settings, len(images)
        patch, merge = settings.patch_size, settings.spatial_merge_size
        height, width = (side // (patch * merge) for side in images.shape[1:3])
        order, windows = self._by_window(height, width, images.device)
        cells = images.view(count, height, merge, patch, width, merge, patch, 3)
        cells = cells.permute(0, 1, 4, 2, 5, 7, 3, 6).flatten(1, 2).index_select(1, order)
        # An image is a video whose frames are all the same.
        frames = cells.reshape(count, -1, 3, 1, patch**2)
        x = self.embed(frames.expand(-1, -1, -1, settings.temporal_patch_size, -1).flatten(2))
        angles = self._angles(order, width)
        cos, sin, whole = angles.cos(), angles.sin(), [(1, x.shape[1])]
        blocks: Any = self.blocks
        for index, block in enumerate(blocks):
            x = block(x, cos, sin, whole if index in settings.fullatt_block_indexes else windows)
        x = normalize(x, self.norm).reshape(count, len(order), -1)
        x = self.project(F.gelu(self.merge(x)))
        return torch.empty_like(x).index_copy_(1, order, x).flatten(0, 1)

    def _by_window(self, height: int, width: int, device: torch.device) -> tuple[Tensor, Groups]:
        """The cells, window by window. Those that an edge cuts short follow the whole ones."""
        merge = self.settings.spatial_merge_size
        side = self.settings.window_size // (self.settings.patch_size * merge)
        cells = torch.arange(height * width, device=device).view(height, width)
        order, groups = [], []
        spans = ((slice(n - n % side), slice(n - n % side, n)) for n in (height, width))
        for rows, columns in itertools.product(*spans):
            if (part := cells[rows, columns]).numel():
                tall, wide = (min(side, n) for n in part.shape)
                order.append(part.unfold(0, tall, tall).unfold(1, wide, wide).flatten())
                groups.append((part.numel() // (tall * wide), tall * wide * merge**2))
        return torch.cat(order), groups

    def _angles(self, order: Tensor, width: int) -> Tensor:
        """Half of a head's pairs of channels turn with a patch's row, and half with its column."""
        settings, device = self.settings, order.device
        merge, half = settings.spatial_merge_size, settings.hidden_size // settings.num_heads // 2
        theta = (settings.rope_parameters or _Rope()).rope_theta
        frequencies = 1.0 / theta ** (torch.arange(0, half, 2, device=device).float() / half)
        inside = torch.arange(merge**2, device=device)
        rows = order[:, None] // width * merge + inside // merge
        columns = order[:, None] % width * merge + inside % merge
        return (torch.stack((rows, columns), dim=2)[..., None] * frequencies).view(-1, 1, 1, half)
