"""What a pooling request gives back."""

from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from hotloop.client.outputs import RequestMetrics

OutputT = TypeVar("OutputT")


@dataclass(slots=True, eq=False)
class PoolingOutput:
    data: np.ndarray
    """float32 [width], or [tokens, width] for a per-token task. Empty if there is no result."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and np.array_equal(self.data, other.data)


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @classmethod
    def from_base(cls, base: PoolingOutput) -> Self:
        return cls(base.data.tolist())

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @classmethod
    def from_base(cls, base: PoolingOutput) -> Self:
        return cls(base.data.tolist())

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float
    """NaN if there is no result."""

    @classmethod
    def from_base(cls, base: PoolingOutput) -> Self:
        return cls(base.data.item() if base.data.size else float("nan"))


@dataclass(slots=True)
class PoolingRequestOutput(Generic[OutputT]):
    """The result for one prompt, or for one pair that was scored."""

    request_id: str
    outputs: OutputT
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    metrics: RequestMetrics | None = None
    weights_version: int = 0
    error: Exception | None = None

    @classmethod
    def from_base(cls, base: "PoolingRequestOutput[PoolingOutput]") -> Self:
        fields = {name: getattr(base, name) for name in base.__dataclass_fields__}
        return cls(**fields | {"outputs": cls._convert(base.outputs)})

    @staticmethod
    def _convert(base: PoolingOutput) -> Any:
        return replace(base)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    _convert = staticmethod(EmbeddingOutput.from_base)


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    _convert = staticmethod(ClassificationOutput.from_base)


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    _convert = staticmethod(ScoringOutput.from_base)


Pooled = PoolingRequestOutput[PoolingOutput]


def refused(request_id: str, error: Exception) -> Pooled:
    """The result for a prompt that never ran."""
    return PoolingRequestOutput(request_id, PoolingOutput(np.empty(0, np.float32)), [], error=error)
