"""Answers API requests with typed replies. It knows nothing of HTTP beyond status numbers."""

import contextlib
import functools
from collections.abc import AsyncIterator, Mapping

import msgspec
from msgspec import Struct

from hotloop.client.media.parts import has_images
from hotloop.client.server import fields, forms, structure, tokens
from hotloop.client.server.admission import Admission, Ledger
from hotloop.client.server.catalog import Catalog
from hotloop.client.server.chat import ChatGeneration
from hotloop.client.server.completions import TextGeneration, prompts_of
from hotloop.client.server.conversation import Template
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.generation import Generation, Origin, Stream
from hotloop.client.server.offload import INLINE_WEIGHT, Offload
from hotloop.client.server.parsing import Parser, RequestT
from hotloop.client.server.pooling import Pooling
from hotloop.client.server.pooling_messages import PoolingRequest
from hotloop.client.server.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    ModelRequest,
    ResponseRequest,
    TokenizeRequest,
)
from hotloop.client.server.responses.generation import ResponseGeneration
from hotloop.client.server.settings import Settings
from hotloop.client.server.speech import Speech
from hotloop.client.server.speech_messages import TranscriptionRequest

_SEQUENCE_BYTES = 2**20
"""Of decoded images, which count as one more sequence in the queue."""
_SEQUENCE_WEIGHT = 64
"""Building one sequence takes about as long as tokenizing this many bytes."""
_JSON_DISCOUNT = 16
"""Reading JSON, or checking token ids, is at least this many times as fast as tokenizing."""
_GRAMMAR_FIELDS = ("tools", "text", "response_format", *structure.FIELDS)


class Service:
    def __init__(
        self, engine: ServedEngine, settings: Settings, ledger: Ledger | None = None, index: int = 0
    ) -> None:
        """ledger, index: how the queue limit is shared with the services of other processes."""
        self.engine = engine
        self.admission = Admission(settings.max_num_queued_reqs, ledger, index)
        self._template = Template(
            engine,
            settings.tool_call_parser,
            settings.reasoning_parser,
            settings.default_chat_template_kwargs or {},
        )
        self.catalog = Catalog(engine, settings.served_model_name)
        engine.name_in_traces(self.catalog.names[0])
        own = engine.config.model.sampling_defaults if settings.generation_config == "auto" else {}
        self._defaults = own | (settings.override_generation_config or {})
        self._parser = Parser()
        self._offload = Offload()

    async def parse(self, body: bytes, kind: type[RequestT]) -> RequestT:
        weight = len(body) // _JSON_DISCOUNT
        return await self._offload.run(weight, lambda: self._parser.parse(body, kind))

    @contextlib.asynccontextmanager
    async def answer(
        self, request: ModelRequest, trace_headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[Struct | Stream]:
        """The reply, or its stream. Every refusal is raised on entry, and leaving ends the work."""
        name, adapter = (
            request.model or self.catalog.names[0],
            await self.catalog.find(request.model),
        )
        origin = Origin(self.engine, name, self._defaults, trace_headers, adapter)
        self.engine.check_alive()
        if isinstance(request, PoolingRequest):
            async with self._pool(origin, request) as reply:
                yield reply
            return
        if isinstance(request, GenerationRequest):
            self.engine.config.model.check_task("generate")
            await self.engine.check_available()
        count = _count_sequences(request)
        with self.admission.hold(count), fields.naming(request):
            weight = _weight(request) + count * _SEQUENCE_WEIGHT
            prepare, offload = functools.partial(self._prepare, origin, request), self._offload
            is_media = any(has_images(getattr(request, x, None)) for x in ("messages", "input"))
            prepared = await (
                offload.run_media(prepare) if is_media else offload.run(weight, prepare)
            )
            if not isinstance(prepared, Generation):
                yield prepared
                return
            more = min(prepared.media_bytes // _SEQUENCE_BYTES, self.admission.limit - count)
            with self.admission.hold(more) if more else contextlib.nullcontext():
                if prepared.streamed:
                    async with prepared.stream(self._offload) as stream:
                        yield stream
                else:
                    yield await prepared.whole(self._offload)

    async def parse_form(self, body: bytes, content_type: str, kind: type[RequestT]) -> RequestT:
        weight = len(body) // _JSON_DISCOUNT
        return await self._offload.run(weight, lambda: forms.parse(body, content_type, kind))

    @contextlib.asynccontextmanager
    async def transcribe(
        self, request: TranscriptionRequest, trace_headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[Struct | str | Stream]:
        """As `answer`."""
        await self.catalog.find(request.model)
        self.engine.config.model.check_task("transcription")
        self.engine.check_alive()
        await self.engine.check_available()
        speech = Speech(self.engine, request, trace_headers, self._offload)
        async with speech.answer(self.admission) as reply:
            yield reply

    @contextlib.asynccontextmanager
    async def _pool(self, origin: Origin, request: PoolingRequest) -> AsyncIterator[Struct]:
        pooling = Pooling(origin, request)
        await self.engine.check_available()
        count = len(pooling.rows)
        with self.admission.hold(count), fields.naming(request):
            built = await self._offload.run(pooling.size + count * _SEQUENCE_WEIGHT, pooling.build)
            yield await pooling.run(built, self._offload)

    def _prepare(self, origin: Origin, request: ModelRequest) -> Generation | Struct:
        match request:
            case ChatRequest():
                return ChatGeneration(origin, request, self._template)
            case CompletionRequest():
                return TextGeneration(origin, request)
            case ResponseRequest():
                return ResponseGeneration(origin, request, self._template)
            case TokenizeRequest():
                return tokens.tokenize(self.engine, self._template, request)
            case DetokenizeRequest():
                return tokens.detokenize(self.engine, request)
        raise TypeError(f"no route answers a {type(request).__name__}")


def _weight(request: ModelRequest) -> int:
    """What preparing it costs, in bytes of text to tokenize."""
    size = len(msgspec.json.encode(request))
    if any(getattr(request, field, None) for field in _GRAMMAR_FIELDS):
        return INLINE_WEIGHT + size  # even a short grammar can take long to check
    if isinstance(request, CompletionRequest) and not request.bad_words:
        has_text = any(isinstance(prompt, str) for prompt in prompts_of(request))
        return size if has_text else size // _JSON_DISCOUNT
    return size


def _count_sequences(request: ModelRequest) -> int:
    if isinstance(request, CompletionRequest):
        return (request.n or 1) * len(prompts_of(request))
    return (request.n or 1) if isinstance(request, ChatRequest) else 1
