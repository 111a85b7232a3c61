"""What every decoder has in common, and how a family reads its config.json."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor, nn

from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.media import MediaSpec
from hotloop.protocol.tasks import Task
from hotloop.worker.batch import Batch
from hotloop.worker.models.layers import Embedding, Linear, Loadable, Normalization
from hotloop.worker.models.slots import Cut, Slot

if TYPE_CHECKING:
    from hotloop.worker.media.encoder import Encoder
    from hotloop.worker.runner import Runner

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
MOST_LAYERS = 1024
Depth = Annotated[int, msgspec.Meta(ge=1, le=MOST_LAYERS)]
"""A number of layers. Each is built before any tensor shows whether it exists."""
Positive = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]
"""Well within float32, and finite when squared."""
T = TypeVar("T")

TIED_HEAD = "lm_head.weight"

_LARGEST_HEAD = 256


def parse(settings: dict[str, Any], kind: type[T], where: str = "config.json") -> T:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{where}: {error}") from None


class Shape(NamedTuple):
    """What the engine needs to know of a model."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    tied: bool
    usual_context: int | None = None
    windows: tuple[int, ...] = ()
    kv_sources: tuple[int, ...] = ()
    """These three are as in `ModelInfo`."""

    def checked(self) -> "Shape":
        if self.heads % self.kv_heads:
            raise CheckpointError(
                f"config.json: num_attention_heads ({self.heads}) must be a multiple of "
                f"num_key_value_heads ({self.kv_heads})"
            )
        if self.head_size % 2 or not 0 < self.head_size <= _LARGEST_HEAD:
            raise CheckpointError(
                f"config.json: a head size of {self.head_size} is not supported; "
                f"it must be even and at most {_LARGEST_HEAD}"
            )
        if not 0 < self.max_positions < 2**31:
            raise CheckpointError(f"config.json implies a context of {self.max_positions:g} tokens")
        return self


class DecoderLayer(nn.Module):
    """Two halves, since only attention has to see every token."""

    def attend(self, stream: Stream, batch: Batch) -> Tensor:
        """Returns the attention heads' outputs, [tokens, heads * head_size]."""
        raise NotImplementedError

    def finish(self, stream: Stream, heads: Tensor) -> None:
        """Add the attention's output projection, then the MLP, to the stream."""
        raise NotImplementedError


class CausalLM(nn.Module):
    """A family builds these members on the meta device. It is given memory and weights later."""

    architectures: ClassVar[tuple[str, ...]]
    prefix: ClassVar[str]
    """What tensor names start with in a checkpoint that has the output head."""
    config_keys: ClassVar[tuple[str, ...]]
    """What the family reads from config.json."""
    text_keys: ClassVar[tuple[str, ...]] = ()
    """What it reads from the `text_config` in there."""
    may_be_flat: ClassVar[bool] = False
    """Without a `text_config`, it reads those keys at the top."""
    tasks: ClassVar[tuple[Task, ...]] = ("generate",)
    spare_prefixes: ClassVar[tuple[str, ...]] = ()
    """Of the checkpoint's tensors that are not the model's own, such as a drafter's."""

    shape: Shape
    """With this rank's numbers of heads."""
    embedding: Embedding
    layers: nn.ModuleList
    norm: Normalization
    head: Linear

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__()
        self.shape = self.describe(hf_config)
        self.stage = layers
        """The layers that this rank runs, and so those that `layers` holds."""
        self.rank = 0
        """Among the workers of its replica."""
        self.cuts: dict[str, Cut] = {}
        """By name, the tensors of which this rank holds only a piece."""
        self.head = Linear(self.shape.hidden_size, {"lm_head": self.shape.vocab_size})

    @classmethod
    def describe(cls, hf_config: dict[str, Any]) -> Shape:
        """Check a config, and raise `CheckpointError` for anything that would not be honoured."""
        raise NotImplementedError

    @classmethod
    def describe_media(cls, hf_config: dict[str, Any]) -> MediaSpec | None:
        """What it takes beside text. The names in `files` are read from the checkpoint later."""
        return None

    def make_encoder(self, runner: "Runner") -> "Encoder | None":
        return None

    @classmethod
    def why_eager(cls, hf_config: dict[str, Any]) -> str:
        """Why no CUDA graph can hold it, if none can."""
        return ""

    @classmethod
    def check_arguments(cls, args: EngineArgs) -> None:
        """Raise `ConfigError` for those that it cannot honour."""

    def is_spare(self, name: str) -> bool:
        return name.startswith(self.spare_prefixes)

    def further_settings(self) -> dict[str, object]:
        """What decides its results, beside its tensors and its modules' attributes."""
        return {}

    def fill(self) -> None:
        """Once it has memory, set the constants that no checkpoint holds."""

    def add_embedding(self, name: str) -> None:
        self.embedding = Embedding(name, self.shape.vocab_size, self.shape.hidden_size)
        if self.shape.tied:
            self.head.weight, self.head.tied = self.embedding.weight, True

    @property
    def whole(self) -> "CausalLM":
        """The model as a checkpoint describes it. Unless that is this one, it has no memory."""
        return vars(self).get("_whole", self)

    def is_part_of(self, whole: "CausalLM") -> None:
        vars(self)["_whole"] = whole  # not as a submodule, which would be given memory

    def slots(self) -> list[Slot]:
        """What this rank holds."""
        slots = (s for part in self.modules() if isinstance(part, Loadable) for s in part.slots())
        return [s._replace(cut=self.cuts[s.name]) if s.name in self.cuts else s for s in slots]

    def all_slots(self) -> dict[str, list[Slot]]:
        """Every tensor's places here. Names, their order and shapes are the same on every rank.

        A tensor has one, which may not be `held`. An expert's has one for each of its copies.
        """
        held: dict[str, list[Slot]] = {}
        for slot in self.slots():
            held.setdefault(slot.name, []).append(slot)
        if self.whole is self:
            return held
        return {s.name: held.get(s.name) or [s._replace(held=False)] for s in self.whole.slots()}

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding(batch.ids)

    def forward(self, batch: Batch) -> Tensor:
        """Returns the normalized last hidden states of `batch.wanted`, or else of every token.

        A pipeline's earlier stages return the residual stream, for the next one's `batch.received`.
        """
        stream = Stream(self.embed(batch) if batch.received is None else batch.received.clone())
        layers: list[Any] = list(self.layers)
        for index, layer in zip(self.stage, layers, strict=True):
            heads = layer.attend(stream, batch)
            for tapped, out in batch.taps:  # only now is nothing pending in the stream
                if tapped == index:
                    out.copy_(stream.values)
            if layer is layers[-1] and batch.wanted is not None:
                # The others have left their keys and values, which is all they were needed for.
                heads = heads.index_select(0, batch.wanted)
                stream = Stream(stream.values.index_select(0, batch.wanted))
            layer.finish(stream, heads)
        if self.stage.stop < self.shape.num_layers:
            return stream.values if stream.pending is None else add_norm(stream, None).values
        return add_norm(stream, self.norm.operand).values

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [tokens, vocab_size]"""
        return self.head(Stream(hidden), dtype=torch.float32)
