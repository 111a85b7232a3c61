"""What every kind of generated reply shares: sampling options, usage, and its run."""

import abc
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from hotloop.client.outputs import RequestOutput
from hotloop.client.request import Request
from hotloop.client.server.engine import Run, ServedEngine
from hotloop.client.server.errors import ApiError
from hotloop.client.server.offload import Offload
from hotloop.client.server.replies import PromptTokensDetails, Usage
from hotloop.client.server.requests import ChoicesRequest, SamplingFields, StreamOptions
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.params import RequestOutputKind, SamplingParams

Stream = AsyncGenerator[list[Struct], None]
"""Events, as many at a time as are ready. A failure is not raised: it is the last of them."""

_SAMPLING_FIELDS = [name for name in SamplingFields.__struct_fields__ if name != "model"]
_SAMPLING_FIELDS += ["n", "prompt_logprobs"]
_LOGPROB_WEIGHT = 32
"""Writing one position's logprobs takes about as long as tokenizing this many bytes."""


@dataclass(frozen=True)
class Origin:
    """What a reply depends on beside its request."""

    engine: ServedEngine
    model: str
    sampling_defaults: dict[str, Any]
    trace_headers: Mapping[str, str] | None
    adapter: LoRARequest | None


class Generation(abc.ABC):
    """One reply. Building it does all the checking that a client can, and is safe on any thread."""

    def __init__(self, origin: Origin, request: ChoicesRequest, id_prefix: str) -> None:
        if request.stream_options is not None and not request.stream:
            raise InvalidRequestError("stream_options", "needs stream=true")
        if request.prompt_logprobs is not None and request.stream:
            raise InvalidRequestError("prompt_logprobs", "cannot be combined with stream=true")
        self.streamed = bool(request.stream)
        self._engine = origin.engine
        self._defaults = origin.sampling_defaults
        self._trace_headers, self._adapter = origin.trace_headers, origin.adapter
        label = id_prefix + (request.request_id or uuid.uuid4().hex)
        self._head = (label, int(time.time()), origin.model, 0)
        """What every reply starts with: its id, time, model and weights version."""
        options = request.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._continuous_usage = options.continuous_usage_stats
        self._with_ids = bool(request.return_token_ids)
        self._as_ids = bool(request.return_tokens_as_token_ids)
        self._requests: list[Request] = []
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0
        self._counted: set[int] = set()

    @property
    def media_bytes(self) -> int:
        """What its images hold while it runs, here and in the engine."""
        firsts = (request.samples[0].submitted for request in self._requests)
        return sum(item.data.nbytes for first in firsts for item in first.media)

    async def whole(self, offload: Offload) -> Struct:
        """Run to the end. Cancelling aborts the work."""
        with self._engine.run(self._requests) as run:
            while run.unfinished:
                await run.wait()
                run.take()

        def write() -> Struct:
            return self._write_whole([self._take(i) for i in range(len(self._requests))])

        return await offload.run(sum(map(_weight, self._requests)), write)

    @contextlib.asynccontextmanager
    async def stream(self, offload: Offload) -> AsyncIterator[Stream]:
        """Leaving aborts the work."""
        with self._engine.run(self._requests) as run:
            if self._params.structured_outputs or self._params.extra_args or self._adapter:
                await run.begun()  # the core may refuse any of these, and a status is sent once
            async with contextlib.aclosing(self._events(run, offload)) as events:
                yield events

    @abc.abstractmethod
    def _write_whole(self, outputs: list[RequestOutput]) -> Struct: ...

    @abc.abstractmethod
    def _write_chunks(self, position: int, output: RequestOutput, ready: list[Struct]) -> None: ...

    @abc.abstractmethod
    def _write_end(self) -> list[Struct]: ...

    def _write_start(self) -> list[Struct]:
        return []

    def _write_failure(self, error: ApiError) -> list[Struct]:
        return [error.response()]

    async def _events(self, run: Run, offload: Offload) -> Stream:
        """The server's hot loop: it runs once for every chunk."""
        try:
            if ready := self._write_start():
                yield ready
            while run.unfinished:
                await run.wait()
                positions = run.take()
                if self._params.output_kind is RequestOutputKind.DELTA:
                    ready = self._write_due(positions)
                else:
                    weight = sum(_weight(self._requests[i]) for i in positions)
                    ready = await offload.run(weight, functools.partial(self._write_due, positions))
                if not run.unfinished:
                    ready += self._write_end()
                if ready:
                    yield ready
        except Exception as error:
            yield self._write_failure(ApiError.of(error))

    def _write_due(self, positions: list[int]) -> list[Struct]:
        ready: list[Struct] = []
        for position in positions:
            self._write_chunks(position, self._take(position), ready)
        return ready

    def _build(
        self,
        request: ChoicesRequest,
        prompts: list[dict[str, Any]],
        settings: dict[str, Any],
        add_special_tokens: bool | None,
    ) -> None:
        """settings: the `SamplingParams` that the route works out for itself."""
        given = {name: getattr(request, name) for name in _SAMPLING_FIELDS}
        given = {name: value for name, value in given.items() if value is not None}
        if given.get("stop") == "":
            del given["stop"]
        if request.vllm_xargs:
            given["extra_args"] = request.vllm_xargs
        # A prompt's logprobs are too much work for the loop, and a thread needs a finished request.
        in_parts = self.streamed and "prompt_logprobs" not in settings
        kind = RequestOutputKind.DELTA if in_parts else RequestOutputKind.FINAL_ONLY
        self._params = SamplingParams(**self._defaults | given | settings, output_kind=kind)
        keep = request.truncate_prompt_tokens
        if keep is not None and (keep == 0 or keep >= 2**31):
            raise InvalidRequestError("truncate_prompt_tokens", f"{keep} is not a length, or -1")
        self._requests = self._engine.build(
            self._head[0],
            [prompt | {"cache_salt": request.cache_salt} for prompt in prompts],
            self._params,
            {"add_special_tokens": add_special_tokens, "truncate_prompt_tokens": keep},
            request.priority or 0,
            self._trace_headers,
            self._adapter,
        )
        self._prompt_tokens = sum(len(built.prompt.token_ids) for built in self._requests)

    def _take(self, position: int) -> RequestOutput:
        output = self._requests[position].take_output()
        if output.weights_version > self._head[3]:
            self._head = (*self._head[:3], output.weights_version)
        for sample in output.outputs:
            self._completion_tokens += len(sample.token_ids)
        if output.num_cached_tokens and position not in self._counted:
            self._counted.add(position)
            self._cached_tokens += output.num_cached_tokens
        return output

    def _usage(self) -> Usage:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return Usage(
            prompt, completion, prompt + completion, PromptTokensDetails(self._cached_tokens)
        )


def _weight(request: Request) -> int:
    params = request.samples[0].submitted.params
    generated = sum(len(sample.token_ids) for sample in request.samples)
    described = 0 if params.logprobs is None else generated
    if params.prompt_logprobs is not None:
        described += len(request.prompt.token_ids) * len(request.samples)
    return generated + described * _LOGPROB_WEIGHT
