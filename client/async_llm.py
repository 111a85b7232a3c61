"""`AsyncLLM`: streams many requests at once on an event loop."""

import asyncio
import contextlib
import math
import weakref
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any, Self, Unpack

from hotloop.client.control.base import Awaiting
from hotloop.client.fleet import calls
from hotloop.client.frontend import (
    HEALTH_SECONDS,
    Attachment,
    Frontend,
    Question,
    StatLoggers,
    seconds,
)
from hotloop.client.labels import Labels, as_ids
from hotloop.client.loop_driver import LoopDriver
from hotloop.client.options import Options
from hotloop.client.outputs import RequestOutput
from hotloop.client.pooling.outputs import Pooled
from hotloop.client.pooling.params import PoolingParams
from hotloop.client.prompts import Prompt, PromptType, has_media
from hotloop.client.request import Request
from hotloop.client.speech.audio import Audio
from hotloop.client.speech.transcription import (
    TranscribeOptions,
    Transcriber,
    Transcription,
    run_streams,
)
from hotloop.client.telemetry.metrics import PREFIX, Metric
from hotloop.protocol import extend
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.messages import CallResult, GetMetrics, Operation
from hotloop.protocol.params import SamplingParams


class AsyncLLM(Frontend, Awaiting):
    """Building one blocks until the engine is ready, and needs no running loop."""

    def __init__(
        self, engine_args: EngineArgs | Attachment, *, stat_loggers: StatLoggers = None
    ) -> None:
        super().__init__(engine_args, stat_loggers=stat_loggers)
        self._streaming = Labels()
        self._checking: dict[str, set[object]] = {}
        """By id, the requests whose grammars are being checked, unless they have been aborted."""
        self._driver = LoopDriver(self._session)
        self._close_driver = weakref.finalize(self, self._driver.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, *, stat_loggers: StatLoggers = None) -> Self:
        return cls(engine_args, stat_loggers=stat_loggers)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Stream one request. Cancelling or closing the generator aborts it.

        Nothing queues up for a slow reader: each output covers all that came since the last.
        """
        tokens, options, aborted = await self._read(
            prompt, tokenization_kwargs, sampling_params, request_id
        )
        request = self._builder.request(
            request_id, tokens, options, priority, trace_headers=trace_headers, adapter=lora_request
        )
        with self._submitted(request) as due:
            if aborted:
                self._abort([request])
            while True:
                await self._driver.wait(due)
                if request.finished:
                    break
                self._session.check_alive()
                yield request.take_output()
        if request.error is not None:
            raise request.error
        yield request.take_output()

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[Pooled, None]:
        """Like `generate`, for a pooling model. Its one output is empty if it was aborted."""
        common = {"priority": priority, "trace_headers": trace_headers, "adapter": lora_request}
        request = self._pooling.one(
            request_id, prompt, pooling_params, tokenization_kwargs, **common
        )
        with self._submitted(request) as due:
            while not request.finished:
                await self._driver.wait(due)
        if request.error is not None:
            raise request.error
        yield request.take_output()

    async def transcribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcription:
        """As `LLM.transcribe`. Cancelling aborts it."""
        job = await asyncio.to_thread(Transcriber, self.config, self._tokenizer, audio, options)
        return await run_streams(job, self.generate)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End every stream with one of these ids, with `finish_reason="abort"`."""
        ids = as_ids(request_id)
        for id_ in ids:
            self._checking.pop(id_, None)
        if requests := self._streaming.find(ids):
            self._driver.attach()
            self._abort(requests)

    async def check_health(self, timeout: float = HEALTH_SECONDS) -> None:
        """Raises within `timeout` seconds if a core is frozen, stuck or gone, but not if busy."""
        await self._check_health(seconds(timeout), serving_only=False)

    async def _check_health(self, timeout: float, serving_only: bool) -> None:
        try:
            async with asyncio.timeout(timeout):
                check = self._session.check_health
                await self._ask(lambda on_done: check(timeout, on_done, serving_only))
        except TimeoutError:
            raise calls.unanswered(timeout) from None

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.config.model.tasks

    async def get_metrics(self, prefix: str = PREFIX) -> list[Metric]:
        """What `/metrics` shows: each running replica's figures, for all of its clients."""
        return self._name(await self._call_each(GetMetrics(), waits=False), prefix)

    def shutdown(self) -> None:
        super().shutdown()
        self._close_driver()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.shutdown()

    async def _read(
        self, prompt: Any, tokenization: Any, params: SamplingParams | None, id_: str
    ) -> tuple[Prompt, Options, bool]:
        """The checked prompt and params, and whether the request was aborted in the meantime."""

        def read() -> tuple[Prompt, Options]:
            return self._builder.prompt(prompt, tokenization), self._builder.options(params)

        if getattr(params, "structured_outputs", None) is None and not has_media(prompt):
            return *read(), False
        namesakes = self._checking.setdefault(label := str(id_), set())
        namesakes.add(key := object())
        try:  # a new grammar or an image takes long enough to delay other streams
            return *await asyncio.to_thread(read), self._checking.get(label) is not namesakes
        finally:
            namesakes.remove(key)
            if not namesakes and self._checking.get(label) is namesakes:
                del self._checking[label]

    @contextlib.contextmanager
    def _submitted(self, request: Request) -> Iterator[asyncio.Event]:
        """Yields the event that is set when an output is due. Leaving early aborts the request."""
        with self._driver.event() as due:
            self._streaming.add(request)
            try:
                self._session.submit([request], lambda _: due.set())
                self._driver.poll_soon()
                yield due
            finally:
                self._streaming.remove(request)
                self._abort([request])

    def _abort(self, requests: list[Request]) -> None:
        if running := [request for request in requests if not request.finished]:
            self._session.abort(running)
            self._driver.poll_soon()

    async def _results(self, operation: Operation) -> list[Any]:
        seconds = extend.timeout_of(operation)
        try:
            async with asyncio.timeout(None if seconds == math.inf else seconds) as limit:
                return list((await self._call_each(operation)).values())
        except TimeoutError as error:
            raise (extend.timed_out(operation) if limit.expired() else error) from None

    async def _call_each(self, operation: Operation, waits: bool = True) -> dict[int, CallResult]:
        """The result from each replica. Unless it `waits`, it leaves out those that are down."""
        return await self._ask(lambda on_done: self._session.call(operation, on_done, waits))

    async def _ask(self, start: Question) -> dict[int, CallResult]:
        answers: list[calls.Replies] = []
        with self._driver.event() as answered:

            def on_done(replies: calls.Replies) -> None:
                answers.append(replies)
                answered.set()

            start(on_done)
            self._driver.poll_soon()
            while not answers:
                await self._driver.wait(answered)
        return calls.results_of(answers[0])
