"""`LLMEngine`: add requests at any time, and collect their outputs step by step."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

from hotloop.client.frontend import Attachment, BlockingFrontend, StatLoggers
from hotloop.client.labels import Labels, as_ids
from hotloop.client.outputs import RequestOutput
from hotloop.client.pooling.params import PoolingParams
from hotloop.client.prompts import PromptType
from hotloop.client.request import Request
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.live import GetLiveState
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.params import SamplingParams

_QUIET_SECONDS = 0.25


class LLMEngine(BlockingFrontend):
    """The engine runs on between calls, so one `step` may bring several tokens for a request."""

    def __init__(
        self, engine_args: EngineArgs | Attachment, *, stat_loggers: StatLoggers = None
    ) -> None:
        super().__init__(engine_args, stat_loggers=stat_loggers)
        self._unfinished = Labels()
        self._due: dict[Request, None] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, *, stat_loggers: StatLoggers = None) -> Self:
        return cls(engine_args, stat_loggers=stat_loggers)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams | None = None,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> None:
        """Start a request. A bad one raises `InvalidRequestError` here."""
        request: Request
        common: dict[str, Any] = {
            "priority": priority,
            "arrival_time": arrival_time,
            "trace_headers": trace_headers,
            "adapter": lora_request,
        }
        if isinstance(params, PoolingParams) or (params is None and self.config.model.pooling):
            request = self._pooling.one(request_id, prompt, params, tokenization_kwargs, **common)
        else:
            tokens = self._builder.prompt(prompt, tokenization_kwargs)
            options = self._builder.options(params)
            request = self._builder.request(request_id, tokens, options, **common)
        with self._turn:
            self._session.submit([request], self._due.setdefault)
            self._unfinished.add(request)
        while self._session.is_placing:  # or it would not start until the next call
            self._wait(lambda: not self._session.is_placing)

    def step(self) -> list[RequestOutput]:
        """Wait for the engine's next step, and return an output for each request that has one due.

        A request that failed ends with an output whose `error` is set. A pooling request has one
        output, a `PoolingRequestOutput`.
        """
        heard = self._session.heard
        if self._due or not self._unfinished:
            with self._turn:
                self._session.poll()
        else:
            self._wait_for_news(heard)
        with self._turn:
            due = list(self._due)
            self._due.clear()
            for request in due:
                if request.finished:
                    self._unfinished.remove(request)
            return [request.take_output() for request in due]

    def _wait_for_news(self, heard: int) -> None:
        """Not while the engine holds its requests, since the caller may be the one to resume it."""

        def has_news() -> bool:
            return self._session.heard != heard or not self._unfinished

        while not self._wait(has_news, time.monotonic() + _QUIET_SECONDS):
            states = self._results(GetLiveState())
            heard = self._session.heard
            if self._due or any(each.paused or each.asleep for each in states):
                return

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop every request with one of these ids. They give no more outputs."""
        with self._turn:
            requests = self._unfinished.find(as_ids(request_ids))
            self._session.abort(requests)
            for request in requests:
                self._unfinished.remove(request)
                self._due.pop(request, None)

    def get_num_unfinished_requests(self) -> int:
        """How many requests have yet to give their last output."""
        return len(self._unfinished)

    def has_unfinished_requests(self) -> bool:
        return len(self._unfinished) > 0
