"""Hotloop: a fast, readable LLM inference engine."""

from hotloop.client.async_llm import AsyncLLM
from hotloop.client.llm import LLM
from hotloop.client.llm_engine import LLMEngine
from hotloop.client.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from hotloop.client.prompts import PromptType, TextPrompt, TokensPrompt
from hotloop.client.telemetry.loggers import StatLogger
from hotloop.client.telemetry.metrics import Counter, Gauge, Histogram, Metric
from hotloop.protocol.args import EngineArgs, ProfilerConfig, SpeculativeConfig
from hotloop.protocol.errors import (
    CheckpointError,
    ConfigError,
    EngineDeadError,
    EngineUnhealthyError,
    HotloopError,
    InsufficientMemoryError,
    InvalidRequestError,
    ProtocolError,
    RequestFailedError,
    UnknownArgumentError,
)
from hotloop.protocol.grammar import StructuredOutputsParams
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.messages import EngineStats
from hotloop.protocol.params import RequestOutputKind, SamplingParams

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
    "CompletionOutput",
    "ConfigError",
    "Counter",
    "EngineArgs",
    "EngineDeadError",
    "EngineStats",
    "EngineUnhealthyError",
    "Gauge",
    "Histogram",
    "HotloopError",
    "InsufficientMemoryError",
    "InvalidRequestError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "Metric",
    "ProfilerConfig",
    "PromptType",
    "ProtocolError",
    "RequestFailedError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SpeculativeConfig",
    "StatLogger",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnknownArgumentError",
]
