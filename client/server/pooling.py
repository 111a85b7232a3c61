"""Embeddings, classes, scores and rankings, from their requests to their replies."""

import base64
import time
import uuid
from collections.abc import Sequence
from typing import Any, cast

from msgspec import Struct

from hotloop.client.pooling.builder import Given
from hotloop.client.pooling.outputs import Pooled
from hotloop.client.pooling.params import PoolingParams, Recipe
from hotloop.client.pooling.scoring import Scoring
from hotloop.client.request import Request
from hotloop.client.server import limits
from hotloop.client.server import pooling_messages as api
from hotloop.client.server.errors import ApiError, TooLongError
from hotloop.client.server.generation import Origin
from hotloop.client.server.offload import Offload
from hotloop.client.server.replies import PromptTokensDetails, Usage
from hotloop.protocol.errors import InvalidRequestError

_PARAMS = ("dimensions", "use_activation", "normalize", "truncate_prompt_tokens", "prompt_name")
_OF_PROMPT = ("prompt", "prompt_token_ids")
_BYTE_ORDERS = {"big": ">", "native": "="}
_NUMBERS_A_BYTE = 8
"""Writing this many numbers takes about as long as tokenizing one byte."""


class Pooling:
    """One reply. Making it is cheap, and `build` does the checking that is not."""

    def __init__(self, origin: Origin, request: api.PoolingRequest) -> None:
        self._origin, self._request, self._model = origin, request, origin.engine.config.model
        self._scoring = None
        if isinstance(request, api.ScoreRequest | api.RerankRequest):
            task, (first, queries), (self._field, documents) = "score", *_sides(request)
            if "" in queries:
                raise InvalidRequestError(first, "is empty; it needs some text")
            self._query_field = first
            self._scoring = Scoring(queries, documents, self._model, first)
            self.rows = self._scoring.rows
        else:
            assert isinstance(request, api.EmbeddingRequest | api.ClassifyRequest)
            task = "embed" if isinstance(request, api.EmbeddingRequest) else "classify"
            self._field, self.rows = "input", _inputs(request.input)
        given: dict[str, Any] = {name: getattr(request, name, None) for name in _PARAMS}
        recipes = [Recipe.of(PoolingParams(**given), task, self._model)] * len(self.rows)
        self._recipes = self._scoring.by_side(recipes) if self._scoring else recipes
        if isinstance(request, api.EmbeddingRequest) and request.encoding_format != "base64":
            for name, plain in (("embed_dtype", "float32"), ("endianness", "native")):
                if getattr(request, name) not in (None, plain):
                    raise InvalidRequestError(name, "needs encoding_format='base64'")
        self._label = f"{task}-{request.request_id or uuid.uuid4().hex}"
        self.size = sum(len(part) for row in self.rows for part in row)
        """In characters and token ids."""
        if self.size > limits.MAX_BODY_BYTES:
            problem = f"has {self.size} characters, with the query counted for each of them"
            raise InvalidRequestError(
                self._field, f"{problem}; the limit is {limits.MAX_BODY_BYTES}"
            )

    def build(self) -> list[Request]:
        """Tokenize and check every row, and start none. Safe on any thread."""
        # Much text goes a row at a time, to bound memory and to stop at the first mistake.
        step = len(self.rows) if self.size <= limits.MAX_TOKENIZED else 1
        requests: list[Request] = []
        try:
            for start in range(0, len(self.rows), step):
                self._add(self.rows[start : start + step], requests)
        except InvalidRequestError as error:
            if error.field not in _OF_PROMPT:
                raise
            raise type(error)(self._field, error.problem) from None
        return requests

    async def run(self, requests: list[Request], offload: Offload) -> Struct:
        """Cancelling aborts the work."""
        with self._origin.engine.run(requests) as run:
            while run.unfinished:
                await run.wait()
                run.take()
        assert self._model.pooling is not None
        weight = len(requests) * (self._model.pooling.width // _NUMBERS_A_BYTE + _NUMBERS_A_BYTE)
        return await offload.run(weight, lambda: self._write(requests))

    def _add(self, rows: list[Given], requests: list[Request]) -> None:
        origin, request, engine = self._origin, self._request, self._origin.engine
        recipes = self._recipes[len(requests) : len(requests) + len(rows)]
        check_length = engine.refuse_huge if recipes[0].keep else engine.refuse_endless
        for text in {part for row in rows for part in row if isinstance(part, str)}:
            check_length(text)
        prompts = [tuple(map(self._prompt, row)) for row in rows]
        # True is the default, and like it adds nothing to token ids.
        tokenization = {"add_special_tokens": False} if request.add_special_tokens is False else {}
        options = {"trace_headers": origin.trace_headers, "adapter": origin.adapter}
        for read in engine.pooling.read(prompts, recipes, tokenization):
            kind: type[InvalidRequestError] = InvalidRequestError
            try:
                if isinstance(read, InvalidRequestError):
                    raise read
                if len(read.prompt.token_ids) > engine.config.max_model_len:
                    kind = TooLongError
                priority = request.priority or 0
                requests.append(
                    engine.pooling.request(self._label, read, priority=priority, **options)
                )
            except InvalidRequestError as error:
                if error.field not in _OF_PROMPT:
                    raise
                field, index = self._place(len(requests))
                where = f" (at index {index})" if len(self.rows) > 1 else ""
                raise kind(field, error.problem + where) from None

    def _place(self, row: int) -> tuple[str, int]:
        """Where in the request a row came from. An embedding model reads the queries first."""
        queries = self._scoring.query_rows if self._scoring else 0
        return (self._query_field, row) if row < queries else (self._field, row - queries)

    def _prompt(self, part: Any) -> dict[str, Any]:
        key = "prompt" if isinstance(part, str) else "prompt_token_ids"
        return {key: part, "cache_salt": self._request.cache_salt}

    def _write(self, requests: list[Request]) -> Struct:
        outputs = [cast(Pooled, each.take_output()) for each in requests]
        if not all(output.outputs.data.size for output in outputs):
            raise ApiError(503, "the engine aborted this request", code="engine_unavailable")
        request, tokens = self._request, sum(len(each.prompt_token_ids) for each in outputs)
        cached = PromptTokensDetails(sum(output.num_cached_tokens for output in outputs))
        version = max(output.weights_version for output in outputs)
        usage = Usage(tokens, 0, tokens, cached)
        head = (self._label, int(time.time()), self._origin.model, version, usage)
        results = self._scoring.scores(outputs) if self._scoring else outputs
        arrays = list(enumerate(result.outputs.data for result in results))
        if isinstance(request, api.EmbeddingRequest):
            return api.Embeddings(
                *head, [api.Embedding(i, _encoded(x, request)) for i, x in arrays]
            )
        if isinstance(request, api.RerankRequest):
            return api.Ranking(*head, _ranked([x.item() for _, x in arrays], request))
        if isinstance(request, api.ScoreRequest):
            return api.Scores(*head, [api.Score(i, x.item()) for i, x in arrays])
        assert self._model.pooling is not None
        labels = self._model.pooling.labels
        classes = [api.Classification(i, labels[x.argmax()], x.tolist(), len(x)) for i, x in arrays]
        return api.Classifications(*head, classes)


def _inputs(given: str | list[Any]) -> list[Given]:
    prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(prompts) > limits.MAX_PROMPTS:
        problem = f"has {len(prompts)} entries; the limit is {limits.MAX_PROMPTS}"
        raise InvalidRequestError("input", problem)
    if any(isinstance(prompt, int) for prompt in prompts):
        raise InvalidRequestError("input", "mixes lone token ids with texts or lists of ids")
    return [(prompt,) for prompt in prompts]


def _sides(request: api.ScoreRequest | api.RerankRequest) -> list[tuple[str, list[str]]]:
    """The queries and the documents, each with the name of the field that it came in."""
    if isinstance(request, api.RerankRequest):
        return [("query", [request.query]), ("documents", request.documents)]
    sides = []
    for names in (("text_1", "queries"), ("text_2", "documents")):
        given = [name for name in names if getattr(request, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(names[0], f"give either {names[0]} or {names[1]}")
        texts = getattr(request, given[0])
        sides.append((given[0], [texts] if isinstance(texts, str) else texts))
    return sides


def _encoded(vector: Any, request: api.EmbeddingRequest) -> list[float] | str:
    if request.encoding_format != "base64":
        return vector.tolist()
    order = _BYTE_ORDERS.get(request.endianness or "", "<")
    kind = "f2" if request.embed_dtype == "float16" else "f4"
    return base64.b64encode(vector.astype(order + kind).tobytes()).decode()


def _ranked(scores: Sequence[float], request: api.RerankRequest) -> list[api.Ranked]:
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
    is_bare = request.return_documents is False
    return [
        api.Ranked(i, scores[i], None if is_bare else api.Document(request.documents[i]))
        for i in best
    ]
