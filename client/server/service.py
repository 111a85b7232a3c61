"""Answers API requests with typed replies. It knows nothing of HTTP beyond status numbers."""

import contextlib
import reprlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence

import msgspec
from msgspec import Struct

from hotloop.client.server import tokens
from hotloop.client.server.admission import Admission
from hotloop.client.server.chat import ChatGeneration
from hotloop.client.server.completions import TextGeneration, prompts_of
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.errors import ApiError
from hotloop.client.server.generation import Generation
from hotloop.client.server.offload import Offload
from hotloop.client.server.parsing import Parser, RequestT
from hotloop.client.server.replies import ModelCard, ModelList
from hotloop.client.server.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    ModelRequest,
    TokenizeRequest,
)

Stream = AsyncGenerator[list[Struct], None]

_SEQUENCE_WEIGHT = 64
"""Building one sequence takes about as long as tokenizing this many bytes."""


class Service:
    def __init__(self, engine: ServedEngine, names: Sequence[str], max_sequences: int) -> None:
        self.engine = engine
        self.admission = Admission(max_sequences)
        self._names = list(names)
        self._created = int(time.time())
        self._parser = Parser()
        self._offload = Offload()

    async def parse(self, body: bytes, kind: type[RequestT]) -> RequestT:
        return await self._offload.run(len(body), lambda: self._parser.parse(body, kind))

    @contextlib.asynccontextmanager
    async def answer(self, request: ModelRequest) -> AsyncIterator[Struct | Stream]:
        """The reply, or its stream. Every refusal is raised on entry, and leaving ends the work."""
        model = self.model(request.model).id
        self.engine.check_alive()
        count = _count_sequences(request)
        with self.admission.hold(count):
            weight = len(msgspec.json.encode(request)) + count * _SEQUENCE_WEIGHT
            prepared = await self._offload.run(weight, self._preparer(request, model))
            if not isinstance(prepared, Generation):
                yield prepared
            elif prepared.streamed:
                async with contextlib.aclosing(prepared.chunks()) as stream:
                    yield stream
            else:
                yield await prepared.whole(self._offload)

    def models(self) -> ModelList:
        return ModelList([self.model(name) for name in self._names])

    def model(self, name: str | None) -> ModelCard:
        if name and name not in self._names:
            raise ApiError(
                404,
                f"the model {reprlib.repr(name)} is not served here; use {self._names[0]!r}",
                param="model",
                code="model_not_found",
            )
        config = self.engine.config
        name = name or self._names[0]
        return ModelCard(name, self._created, "hotloop", config.model.name, config.max_model_len)

    def _preparer(self, request: ModelRequest, model: str) -> Callable[[], Generation | Struct]:
        match request:
            case ChatRequest():
                return lambda: ChatGeneration(self.engine, request, model)
            case CompletionRequest():
                return lambda: TextGeneration(self.engine, request, model)
            case TokenizeRequest():
                return lambda: tokens.tokenize(self.engine, request)
            case DetokenizeRequest():
                return lambda: tokens.detokenize(self.engine, request)
        raise TypeError(f"no route answers a {type(request).__name__}")


def _count_sequences(request: ModelRequest) -> int:
    if isinstance(request, CompletionRequest):
        return (request.n or 1) * len(prompts_of(request))
    return (request.n or 1) if isinstance(request, ChatRequest) else 1
