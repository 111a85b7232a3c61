"""Reads one reply, and records when its tokens arrived."""

import itertools
from array import array
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

_LONGEST_ERROR = 300


@dataclass
class Timing:
    """Times are in seconds from the start of the run."""

    due: float
    """When the request was meant to be sent. The cap on concurrency may make `start` later."""
    start: float = 0.0
    end: float = 0.0
    chunk_times: "array[float]" = field(default_factory=lambda: array("d"))
    chunk_tokens: "array[int]" = field(default_factory=lambda: array("q"))
    prompt_tokens: int | None = None
    """None if the server sent no usage. Each chunk is then taken for one token."""
    cached_tokens: int = 0
    error: str | None = None
    status: int | None = None

    @property
    def output_tokens(self) -> int:
        return sum(self.chunk_tokens)

    @property
    def latency(self) -> float:
        return self.end - self.start

    @property
    def ttft(self) -> float | None:
        return self.chunk_times[0] - self.start if self.chunk_times else None

    @property
    def tpot(self) -> float | None:
        """The mean time for each token after the first chunk."""
        later = sum(self.chunk_tokens[1:])
        return (self.chunk_times[-1] - self.chunk_times[0]) / later if later else None


class _Delta(Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    def carries_output(self) -> bool:
        """A token may have no text, but a chunk with only a role or a reason has no token."""
        delta = self.delta
        if self.text or self.token_ids:
            return True
        if delta is None:
            return self.finish_reason is None
        if delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls:
            return True
        return delta.content is not None and delta.role is None and self.finish_reason is None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Recorder:
    """Fills in a `Timing` from the body of a reply, streamed or not."""

    def __init__(self, timing: Timing, origin: float) -> None:
        """origin: the start of the run, by `time.perf_counter`."""
        self._timing = timing
        self._origin = origin
        self._streamed = False
        self._held = bytearray()
        self._data = b""
        self._usage: _Usage | None = None
        self._counted = 0
        self._running_usage = False
        self._finished = False

    def begin(self, status: int, content_type: bytes) -> None:
        self._timing.status = status
        self._streamed = status == 200 and b"event-stream" in content_type.lower()

    def receive(self, data: bytes, now: float) -> None:
        if not self._streamed or b"\n" not in data:
            self._held += data
            return
        *lines, rest = (bytes(self._held) + data if self._held else data).split(b"\n")
        self._held[:] = rest
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:]
            elif self._data and line in (b"", b"\r"):
                self._read_event(self._data, now - self._origin)
                self._data = b""

    def finish(self, now: float) -> None:
        timing = self._timing
        if timing.status != 200:
            self.fail(f"HTTP {timing.status}: {_message_in(bytes(self._held))}")
        elif self._streamed:
            self.receive(b"\n\n", now)
        else:
            self._read_event(bytes(self._held), now - self._origin)
        if not self._finished:
            self.fail("the reply ended before it was complete")
        if (usage := self._usage) is not None:
            timing.prompt_tokens = usage.prompt_tokens
            timing.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
            if usage.completion_tokens not in (None, self._counted):
                self._spread(usage.completion_tokens or 0, now - self._origin)

    def fail(self, message: str) -> None:
        self._timing.error = self._timing.error or " ".join(message.split())[:_LONGEST_ERROR]

    def _read_event(self, data: bytes, now: float) -> None:
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError) as error:
            if data.strip() == b"[DONE]":
                self._finished |= bool(self._counted)
            elif data.strip():
                self.fail(f"the reply is not a completion: {error}")
            return
        if chunk.error:
            self.fail(_message_in(data))
        count = 0
        for choice in chunk.choices or ():
            self._finished |= choice.finish_reason is not None
            if choice.carries_output():
                count += len(choice.token_ids) if choice.token_ids else 1
        if (usage := chunk.usage) is not None:
            self._usage = usage
            # Usage that first appears after some output is a total, and says nothing of this chunk.
            self._running_usage |= not self._counted
            if self._running_usage and chunk.choices and usage.completion_tokens is not None:
                count = usage.completion_tokens - self._counted
        if 0 < count < 2**31:
            self._counted += count
            self._timing.chunk_times.append(now)
            self._timing.chunk_tokens.append(count)

    def _spread(self, total: int, now: float) -> None:
        """The chunks did not say how many tokens each had, so share the total evenly."""
        if not 0 <= total < 2**31:
            self.fail(f"the usage claims {total} tokens")
            return
        times = self._timing.chunk_times or array("d", [now])
        bounds = [-(-total * place // len(times)) for place in range(len(times) + 1)]
        shares = [after - before for before, after in itertools.pairwise(bounds)]
        self._timing.chunk_times = array("d", itertools.compress(times, shares))
        self._timing.chunk_tokens = array("q", filter(None, shares))


def _message_in(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return body[:_LONGEST_ERROR].decode(errors="replace")
