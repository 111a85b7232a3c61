"""`LLM`'s methods for pooling models."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from hotloop.client.pooling.builder import Given
from hotloop.client.pooling.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    Pooled,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from hotloop.client.pooling.params import PoolingParams
from hotloop.client.pooling.scoring import Scoring
from hotloop.client.prompts import PromptType, as_batch
from hotloop.client.rows import BatchAdapters, BatchPriority, OnError
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError

Prompts = PromptType | Iterable[PromptType]
BatchPooling = PoolingParams | Sequence[PoolingParams | None] | None


class BatchOptions(TypedDict, total=False):
    """As in `LLM.generate`, but for `truncate_prompt_tokens`, which is as in `PoolingParams`."""

    truncate_prompt_tokens: int | None
    use_tqdm: bool | Callable[..., Any]
    lora_request: BatchAdapters
    priority: BatchPriority
    tokenization_kwargs: Mapping[str, Any] | None
    on_error: OnError


class PoolingCalls(abc.ABC):
    """Each returns one result for each prompt, in order."""

    config: EngineConfig

    def encode(
        self,
        prompts: Prompts,
        pooling_params: BatchPooling = None,
        *,
        pooling_task: str | None = None,
        **options: Unpack[BatchOptions],
    ) -> list[PoolingRequestOutput[Any]]:
        """Arrays, for any of the model's tasks: by default the first of `get_supported_tasks`.

        `{"data": ...}` goes through the IO processor, whose result is the one output's `outputs`.
        """
        if pooling_task == "plugin" or (isinstance(prompts, Mapping) and "data" in prompts):
            for name in options.keys() - {"use_tqdm"}:
                raise InvalidRequestError(name, "cannot be given with an IO processor's data")
            if pooling_task not in (None, "plugin"):
                problem = "must be 'plugin' for an IO processor's data; set PoolingParams.task"
                raise InvalidRequestError("pooling_task", problem)
            return [PoolingRequestOutput("plugin", self.process(prompts, pooling_params), [])]
        return self._pool(_singly(prompts), pooling_params, pooling_task, **options)

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: BatchPooling = None,
        **options: Unpack[BatchOptions],
    ) -> list[EmbeddingRequestOutput]:
        outputs = self._pool(_singly(prompts), pooling_params, "embed", **options)
        return list(map(EmbeddingRequestOutput.from_base, outputs))

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: BatchPooling = None,
        **options: Unpack[BatchOptions],
    ) -> list[ClassificationRequestOutput]:
        outputs = self._pool(_singly(prompts), pooling_params, "classify", **options)
        return list(map(ClassificationRequestOutput.from_base, outputs))

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        pooling_params: PoolingParams | None = None,
        **options: Unpack[BatchOptions],
    ) -> list[ScoringRequestOutput]:
        """Score one query against each of `data_2`, or each query against its own.

        A cross-encoder gives its output for the pair, and an embedding model the cosine.
        """
        scoring = Scoring(as_batch(data_1), as_batch(data_2), self.config.model, "data_1")
        outputs = self._pool(scoring.rows, pooling_params, "score", scoring, **options)
        return list(map(ScoringRequestOutput.from_base, scoring.scores(outputs)))

    @abc.abstractmethod
    def process(self, prompt: Any, sampling_params: Any = None) -> Any: ...

    @abc.abstractmethod
    def _pool(
        self, rows: list[Given], params: Any, task: Any, scoring: Any = None, /, **options: Any
    ) -> list[Pooled]: ...


def _singly(prompts: Prompts) -> list[Given]:
    return [(prompt,) for prompt in as_batch(prompts)]
