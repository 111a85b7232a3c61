"""A chat completion, from its request to its reply."""

from collections.abc import Callable

from msgspec import Struct

from hotloop.client.outputs import CompletionOutput, RequestOutput
from hotloop.client.server import conversation, logprobs
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.generation import Generation
from hotloop.client.server.replies import (
    ChatChoice,
    ChatChunk,
    ChatChunkChoice,
    ChatCompletion,
    ChatDelta,
    ChatLogprobs,
    ChatMessage,
)
from hotloop.client.server.requests import ChatRequest
from hotloop.protocol.errors import InvalidRequestError

_API_NAMES = {"prompt": "messages", "logprobs": "top_logprobs"}


class ChatGeneration(Generation):
    def __init__(self, engine: ServedEngine, request: ChatRequest, model: str) -> None:
        super().__init__(engine, request, model, "chatcmpl")
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs=true")
        self._top_count = request.top_logprobs or 0
        self._opened: set[int] = set()
        default_length = engine.config.model.sampling_defaults.get("max_tokens")
        settings = {
            "max_tokens": request.max_completion_tokens or request.max_tokens or default_length,
            "logprobs": self._top_count if request.logprobs else None,
        }
        text = conversation.render(request, engine.need_tokenizer("messages"))
        try:
            self._build(request, [{"prompt": text}], settings, bool(request.add_special_tokens))
        except InvalidRequestError as error:
            field = _API_NAMES.get(error.field, error.field)
            raise InvalidRequestError(field, error.problem) from None

    def _write_whole(self, outputs: list[RequestOutput]) -> Struct:
        (output,) = outputs
        choices = [
            ChatChoice(
                sample.index,
                ChatMessage("assistant", sample.text),
                self._logprobs(sample),
                sample.finish_reason,
                sample.stop_reason,
                sample.token_ids if self._with_ids else None,
            )
            for sample in output.outputs
        ]
        reply = ChatCompletion(*self._head, choices, self._usage())
        if self._with_ids:
            reply.prompt_token_ids = output.prompt_token_ids
        if output.prompt_logprobs is not None:
            reply.prompt_logprobs = logprobs.for_prompt(output.prompt_logprobs)
        return reply

    def _write_chunks(
        self, position: int, output: RequestOutput, emit: Callable[[Struct], None]
    ) -> None:
        for sample in output.outputs:
            if sample.index not in self._opened:
                emit(self._open(sample.index, output))
            choice = ChatChunkChoice(
                sample.index,
                ChatDelta(sample.text),
                self._logprobs(sample),
                sample.finish_reason,
                sample.stop_reason,
                sample.token_ids if self._with_ids else None,
            )
            emit(ChatChunk(*self._head, [choice], self._running_usage()))

    def _write_usage(self) -> Struct:
        return ChatChunk(*self._head, [], self._usage())

    def _open(self, index: int, output: RequestOutput) -> ChatChunk:
        """The role has a chunk to itself: the openai SDK doubles the logprobs of a first chunk."""
        choice = ChatChunkChoice(index, ChatDelta("", "assistant"), None, None)
        prompt_ids = output.prompt_token_ids if self._with_ids and not self._opened else None
        self._opened.add(index)
        return ChatChunk(*self._head, [choice], self._running_usage(), prompt_ids)

    def _logprobs(self, sample: CompletionOutput) -> ChatLogprobs | None:
        if sample.logprobs is None:
            return None
        return logprobs.for_chat(sample.token_ids, sample.logprobs, self._top_count, self._as_ids)
