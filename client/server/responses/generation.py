"""A response, from its request to its reply."""

import bisect
import itertools
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hotloop.client.outputs import RequestOutput
from hotloop.client.server.chat import Turn
from hotloop.client.server.conversation import Template
from hotloop.client.server.errors import ApiError
from hotloop.client.server.generation import Origin
from hotloop.client.server.requests import ResponseRequest, TextFormat, TextOptions
from hotloop.client.server.responses import inputs, replies
from hotloop.client.server.responses.items import Items
from hotloop.client.server.responses.replies import Response, StatusEvent


class ResponseGeneration(Turn):
    """A whole reply is the stream's last event, so the two cannot differ."""

    def __init__(self, origin: Origin, request: ResponseRequest, template: Template) -> None:
        super().__init__(origin, inputs.as_chat(request), template, "resp_")
        self._items = Items()
        self._cut_short: str | None = None
        label, created, model, _ = self._head
        self._begun = Response(
            id=label,
            created_at=created,
            model=model,
            instructions=request.instructions,
            max_output_tokens=request.max_output_tokens,
            temperature=self._params.temperature,
            top_p=self._params.top_p,
            text=request.text or TextOptions(TextFormat(type="text")),
            reasoning=request.reasoning,
            tools=request.tools or [],
            tool_choice=request.tool_choice or "auto",
            parallel_tool_calls=request.parallel_tool_calls is not False,
            metadata=request.metadata or {},
        )

    def _write_whole(self, outputs: list[RequestOutput]) -> Struct:
        self._write_chunks(0, outputs[0], [])
        return self._ended()

    def _write_start(self) -> list[Struct]:
        return [
            self._status("response.created", self._begun),
            self._status("response.in_progress", self._begun),
        ]

    def _write_chunks(self, position: int, output: RequestOutput, ready: list[Struct]) -> None:
        for sample in output.outputs:
            events, reason = self._read(sample)
            if logprobs := self._logprobs(sample):
                self._items.new_logprobs += logprobs.content
            for event in events:
                self._items.add(event, ready)
            if reason is not None:
                is_cut = reason in ("length", "abort") or self._parsers[sample.index].is_cut
                self._cut_short = reason if is_cut else None
                self._items.finish("incomplete" if self._cut_short else "completed", ready)

    def _write_end(self) -> list[Struct]:
        response = self._ended()
        return [self._status(f"response.{response.status}", response)]

    def _write_failure(self, error: ApiError) -> list[Struct]:
        detail = error.response().error
        told = (detail.code, detail.message, detail.param, detail)
        cause = replies.ResponseError(
            "server_error" if error.status >= 500 else "invalid_prompt", detail.message
        )
        response = replace(self._begun, status="failed", output=self._items.done, error=cause)
        return [
            replies.ErrorEvent("error", next(self._items.numbers), *told),
            self._status("response.failed", response),
        ]

    def _status(self, name: Any, response: Response) -> Struct:
        return StatusEvent(name, next(self._items.numbers), response)

    def _ended(self) -> Response:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        config = self._engine.config
        in_blocks = prompt - prompt % config.block_size if config.enable_prefix_caching else 0
        usage = replies.ResponseUsage(
            prompt,
            replies.InputTokensDetails(self._cached_tokens, in_blocks - self._cached_tokens),
            completion,
            replies.OutputTokensDetails(self._count_reasoning()),
            prompt + completion,
        )
        response = replace(self._begun, status="completed", output=self._items.done, usage=usage)
        response.weights_version = self._head[3]
        if self._cut_short:
            response.status = "incomplete"
        if self._cut_short == "length":
            response.incomplete_details = replies.IncompleteDetails()
        return response

    def _count_reasoning(self) -> int:
        """The tokens up to the end of the reasoning's text, which opens a reply that has any."""
        first = self._items.done[0]
        if not isinstance(first, replies.ReasoningItem):
            return 0
        spellings = self._engine.need_tokenizer("input").all_pieces
        pieces = [spellings[token] for token in self._requests[0].samples[0].token_ids]
        text = first.content[0].text.encode()
        whole, opener = b"".join(pieces), self._opener.encode()
        start = whole.index(opener) + len(opener) if whole.lstrip().startswith(opener) else 0
        end = max(0, whole.find(text, start)) + len(text)
        ends = list(itertools.accumulate(map(len, pieces)))
        return min(bisect.bisect_left(ends, end) + 1, len(pieces))
