"""`AsyncLLM` with building and running apart, so that a reply starts only once it is checked."""

import asyncio
import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hotloop.client.async_llm import AsyncLLM
from hotloop.client.loop_driver import LoopDriver
from hotloop.client.options import Options
from hotloop.client.pooling.builder import PoolingBuilder
from hotloop.client.request import Request
from hotloop.client.server import limits
from hotloop.client.server.errors import ApiError, TooLongError
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.params import SamplingParams

_ALWAYS_TOKENIZED = 2**16


class ServedEngine(AsyncLLM):
    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @property
    def pooling(self) -> PoolingBuilder:
        return self._pooling

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(
                field, "needs a tokenizer, but the server runs with --skip-tokenizer-init"
            )
        return self._tokenizer

    def name_in_traces(self, name: str) -> None:
        """A frontend that attached may serve the model under a name of its own."""
        if self._session.tracer:
            self._session.tracer.model_name = name

    def check_alive(self) -> None:
        """From now on, the running loop hears of the engine's end even while it has no requests."""
        self._driver.attach()
        self._driver.poll_soon()

    @property
    def added_adapters(self) -> list[LoRARequest]:
        return self._session.status.adapters

    async def refresh(self) -> None:
        """Catch up with the changes that other clients have made to the engine."""
        await self._ask(self._session.refresh)

    async def check_ready(self, timeout: float) -> None:
        """Raise unless a request would be served now."""
        await self._check_health(timeout, serving_only=True)
        await self.check_available()

    async def check_available(self) -> None:
        """Raise if every replica would refuse a request, so that a stream is refused by status."""
        if self._unavailable():
            await self.refresh()  # another frontend may just have woken it
            if reason := self._unavailable():
                raise ApiError(503, reason, code="engine_unavailable")

    def _unavailable(self) -> str:
        reasons = [r.unavailable for r in self._session.status.replicas if r.state != "lost"]
        return reasons[0] if reasons and all(reasons) else ""

    def build(
        self,
        label: str,
        prompts: Sequence[dict[str, Any]],
        params: SamplingParams,
        tokenization: Mapping[str, Any],
        priority: int,
        trace_headers: Mapping[str, str] | None,
        adapter: LoRARequest | None,
    ) -> list[Request]:
        """Tokenize and check every prompt, and start none. Safe on any thread."""
        options = self._builder.options(params)
        _check_copies(options, len(prompts))
        truncated = tokenization["truncate_prompt_tokens"] is not None
        check_length = self.refuse_huge if truncated else self.refuse_endless
        requests = []
        for index, given in enumerate(prompts):  # in turn, so that the first mistake ends the work
            check_length(given.get("prompt", ""))
            prompt = None
            try:
                prompt = self._builder.prompt(given, tokenization)
                requests.append(
                    self._builder.request(
                        label,
                        prompt,
                        options,
                        priority,
                        trace_headers=trace_headers,
                        adapter=adapter,
                    )
                )
            except InvalidRequestError as error:
                if error.field not in ("prompt", "prompt_token_ids"):
                    raise
                length = 0 if prompt is None else len(prompt.token_ids)
                kind = TooLongError if length >= self.config.max_model_len else InvalidRequestError
                where = f" (at index {index})" if len(prompts) > 1 else ""
                raise kind("prompt", error.problem + where) from None
        return requests

    @contextlib.contextmanager
    def run(self, requests: list[Request]) -> Iterator["Run"]:
        """Start these requests. Leaving aborts those that have not finished."""
        with self._driver.event() as event:
            run = Run(requests, self._driver, event)
            try:
                self._session.submit(requests, run.notify)
                self._driver.poll_soon()
                yield run
            finally:
                self._abort(requests)

    def with_media(self, prompt: dict[str, Any]) -> list[int]:
        """A prompt's tokens, with those that its images fill."""
        return self._builder.prompt(prompt, None).token_ids.tolist()

    def refuse_huge(self, text: str) -> None:
        """The limit on a text that is tokenized in full, however little of it fits."""
        most = max(limits.MAX_TOKENIZED, 8 * self.config.max_model_len)
        if (size := len(text.encode())) > most:
            raise InvalidRequestError("prompt", f"has {size} bytes of text; the limit is {most}")

    def refuse_endless(self, text: str) -> None:
        """Megabytes take seconds to tokenize, so stop once a text's start is twice too long."""
        context = self.config.max_model_len
        length = max(_ALWAYS_TOKENIZED, 8 * context)
        while self._tokenizer is not None and 2 * length < len(text):
            (ids,) = self._tokenizer.encode([text[:length]])
            if len(ids) > 2 * context:
                raise TooLongError(
                    "prompt",
                    f"has {len(ids)} tokens in its first {length} characters alone, "
                    f"but the context (max_model_len) is {context}",
                )
            length *= 2


def _check_copies(options: Options, prompts: int) -> None:
    grammar = len(options.grammar.text) if options.grammar else 0
    allowed = 8 * len(options.for_core.allowed_token_ids or ())
    if (count := prompts * options.n) * (grammar + allowed) > limits.MAX_COPIED:
        raise InvalidRequestError(
            "grammar" if grammar > allowed else "allowed_token_ids",
            f"is too large for {count} sequences; "
            f"n times the number of prompts may be {limits.MAX_COPIED // (grammar + allowed)}",
        )


def _check(request: Request) -> None:
    if request.error is not None:
        # A copy, or its traceback would tie the request and the reply's frames into a cycle.
        raise copy.copy(request.error)


class Run:
    """Requests in progress. Nothing queues up here: a late `take` finds one output for each."""

    def __init__(self, requests: list[Request], driver: LoopDriver, event: asyncio.Event) -> None:
        self.unfinished = {request: position for position, request in enumerate(requests)}
        self.wait = functools.partial(driver.wait, event)
        """Returns when there may be something to take."""
        self._event = event
        self._due: dict[Request, None] = {}

    def notify(self, request: Request) -> None:
        self._due[request] = None
        self._event.set()

    async def begun(self) -> None:
        """Wait for the first output and leave it to be taken, unless it is an error."""
        while not self._due:
            await self.wait()
        for request in self._due:
            _check(request)
        self._event.set()

    def take(self) -> list[int]:
        """The positions of the requests that have an output due. Raises the error of any."""
        positions = []
        for request in self._due:
            _check(request)
            find = self.unfinished.pop if request.finished else self.unfinished.__getitem__
            positions.append(find(request))
        self._due.clear()
        return positions
