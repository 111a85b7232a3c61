"""Hotloop: a fast, readable LLM inference engine."""

from hotloop.client.async_llm import AsyncLLM
from hotloop.client.llm import LLM
from hotloop.client.llm_engine import LLMEngine
from hotloop.client.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from hotloop.client.prompts import PromptType, TextPrompt, TokensPrompt
from hotloop.protocol.args import EngineArgs, ProfilerConfig
from hotloop.protocol.errors import (
    CheckpointError,
    ConfigError,
    EngineDeadError,
    HotloopError,
    InsufficientMemoryError,
    InvalidRequestError,
    ProtocolError,
    RequestFailedError,
    UnknownArgumentError,
)
from hotloop.protocol.grammar import StructuredOutputsParams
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
    "EngineArgs",
    "EngineDeadError",
    "EngineStats",
    "HotloopError",
    "InsufficientMemoryError",
    "InvalidRequestError",
    "LLMEngine",
    "Logprob",
    "ProfilerConfig",
    "PromptType",
    "ProtocolError",
    "RequestFailedError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnknownArgumentError",
]
