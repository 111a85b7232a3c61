"""Hotloop: a fast, readable LLM inference engine."""

import importlib
from typing import Any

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

__version__ = "0.1.0"

# vLLM's other names for the same things.
AsyncEngineArgs = EngineArgs
AsyncLLMEngine = AsyncLLM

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

# Public too, but they import torch, so only those who name them pay for it.
_WITH_TORCH = {
    "LogitsProcessor": "hotloop.worker.processors",
    "WeightSender": "hotloop.worker.live.sender",
}


def __getattr__(name: str) -> Any:
    if name not in _WITH_TORCH:
        raise AttributeError(f"module 'hotloop' has no attribute {name!r}")
    return getattr(importlib.import_module(_WITH_TORCH[name]), name)
