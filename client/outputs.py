"""What a request gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.messages import FinishReason


@dataclass(init=False)
class Logprob:
    """One candidate token at one position."""

    __slots__ = ("decoded_token", "logprob", "rank", "token_bytes")
    logprob: float
    rank: int | None
    """1 for the likeliest token."""
    decoded_token: str | None
    """The characters that this token completes: empty if it only begins one."""

    def __init__(
        self,
        logprob: float,
        rank: int | None = None,
        decoded_token: str | None = None,
        token_bytes: bytes | None = None,
    ) -> None:
        self.logprob, self.rank, self.decoded_token = logprob, rank, decoded_token
        self.token_bytes = token_bytes
        """The token's own, which may be part of a character. No field, so `asdict` gives JSON."""


PositionLogprobs = dict[int, Logprob]


@dataclass
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended it; None for an end-of-sequence token."""
    weights_versions: list[int] = field(default_factory=list)
    """For each of `token_ids`, the version of the weights that made it."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """A request's timeline, in seconds on the clock of `time.time()`."""

    arrival_time: float
    time_in_queue: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    trace_headers: Mapping[str, str] | None = None


@dataclass
class RequestOutput:
    """The result for one prompt, or while streaming, the result so far."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    num_cached_tokens: int = 0
    weights_version: int = 0
    """Of the weights that made the latest token."""
    error: Exception | None = None
    lora_request: LoRARequest | None = None

    @classmethod
    def refused(cls, request_id: str, prompt: str | None, error: Exception) -> "RequestOutput":
        """The result for a prompt that never ran."""
        empty = CompletionOutput(0, "", [], finish_reason="error")
        return cls(request_id, prompt, [], None, [empty], finished=True, error=error)
