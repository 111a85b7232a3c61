"""Hotloop: a fast, readable LLM inference engine."""

import importlib
from typing import TYPE_CHECKING, Any

from hotloop.protocol.args import EngineArgs, ProfilerConfig, SpeculativeConfig
from hotloop.protocol.cluster import initialize_ray_cluster
from hotloop.protocol.errors import (
    CheckpointError,
    ConfigError,
    EngineDeadError,
    EngineUnavailableError,
    EngineUnhealthyError,
    HotloopError,
    InsufficientMemoryError,
    InvalidRequestError,
    ProtocolError,
    RequestFailedError,
    UnknownArgumentError,
    WeightUpdateError,
)
from hotloop.protocol.grammar import StructuredOutputsParams
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.messages import EngineStats
from hotloop.protocol.params import RequestOutputKind, SamplingParams
from hotloop.protocol.pooling import PoolerConfig
from hotloop.protocol.transfer import KVConnector, KVShard, KVTransferConfig

if TYPE_CHECKING:
    from hotloop.client.async_llm import AsyncLLM
    from hotloop.client.io_processors import IOProcessor
    from hotloop.client.llm import LLM
    from hotloop.client.llm_engine import LLMEngine
    from hotloop.client.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
    from hotloop.client.pooling.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from hotloop.client.pooling.params import PoolingParams
    from hotloop.client.prompts import PromptType, TextPrompt, TokensPrompt
    from hotloop.client.telemetry.loggers import StatLogger
    from hotloop.client.telemetry.metrics import Counter, Gauge, Histogram, Metric

    AsyncLLMEngine = AsyncLLM

__version__ = "0.1.0"

AsyncEngineArgs = EngineArgs  # vLLM's other name for it, as AsyncLLMEngine is for AsyncLLM

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CheckpointError",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "Counter",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineDeadError",
    "EngineStats",
    "EngineUnavailableError",
    "EngineUnhealthyError",
    "Gauge",
    "Histogram",
    "HotloopError",
    "IOProcessor",
    "InsufficientMemoryError",
    "InvalidRequestError",
    "KVConnector",
    "KVShard",
    "KVTransferConfig",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "Metric",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "ProfilerConfig",
    "PromptType",
    "ProtocolError",
    "RequestFailedError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SpeculativeConfig",
    "StatLogger",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnknownArgumentError",
    "WeightUpdateError",
    "initialize_ray_cluster",
]

# Each is imported when it is first named, so the engine's own processes load no client.
_ON_DEMAND = {
    "client.async_llm": "AsyncLLM AsyncLLMEngine",
    "client.io_processors": "IOProcessor",
    "client.llm": "LLM",
    "client.llm_engine": "LLMEngine",
    "client.outputs": "CompletionOutput Logprob RequestMetrics RequestOutput",
    "client.pooling.outputs": (
        "ClassificationOutput ClassificationRequestOutput EmbeddingOutput EmbeddingRequestOutput "
        "PoolingOutput PoolingRequestOutput ScoringOutput ScoringRequestOutput"
    ),
    "client.pooling.params": "PoolingParams",
    "client.prompts": "PromptType TextPrompt TokensPrompt",
    "client.telemetry.loggers": "StatLogger",
    "client.telemetry.metrics": "Counter Gauge Histogram Metric",
    # Public too, but left out of `__all__` because they import torch.
    "worker.processors": "LogitsProcessor",
    "worker.live.sender": "WeightSender",
}


def __getattr__(name: str) -> Any:
    for module, names in _ON_DEMAND.items():
        if name in names.split():
            found = importlib.import_module(f"hotloop.{module}")
            return getattr(found, "AsyncLLM" if name == "AsyncLLMEngine" else name)
    raise AttributeError(f"module 'hotloop' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
