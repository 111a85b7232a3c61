"""The table of routes, from which both the application and its OpenAPI document are made."""

from dataclasses import dataclass
from typing import Any

from hotloop.client.server import replies, requests
from hotloop.client.server.responses.replies import EVENTS, Response


@dataclass(frozen=True)
class Route:
    """A POST if it takes a request, and otherwise a GET."""

    name: str
    path: str
    summary: str
    response: Any
    """`str` is plain text, and any other type JSON."""
    request: type[requests.ModelRequest] | None = None
    events: tuple[Any, ...] = ()
    """The types of its events, if it can stream."""
    errors: tuple[int, ...] = ()
    needs_key: bool = True
    named_events: bool = False
    """Whether each event is sent under its `type`. Otherwise the stream ends with [DONE]."""


_POST_ERRORS = (400, 404, 413, 429, 503)

ROUTES = (
    Route(
        "chat",
        "/v1/chat/completions",
        "Reply to a conversation.",
        replies.ChatCompletion,
        requests.ChatRequest,
        (replies.ChatChunk, replies.ErrorResponse),
        _POST_ERRORS,
    ),
    Route(
        "complete",
        "/v1/completions",
        "Continue one or more prompts.",
        replies.Completion,
        requests.CompletionRequest,
        (replies.Completion, replies.ErrorResponse),
        _POST_ERRORS,
    ),
    Route(
        "respond",
        "/v1/responses",
        "Reply to a conversation, in the form of the Responses API. Nothing is stored.",
        Response,
        requests.ResponseRequest,
        EVENTS,
        _POST_ERRORS,
        named_events=True,
    ),
    Route(
        "tokenize",
        "/tokenize",
        "The token ids of a prompt or a conversation.",
        replies.Tokenized,
        requests.TokenizeRequest,
        errors=_POST_ERRORS,
    ),
    Route(
        "detokenize",
        "/detokenize",
        "The text of token ids.",
        replies.Detokenized,
        requests.DetokenizeRequest,
        errors=_POST_ERRORS,
    ),
    Route("models", "/v1/models", "The names of the model.", replies.ModelList),
    Route("model", "/v1/models/{model}", "One name.", replies.ModelCard, errors=(404,)),
    Route(
        "health",
        "/health",
        "Fails if the engine is frozen, restarting or dead.",
        replies.Status,
        errors=(503,),
        needs_key=False,
    ),
    Route(
        "ready",
        "/ready",
        "Fails when /health does, and while the server shuts down.",
        replies.Status,
        errors=(503,),
        needs_key=False,
    ),
    Route(
        "metrics",
        "/metrics",
        "The engine's metrics, in Prometheus's text format.",
        str,
        errors=(503,),
        needs_key=False,
    ),
    Route("version", "/version", "Hotloop's version.", replies.Version),
    Route("openapi", "/openapi.json", "This document.", dict[str, Any]),
)
