"""Medusa: a head for each depth, all of which read the target's last hidden state."""

import re
from typing import Annotated, Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.kernels.operands import Stream
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import Positive, Size, parse
from hotloop.worker.models.layers import Linear
from hotloop.worker.speculation.models.base import DraftModel, Source, Tensors, product_bytes
from hotloop.worker.speculation.models.files import held
from hotloop.worker.speculation.models.vocabulary import Vocabulary

_HEAD = re.compile(r"(?:blocks\.|lm_heads\.)?(\d{1,4})\.")


class Settings(msgspec.Struct):
    """vLLM's config.json. FasterDecoding's has only the two numbers, under other names."""

    hidden_size: Size
    vocab_size: Size
    num_heads: Size = 5
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 1
    truncated_vocab_size: Size | None = None
    medusa_fc_bias: bool = False
    original_lm_head: bool = False
    """One output matrix serves every head."""
    logit_scale: Positive = 1.0


def _head_of(name: str) -> int:
    return int(match[1]) if (match := _HEAD.match(name)) else -1


def _settings(source: Source, original: bool) -> Settings:
    given, shape = source.hf_config, source.target.shape
    names = {"medusa_num_heads": "num_heads", "medusa_num_layers": "num_hidden_layers"}
    given = given | {ours: given[theirs] for theirs, ours in names.items() if theirs in given}
    vocab, hidden = shape.vocab_size, shape.hidden_size
    output = source.tensors.get(f"0.{given.get('num_hidden_layers', 1)}.weight")
    if output and len(output.shape) == 2:
        vocab, hidden = output.shape
    implied = {"vocab_size": vocab, "hidden_size": hidden, "medusa_fc_bias": original}
    return parse(implied | given, Settings)


class Medusa(DraftModel):
    """Only the heads that will draft are loaded."""

    by_depth = True

    def __init__(self, source: Source) -> None:
        super().__init__()
        original = not any(name.startswith(("blocks.", "lm_head")) for name in source.tensors)
        settings = _settings(source, original)
        size, depth = settings.hidden_size, settings.num_hidden_layers
        source.check_hidden_size(size)
        # FasterDecoding's Vicuna checkpoints hold more heads than their config.json states.
        source.check_heads(max([settings.num_heads, *(_head_of(n) + 1 for n in source.tensors)]))
        rows = settings.truncated_vocab_size or settings.vocab_size
        truncated = rows if rows != settings.vocab_size else None
        self.vocabulary = Vocabulary(source, settings.vocab_size, truncated)
        self.state_size, self.scale = size, settings.logit_scale

        block = "{}.{}.linear" if original else "blocks.{}.layers.{}"
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                Linear(size, {block.format(head, layer): size}, settings.medusa_fc_bias)
                for layer in range(depth)
            )
            for head in range(source.drafts)
        )
        self.shares_output = settings.original_lm_head
        output = f"{{}}.{depth}" if original else "lm_heads.{}"
        if self.shares_output and "lm_head.weight" in source.tensors:
            output = "lm_head"
        count = 1 if self.shares_output else source.drafts
        self.outputs = nn.ModuleList(Linear(size, {output.format(i): rows}) for i in range(count))

    def draft_bytes(self) -> int:
        return product_bytes(self.blocks[0], self.outputs[0])

    def load(self, tensors: Tensors) -> None:
        def needed(name: str) -> bool:
            heads = self.outputs if name.startswith("lm_heads.") else self.blocks
            return _head_of(name) < len(heads)

        tensors = {name: stored for name, stored in tensors.items() if needed(name)}
        if self.vocabulary.scored is None:
            tensors.pop("token_map", None)
        else:
            tokens = self.vocabulary.load(tensors, "token_map")
            for name, stored in tensors.items():
                if name.startswith("lm_head") and stored.shape[:1] == (self.vocabulary.size,):
                    tensors[name] = held(stored.key, stored.file, stored.read()[tokens])
        super().load(tensors)

    def read(self, batch: Batch, hidden: Tensor | None, auxiliary: Tensor | None) -> Tensor:
        assert hidden is not None
        return hidden

    def extend(self, depth: int, batch: Batch, states: Tensor) -> Tensor:
        return states

    def logits(self, depth: int, states: Tensor) -> Tensor:
        blocks: Any = self.blocks[depth]
        for block in blocks:
            states = F.silu(block(Stream(states))).add_(states)
        output = self.outputs[0 if self.shares_output else depth]
        logits = output(Stream(states), dtype=torch.float32)
        return self.vocabulary.to_target(logits if self.scale == 1 else logits.mul_(self.scale))
