"""The messages between a client and the engine core."""

from typing import Literal

import msgspec
import numpy as np

from hotloop.protocol import experts, extend, live, lora, transfer
from hotloop.protocol.codec import Message
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.grammar import Grammar
from hotloop.protocol.media import MediaItem, ResetMediaCache
from hotloop.protocol.metrics import Measures
from hotloop.protocol.params import TokenParams
from hotloop.protocol.pooling import Pool

PROTOCOL_VERSION = 3

FinishReason = Literal["stop", "length", "abort", "error"]


# Client to core


class Hello(Message):
    """The first message on every connection. A core answers only to refuse it."""

    version: int


class NewRequest(msgspec.Struct, omit_defaults=True):
    """One sequence to generate. A client sends `n` of these for `n` samples."""

    id: int
    """Chosen by the client and never reused by it. Other clients may use the same number."""
    prompt: np.ndarray
    """int32 token ids."""
    params: TokenParams
    eos_token_ids: list[int] = []
    """They end the request unless `params.ignore_eos`."""
    bad_word_ids: list[list[int]] = []
    priority: int = 0
    arrival_time: float = 0.0
    """Orders requests of equal priority under the priority policy."""
    cache_salt: str | None = None
    is_sibling: bool = False
    """Whether it is a further sample of the request before it."""
    pooling: Pool | None = None
    """With it, the request ends with a vector when its prompt is computed."""
    grammar: Grammar | None = None
    media: list[MediaItem] = []
    """In the order of the tokens that they fill."""
    resumed: int = 0
    """How many of `prompt`'s last tokens are output that an earlier engine generated."""
    adapter: lora.LoRARequest | None = None


class Submit(Message):
    requests: list[NewRequest]


class Retry(Message):
    """A request that may have killed a core. Such requests join the batch one at a time."""

    request: NewRequest
    ticket: int
    """Random. The supervisor names it if the core dies just after taking this request in."""


class Abort(Message):
    """Drop these requests. There is no answer, and unknown ids are ignored."""

    ids: list[int]
    reason: FinishReason = "abort"
    """For the metrics: "stop" if they met a stop string."""


class ResetPrefixCache(Message):
    """Forget every cached prefix. The result is False if running requests prevented that."""

    reset_running_requests: bool = False
    reset_connector: bool = False


class GetStats(Message):
    """The result is an `EngineStats`."""


class GetMetrics(Message):
    """The result is a `Measures`."""


class StartProfile(Message):
    prefix: str | None = None


class StopProfile(Message):
    """The result is the trace's path, if one was written, or a list of each rank's."""


Profiling = StartProfile | StopProfile
Operation = (ResetPrefixCache | ResetMediaCache | GetStats | GetMetrics | Profiling) | (
    lora.Operation | live.Operation | extend.Operation | experts.Operation
)
"""What a client asks of a core."""
WorkerOperation = (Profiling | lora.WorkerOperation | live.WorkerOperation | extend.Operation) | (
    experts.WorkerOperation | transfer.WorkerOperation
)
"""What a core asks of its workers."""


class Call(Message):
    """A control call, handled between steps and answered by the `Reply` with the same id."""

    id: int
    operation: Operation


ClientMessage = Hello | Submit | Retry | Abort | Call


# Core to client


class Progress(Message):
    """A line about start-up, for the user to read."""

    text: str


class Ready(Message):
    version: int
    config: EngineConfig


class Failure(Message):
    """The engine cannot serve this client: it did not start, it crashed, or versions differ."""

    error: ErrorInfo


class TokenLogprobs(msgspec.Struct, array_like=True, gc=False):
    """One position: the logprob and rank (from 1) of its token, and the likeliest tokens."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Started(msgspec.Struct, omit_defaults=True):
    """What is known once a request's prompt has been computed."""

    num_cached_tokens: int
    queue_seconds: float
    prompt_logprobs: list[TokenLogprobs] | None = None
    """For every prompt token but the first."""
    adapter_digest: str = ""


class Finished(msgspec.Struct, omit_defaults=True):
    reason: FinishReason
    stop_token_id: int | None = None
    """Set when one of `stop_token_ids` ended the request; None for an end-of-sequence id."""
    error: ErrorInfo | None = None
    pooled: np.ndarray | None = None
    """A pooling request's float32 result, before any activation."""


class Delta(msgspec.Struct, array_like=True, gc=False):
    """What one request gained in one step. A token that ends the request is included."""

    id: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    started: Started | None = None
    """With the first token only."""
    finished: Finished | None = None
    weights_version: int = 0


class Outputs(Message):
    deltas: list[Delta]


class EngineStats(msgspec.Struct, frozen=True, tag=True):
    """The engine's load now, and its totals since it started."""

    num_running: int
    num_waiting: int
    num_blocks: int
    num_free_blocks: int
    """Held by no request. They may still cache a prefix."""
    num_free_rows: int
    steps: int
    prefill_tokens: int
    """Tokens computed to read prompts, or again after preemption."""
    cached_tokens: int
    generated_tokens: int
    preemptions: int


CallResult = (bool | str | list[str] | EngineStats | Measures | None) | (
    lora.Result | live.Result | extend.Result | experts.Result | transfer.Result
)


class Reply(Message):
    id: int
    result: CallResult = None
    error: ErrorInfo | None = None


class Ping(Message):
    """Means nothing. Failing to send it shows that a client has gone."""


CoreMessage = Progress | Ready | Failure | Outputs | Reply | Ping
