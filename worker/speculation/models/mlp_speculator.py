"""IBM's MLP speculator: a stage for each depth mixes the last state with the last token."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import Size, parse
from hotloop.worker.models.layers import Embedding, Linear, Normalization, placeholder
from hotloop.worker.models.slots import Slot
from hotloop.worker.speculation.models.base import DraftModel, Source, Tensors, product_bytes
from hotloop.worker.speculation.models.vocabulary import Vocabulary

_EPS = 1e-6
_STAGE = re.compile(r"(emb|proj|ln|head)\.(\d{1,4})\.(weight|bias)")


class Settings(msgspec.Struct):
    vocab_size: Size = 32000
    emb_dim: Size = 4096
    inner_dim: Annotated[int, msgspec.Meta(ge=0, le=2**30)] = 0
    n_predict: Size = 3
    tie_weights: bool = False
    """The stages share every weight but the first projection, which reads the target."""
    scale_input: bool = False


class Activation(Normalization):
    """RMSNorm, a shift, and GELU."""

    def __init__(self, source: str, width: int) -> None:
        super().__init__(source, width, _EPS)
        self.shift = placeholder(width)

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot(f"{self.source}.bias", self.shift)

    def forward(self, stream: Stream) -> Tensor:
        return F.gelu(add_norm(stream, self.operand).values.add_(self.shift))


class MLPSpeculator(DraftModel):
    """Only the stages that will draft are loaded, and tied ones once."""

    by_depth = True

    def __init__(self, source: Source) -> None:
        super().__init__()
        settings = self.settings = parse(source.hf_config, Settings)
        source.check_hidden_size(settings.emb_dim)
        source.check_heads(settings.n_predict)
        vocab, size = settings.vocab_size, settings.inner_dim or settings.emb_dim
        self.state_size, self.vocabulary = size, Vocabulary(source, vocab)
        # The state's own weight is divided out, since a norm follows the sum.
        state_weight = 0.5 ** (0.5 / settings.n_predict)
        self.token_weight = math.sqrt((1 - state_weight**2) * size / 2) / state_weight

        stages = range(1 if settings.tie_weights else source.drafts)
        projections = range(min(2, source.drafts)) if settings.tie_weights else stages
        self.emb = nn.ModuleList(Embedding(f"emb.{i}", vocab, size) for i in stages)
        self.proj = nn.ModuleList(
            Linear(size if i else settings.emb_dim, {f"proj.{i}": size}) for i in projections
        )
        self.ln = nn.ModuleList(Activation(f"ln.{i}", size) for i in stages)
        self.head = nn.ModuleList(Linear(size, {f"head.{i}": vocab}) for i in stages)

    def draft_bytes(self) -> int:
        return product_bytes(self.proj[0], self.head[0])

    def load(self, tensors: Tensors) -> None:
        def spare(name: str) -> bool:
            part = _STAGE.fullmatch(name)
            return bool(part and len(getattr(self, part[1])) <= int(part[2]) < stages)

        stages = self.settings.n_predict
        super().load({name: stored for name, stored in tensors.items() if not spare(name)})

    def read(self, batch: Batch, hidden: Tensor | None, auxiliary: Tensor | None) -> Tensor:
        assert hidden is not None
        if self.settings.scale_input:
            scaled = F.rms_norm(hidden.float(), hidden.shape[1:], eps=_EPS).mul_(0.5**0.5)
            hidden = scaled.to(hidden.dtype)
        return self.extend(0, batch, hidden)

    def extend(self, depth: int, batch: Batch, states: Tensor) -> Tensor:
        tokens = _stage(self.emb, depth)(self.vocabulary.to_drafter(batch.ids))
        stream = Stream(tokens.mul_(self.token_weight))
        _stage(self.proj, depth)(Stream(states), into=stream)
        return _stage(self.ln, depth)(stream)

    def logits(self, depth: int, states: Tensor) -> Tensor:
        logits = _stage(self.head, depth)(Stream(states), dtype=torch.float32)
        return self.vocabulary.to_target(logits)


def _stage(parts: nn.ModuleList, depth: int) -> Any:
    return parts[min(depth, len(parts) - 1)]
