"""Translates between a drafter's vocabulary and its target's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.protocol.errors import CheckpointError, ConfigError
from hotloop.worker.speculation.models.base import Source, Tensors

_MOST_PADDING = 256


class Vocabulary(nn.Module):
    """The two may be padded differently, and the drafter's head may score only common tokens."""

    scored: Tensor | None
    """The token of each row of the drafter's head, unless that is the row's number."""

    def __init__(self, source: Source, size: int, rows: int | None = None) -> None:
        super().__init__()
        self.size, self.target_size = size, source.target.shape.vocab_size
        if abs(size - self.target_size) > _MOST_PADDING:
            raise ConfigError(
                f"its vocabulary has {size} tokens and the target's {self.target_size}; they must "
                f"share a tokenizer, and may differ by at most {_MOST_PADDING} rows of padding"
            )
        if rows and rows > size:
            raise CheckpointError(f"config.json gives its head {rows} rows for {size} tokens")
        scored = torch.empty(rows, dtype=torch.int64, device="meta") if rows else None
        self.register_buffer("scored", scored)

    def fill(self) -> None:
        """Until `load` says otherwise, the head scores the first tokens."""
        if self.scored is not None:
            self.scored.copy_(torch.arange(len(self.scored)))

    def load(self, tensors: Tensors, name: str, offsets: bool = False) -> Tensor:
        """Take out the tensor that holds each row's token, or its offset from the row's number."""
        assert self.scored is not None
        if (stored := tensors.pop(name, None)) is None:
            raise CheckpointError(f"the checkpoint lacks {name}")
        rows = len(self.scored)
        if stored.shape != (rows,) or stored.dtype not in ("I64", "I32"):
            raise CheckpointError(
                f"{stored} is {stored.dtype} of shape {list(stored.shape)}, "
                f"but config.json implies {rows} integers"
            )
        tokens = stored.read().long() + (torch.arange(rows) if offsets else 0)
        if tokens.min() < 0 or tokens.max() >= self.size or len(tokens.unique()) < rows:
            raise CheckpointError(f"{stored} must name {rows} different tokens below {self.size}")
        self.scored.copy_(tokens)
        return tokens

    def to_drafter(self, ids: Tensor) -> Tensor:
        return ids.clamp(max=self.size - 1) if self.size < self.target_size else ids

    def to_target(self, logits: Tensor) -> Tensor:
        """[tokens, rows of the head] to [tokens, target's vocab_size]"""
        if self.scored is not None:
            everything = logits.new_full((len(logits), self.size), -torch.inf)
            logits = everything.index_copy_(1, self.scored, logits)
        if self.size < self.target_size:
            return F.pad(logits, (0, self.target_size - self.size), value=-torch.inf)
        return logits[:, : self.target_size].contiguous()
