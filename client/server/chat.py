"""A chat completion, from its request to its reply."""

from typing import Any

from msgspec import Struct

from hotloop.client.outputs import CompletionOutput, RequestOutput
from hotloop.client.server import logprobs, structure
from hotloop.client.server.assistant import CallArguments, CallStart, Content, Event, Reasoning
from hotloop.client.server.conversation import Template
from hotloop.client.server.generation import Generation, Origin
from hotloop.client.server.replies import (
    ChatChoice,
    ChatChunk,
    ChatChunkChoice,
    ChatCompletion,
    ChatDelta,
    ChatLogprobs,
    ChatMessage,
    Function,
    ToolCall,
    ToolCallDelta,
)
from hotloop.client.server.requests import ChatRequest
from hotloop.protocol.errors import InvalidRequestError


class Turn(Generation):
    """The assistant's next turn in a conversation, whichever API it is written in."""

    def __init__(
        self, origin: Origin, request: ChatRequest, template: Template, id_prefix: str
    ) -> None:
        super().__init__(origin, request, id_prefix)
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs=true")
        self._top_count = request.top_logprobs or 0
        self._with_reasoning = request.include_reasoning is not False
        prompt, plan = template.plan(request, structure.constraint_of(request))
        self._parsers = [plan.parser() for _ in range(request.n or 1)]
        self._opener = plan.thinking.opener if plan.thinking else ""
        default_length = self._defaults.get("max_tokens")
        settings = {
            "max_tokens": request.max_completion_tokens or request.max_tokens or default_length,
            "logprobs": self._top_count if request.logprobs else None,
            "structured_outputs": plan.structured_outputs,
        }
        if plan.skip_special_tokens is not None:
            settings["skip_special_tokens"] = plan.skip_special_tokens
        self._build(request, [prompt], settings, bool(request.add_special_tokens))

    def _read(self, sample: CompletionOutput) -> tuple[list[Event], Any]:
        """What the sample's new text says, and the API's finish reason if it has ended."""
        parser = self._parsers[sample.index]
        events, reason = parser.feed(sample.text), None
        if sample.finish_reason is not None:
            last, reason = parser.finish(sample.finish_reason)
            events = events + last
        if not self._with_reasoning:
            events = [event for event in events if not isinstance(event, Reasoning)]
        return events, reason

    def _logprobs(self, sample: CompletionOutput) -> ChatLogprobs | None:
        if sample.logprobs is None:
            return None
        return logprobs.for_chat(sample.token_ids, sample.logprobs, self._top_count, self._as_ids)


class ChatGeneration(Turn):
    def __init__(self, origin: Origin, request: ChatRequest, template: Template) -> None:
        super().__init__(origin, request, template, "chatcmpl-")
        self._opened: set[int] = set()

    def _write_whole(self, outputs: list[RequestOutput]) -> Struct:
        (output,) = outputs
        reply = ChatCompletion(*self._head, list(map(self._choice, output.outputs)), self._usage())
        if self._with_ids:
            reply.prompt_token_ids = output.prompt_token_ids
        if output.prompt_logprobs is not None:
            reply.prompt_logprobs = logprobs.for_prompt(output.prompt_logprobs)
        return reply

    def _write_chunks(self, position: int, output: RequestOutput, ready: list[Struct]) -> None:
        usage = self._usage() if self._continuous_usage else None
        for sample in output.outputs:
            index = sample.index
            if index not in self._opened:
                ready.append(self._open(index, output))
            events, reason = self._read(sample)
            if not events:
                if not (reason or usage or self._with_ids or sample.logprobs):
                    continue
                events = [Content("")]
            for event in events:
                choice = ChatChunkChoice(index, _delta(event), None, None)
                ready.append(ChatChunk(*self._head, [choice], usage))
            choice.finish_reason, choice.stop_reason = reason, sample.stop_reason
            if sample.logprobs is not None:
                choice.logprobs = self._logprobs(sample)
            if self._with_ids:
                choice.token_ids = sample.token_ids

    def _write_end(self) -> list[Struct]:
        return [ChatChunk(*self._head, [], self._usage())] if self._final_usage else []

    def _choice(self, sample: CompletionOutput) -> ChatChoice:
        events, reason = self._read(sample)
        ids = sample.token_ids if self._with_ids else None
        return ChatChoice(
            sample.index, _message(events), self._logprobs(sample), reason, sample.stop_reason, ids
        )

    def _open(self, index: int, output: RequestOutput) -> ChatChunk:
        """The role has a chunk to itself: the openai SDK doubles the logprobs of a first chunk."""
        choice = ChatChunkChoice(index, ChatDelta("", "assistant"), None, None)
        prompt_ids = output.prompt_token_ids if self._with_ids and not self._opened else None
        self._opened.add(index)
        usage = self._usage() if self._continuous_usage else None
        return ChatChunk(*self._head, [choice], usage, prompt_ids)


def _delta(event: Event) -> ChatDelta:
    if isinstance(event, Content):
        return ChatDelta(event.text)
    if isinstance(event, Reasoning):
        return ChatDelta(reasoning=event.text)
    if isinstance(event, CallArguments):
        return ChatDelta(tool_calls=[ToolCallDelta(event.index, Function(event.text))])
    opening = ToolCallDelta(event.index, Function("", event.name), event.id, "function")
    return ChatDelta(tool_calls=[opening])


def _message(events: list[Event]) -> ChatMessage:
    content = "".join(event.text for event in events if isinstance(event, Content))
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append(ToolCall(event.id, Function("", event.name)))
        elif isinstance(event, CallArguments):
            calls[event.index].function.arguments += event.text
    text = None if calls and not content else content
    return ChatMessage("assistant", text, None, reasoning or None, calls or None)
