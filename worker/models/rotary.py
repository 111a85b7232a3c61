"""Rotary position embeddings: each way of stretching the context, and the table they all fill."""

import math
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.models.base import Positive, Size, parse

_Scale = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class Plain(msgspec.Struct, kw_only=True):
    max_position_embeddings: Size
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0

    def turned(self, head_size: int) -> int:
        """The leading channels of a head that are rotated."""
        count = int(head_size * self.partial_rotary_factor)
        if count % 2 or not count:
            raise CheckpointError(
                f"config.json: partial_rotary_factor={self.partial_rotary_factor} would rotate "
                f"{count} of a head's {head_size} channels, but they turn in pairs"
            )
        return count

    def for_context(self, context: int) -> "Plain":
        return self

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    @property
    def amplitude(self) -> float:
        return 1.0

    def frequencies(self, head_size: int) -> Tensor:
        """Radians a position, for each pair of channels."""
        return 1.0 / self.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)


class LinearScaling(Plain, kw_only=True):
    factor: Positive

    @property
    def max_positions(self) -> int:
        return int(self.max_position_embeddings * self.factor)

    def frequencies(self, head_size: int) -> Tensor:
        return super().frequencies(head_size) / self.factor


class Llama3Scaling(Plain, kw_only=True):
    """Slows the channels that turned only a few times over the original context."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size

    def frequencies(self, head_size: int) -> Tensor:
        plain = super().frequencies(head_size)
        turns = self.original_max_position_embeddings * plain / math.tau
        width = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        kept = ((turns - self.low_freq_factor) / width).clamp(0, 1)
        return torch.lerp(plain / self.factor, plain, kept)


class Yarn(Plain, kw_only=True):
    """Like Llama 3's scaling, with a ramp over channel numbers and a sharper softmax."""

    original_max_position_embeddings: Size
    factor: Positive | None = None
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0
    """DeepSeek's Qwen3 has it. vLLM applies it, and transformers does not."""
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: _Scale | None = None
    mscale_all_dim: _Scale | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        if self.rope_theta == 1:
            raise ValueError("rope_theta cannot be 1, where every channel turns alike")

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def max_positions(self) -> int:
        stretched = int(self.original_max_position_embeddings * self.stretch)
        return max(stretched, self.max_position_embeddings)

    @property
    def amplitude(self) -> float:
        growth = 0.1 * math.log(max(self.stretch, 1))
        if self.attention_factor is None and self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or (1 + growth) * self.attn_factor

    def frequencies(self, head_size: int) -> Tensor:
        def pair_that_turns(times: float) -> float:
            period = self.original_max_position_embeddings / (times * math.tau)
            return head_size / 2 * math.log(period, self.rope_theta)

        first, last = pair_that_turns(self.beta_fast or 32), pair_that_turns(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        pairs = torch.arange(head_size // 2).float()
        slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
        plain = super().frequencies(head_size)
        return torch.lerp(plain, plain / self.stretch, slowed)


class LongRope(Plain, kw_only=True):
    """Slows each channel by a factor of its own, from one of two lists.

    transformers chooses the list by a sequence's length so far. Cached keys cannot be turned
    again, so here the engine's context chooses it for every request.
    """

    original_max_position_embeddings: Size
    short_factor: list[Positive]
    long_factor: list[Positive]
    factor: Positive | None = None
    attention_factor: Positive | None = None

    @property
    def amplitude(self) -> float:
        original = self.original_max_position_embeddings
        stretch = max(self.factor or self.max_position_embeddings / original, 1)
        return self.attention_factor or math.sqrt(1 + math.log(stretch, max(original, 2)))

    def turned(self, head_size: int) -> int:
        count = super().turned(head_size)
        if (lengths := {len(self.short_factor), len(self.long_factor)}) != {count // 2}:
            raise CheckpointError(
                f"config.json: LongRoPE's short_factor and long_factor need {count // 2} numbers "
                f"each, not {min(lengths - {count // 2})}"
            )
        return count

    def for_context(self, context: int) -> Plain:
        if context <= self.original_max_position_embeddings:
            return self
        return msgspec.structs.replace(self, short_factor=self.long_factor)

    def frequencies(self, head_size: int) -> Tensor:
        return super().frequencies(head_size) / torch.tensor(self.short_factor, dtype=torch.float32)


_KINDS: dict[str, type[Plain]] = {
    "default": Plain,
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
    "yarn": Yarn,
}
_ORIGINAL = "original_max_position_embeddings"
_SECTIONS = ("rope_parameters", "rope_scaling")
ROPE_KEYS = (*_SECTIONS, "rope_theta", "partial_rotary_factor", _ORIGINAL)


def read_rope(config: dict[str, Any], max_positions: int, phi: bool = False) -> Plain:
    """transformers 5 saves `rope_parameters`; earlier versions `rope_theta` and `rope_scaling`.

    phi: whether the family has what Phi has: `partial_rotary_factor`, and LongRoPE.
    """
    new, old = rope_sections(config)
    settings = {_ORIGINAL: max_positions, **(old or new), "max_position_embeddings": max_positions}
    if (theta := _theta(config)) is not None:
        settings["rope_theta"] = theta
    if config.get(_ORIGINAL):
        settings[_ORIGINAL] = config[_ORIGINAL]
    share = (config | settings).get("partial_rotary_factor")
    settings["partial_rotary_factor"] = 1 if share is None else share
    if not phi and share not in (None, 1):
        raise CheckpointError("config.json: partial_rotary_factor is not supported")
    kinds = _KINDS | {"longrope": LongRope} if phi else _KINDS
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if not isinstance(kind, str) or kind not in kinds:
        raise CheckpointError(
            f"config.json: rope_type {kind!r} is not supported; supported are {', '.join(kinds)}"
        )
    return parse(settings, kinds[kind], f"config.json: {kind} RoPE")


def override_rope(saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The RoPE entries of a config with overrides. Each of the two may be in either spelling.

    The scaling and `rope_theta` are replaced separately, so giving one keeps the other.
    """
    if overrides.keys().isdisjoint((*_SECTIONS, "rope_theta")):
        return {}
    before, after = (rope_sections(config)[0] for config in (saved, saved | overrides))
    if _is_by_kind(before) or _is_by_kind(after):  # the family reads these sections
        after = after if _is_by_kind(after) else {"full_attention": after}
        kept = {k: _only(v, "rope_theta") for k, v in before.items() if isinstance(v, dict)}
        given = {k: kept.get(k, {}) | v if isinstance(v, dict) else v for k, v in after.items()}
        return {"rope_parameters": kept | given}
    new, old = rope_sections(saved if overrides.keys().isdisjoint(_SECTIONS) else overrides)
    return {
        "rope_parameters": _only(before, "partial_rotary_factor")
        | _only(overrides, "partial_rotary_factor")
        | _only(before | rope_sections(saved)[1], "mrope_section")
        | {k: v for k, v in (old or new).items() if k != "rope_theta"},
        "rope_scaling": None,
        "rope_theta": _theta(saved) if (theta := _theta(overrides)) is None else theta,
    }


def _is_by_kind(section: dict[str, Any]) -> bool:
    return any(isinstance(part, dict) for part in section.values())


def _only(section: dict[str, Any], key: str) -> dict[str, Any]:
    return {key: section[key]} if key in section else {}


def rope_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [parse(config.get(k) or {}, dict[str, Any], f"config.json: {k}") for k in _SECTIONS]


def _theta(config: dict[str, Any]) -> Any:
    thetas = [part.get("rope_theta") for part in (config, *rope_sections(config))]
    thetas = [theta for theta in thetas if theta is not None]
    if any(theta != thetas[0] for theta in thetas):
        raise CheckpointError(f"config.json gives rope_theta more than one value: {thetas}")
    return thetas[0] if thetas else None


class Rotary(nn.Module):
    cos_sin: Tensor

    def __init__(self, rope: Plain, head_size: int, context: int) -> None:
        super().__init__()
        self.rope = rope.for_context(context)
        table = torch.empty(context, rope.turned(head_size), dtype=torch.float32, device="meta")
        self.register_buffer("cos_sin", table)

    def fill(self) -> None:
        """The angles are float32 products, as they were in training."""
        context, head_size = self.cos_sin.shape
        frequencies = self.rope.frequencies(head_size).to(self.cos_sin.device)
        angles = torch.arange(context, device=frequencies.device)[:, None] * frequencies
        self.cos_sin.copy_(torch.cat((angles.cos(), angles.sin()), dim=1) * self.rope.amplitude)
