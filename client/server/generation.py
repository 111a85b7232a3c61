"""What chat and text completions share: sampling options, usage, and the run of one reply."""

import abc
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import Any

from msgspec import Struct

from hotloop.client.outputs import RequestOutput
from hotloop.client.request import Request
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.offload import Offload
from hotloop.client.server.replies import PromptTokensDetails, Usage
from hotloop.client.server.requests import GenerationRequest, SamplingFields, StreamOptions
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.params import RequestOutputKind, SamplingParams

_SAMPLING_FIELDS = [name for name in SamplingFields.__struct_fields__ if name != "model"]
_LOGPROB_WEIGHT = 32
"""Writing one position's logprobs takes about as long as tokenizing this many bytes."""


class Generation(abc.ABC):
    """One reply. Building it does all the checking, and is safe on any thread."""

    def __init__(
        self, engine: ServedEngine, request: GenerationRequest, model: str, id_prefix: str
    ) -> None:
        if request.stream_options is not None and not request.stream:
            raise InvalidRequestError("stream_options", "needs stream=true")
        if request.prompt_logprobs is not None and request.stream:
            raise InvalidRequestError("prompt_logprobs", "cannot be combined with stream=true")
        self.streamed = bool(request.stream)
        self._engine = engine
        self._head = (
            f"{id_prefix}-{request.request_id or uuid.uuid4().hex}",
            int(time.time()),
            model,
        )
        self._stream_options = request.stream_options or StreamOptions()
        self._with_ids = bool(request.return_token_ids)
        self._as_ids = bool(request.return_tokens_as_token_ids)
        self._requests: list[Request] = []
        self._prompt_tokens = self._completion_tokens = self._cached_tokens = 0
        self._counted: set[int] = set()

    async def whole(self, offload: Offload) -> Struct:
        """Run to the end. Cancelling aborts the work."""
        async with contextlib.aclosing(self._engine.run(self._requests)) as run:
            async for _ in run:
                pass

        def write() -> Struct:
            return self._write_whole([self._take(i) for i in range(len(self._requests))])

        return await offload.run(sum(map(_weight, self._requests)), write)

    async def chunks(self) -> AsyncGenerator[list[Struct], None]:
        """The events of the stream, as many at a time as are ready. Closing aborts the work."""
        async with contextlib.aclosing(self._engine.run(self._requests)) as run:
            async for positions in run:
                ready: list[Struct] = []
                for position in positions:
                    if not _awaits_prompt_logprobs(self._requests[position]):
                        self._write_chunks(position, self._take(position), ready.append)
                if ready:
                    yield ready
        if self._stream_options.include_usage:
            yield [self._write_usage()]

    @abc.abstractmethod
    def _write_whole(self, outputs: list[RequestOutput]) -> Struct: ...

    @abc.abstractmethod
    def _write_chunks(
        self, position: int, output: RequestOutput, emit: Callable[[Struct], None]
    ) -> None: ...

    @abc.abstractmethod
    def _write_usage(self) -> Struct: ...

    def _build(
        self,
        request: GenerationRequest,
        prompts: list[dict[str, Any]],
        settings: dict[str, Any],
        add_special_tokens: bool | None,
    ) -> None:
        """settings: the `SamplingParams` that the route works out for itself."""
        given = {name: getattr(request, name) for name in _SAMPLING_FIELDS}
        given = {name: value for name, value in given.items() if value is not None}
        if given.get("stop") == "":
            del given["stop"]
        kind = RequestOutputKind.DELTA if self.streamed else RequestOutputKind.FINAL_ONLY
        defaults = self._engine.config.model.sampling_defaults
        params = SamplingParams(**defaults | given | settings, output_kind=kind)
        keep = request.truncate_prompt_tokens
        if keep is not None and (keep == 0 or keep >= 2**31):
            raise InvalidRequestError("truncate_prompt_tokens", f"{keep} is not a length, or -1")
        self._requests = self._engine.build(
            self._head[0],
            [prompt | {"cache_salt": request.cache_salt} for prompt in prompts],
            params,
            {"add_special_tokens": add_special_tokens, "truncate_prompt_tokens": keep},
            request.priority or 0,
        )
        self._prompt_tokens = sum(len(built.prompt.token_ids) for built in self._requests)

    def _take(self, position: int) -> RequestOutput:
        output = self._requests[position].take_output()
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

    def _running_usage(self) -> Usage | None:
        return self._usage() if self._stream_options.continuous_usage_stats else None


def _awaits_prompt_logprobs(request: Request) -> bool:
    """They come with the first sample's first token, and every sample's echo needs them."""
    first = request.samples[0]
    return not first.token_ids and first.submitted.params.prompt_logprobs is not None


def _weight(request: Request) -> int:
    params = request.samples[0].submitted.params
    generated = sum(len(sample.token_ids) for sample in request.samples)
    described = 0 if params.logprobs is None else generated
    if params.prompt_logprobs is not None:
        described += len(request.prompt.token_ids) * len(request.samples)
    return generated + described * _LOGPROB_WEIGHT
