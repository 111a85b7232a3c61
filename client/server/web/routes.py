"""The table of routes, from which both the application and its OpenAPI document are made."""

from dataclasses import dataclass, replace
from typing import Any

from hotloop.client.server import pooling_messages as pooling
from hotloop.client.server import replies, requests
from hotloop.client.server import speech_messages as speech
from hotloop.client.server.admin import messages as admin
from hotloop.client.server.responses.replies import EVENTS, Response


@dataclass(frozen=True)
class Route:
    """One path, with one method."""

    name: str
    path: str
    summary: str
    response: Any
    """`str` is plain text, and any other type JSON. A tuple is any one of its types."""
    request: type[requests.ModelRequest] | None = None
    events: tuple[Any, ...] = ()
    """The types of its events, if it can stream."""
    errors: tuple[int, ...] = ()
    needs_key: bool = True
    named_events: bool = False
    """Whether each event is sent under its `type`. Otherwise the stream ends with [DONE]."""
    options: type[admin.Options] | None = None
    """What an admin route takes. Like vLLM, it documents them in the query if `in_query`."""
    in_query: bool = False
    changes: bool = False
    is_form: bool = False
    """Whether it takes a multipart form, which may ask for plain text in place of JSON."""

    @property
    def method(self) -> str:
        return "POST" if self.request or self.changes else "GET"


_POST_ERRORS = (400, 404, 413, 429, 503)


def _audio(name: str, path: str, summary: str, request: type[requests.ModelRequest]) -> Route:
    reply = speech.Transcript, speech.VerboseTranscript
    events = speech.TranscriptDelta, speech.TranscriptDone, replies.ErrorResponse
    return Route(name, path, summary, reply, request, events, _POST_ERRORS, is_form=True)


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
    *(
        Route(path[1:].replace("/", "_"), path, summary, reply, request, errors=_POST_ERRORS)
        for path, (request, reply, summary) in pooling.ROUTES.items()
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
    _audio(
        "transcribe",
        "/v1/audio/transcriptions",
        "The text of an audio file.",
        speech.TranscriptionRequest,
    ),
    _audio(
        "translate",
        "/v1/audio/translations",
        "The text of an audio file, in English.",
        speech.TranslationRequest,
    ),
    Route(
        "models",
        "/v1/models",
        "The names of the model and its adapters.",
        replies.ModelList,
        errors=(503,),
    ),
    Route("model", "/v1/models/{model}", "One name.", replies.ModelCard, errors=(404, 503)),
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
        "Fails when /health does, and while requests would be refused.",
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


def _state(name: str, summary: str, response: Any) -> Route:
    return Route(
        name, f"/{name}", summary, response, errors=(400, 503), options=admin.Options, in_query=True
    )


def _switch(
    name: str, summary: str, options: Any = admin.Options, response: Any = admin.Done
) -> Route:
    return replace(_state(name, summary, response), options=options, changes=True)


def _posted(name: str, path: str, summary: str, options: Any, response: Any = admin.Done) -> Route:
    errors = (400, 403, 404, 413, 503)
    return Route(name, path, summary, response, errors=errors, options=options, changes=True)


ADMIN_ROUTES = (
    _switch("sleep", "Give the device's memory back.", admin.SleepOptions),
    _switch("wake_up", "Take back the memory of these tags, or of all.", admin.WakeOptions),
    _state("is_sleeping", "Whether any memory is asleep.", admin.Sleeping),
    _switch("pause", "Stop generating.", admin.PauseOptions),
    _switch("resume", "Undo /pause."),
    _state("is_paused", "Whether generation is paused.", admin.Paused),
    _switch("reset_prefix_cache", "Forget every cached prefix.", admin.ResetOptions, admin.Reset),
    _switch("reset_mm_cache", "Forget the encoder's outputs."),
    _posted("load_adapter", "/v1/load_lora_adapter", "Serve an adapter.", admin.LoadAdapter),
    _posted("unload_adapter", "/v1/unload_lora_adapter", "Stop serving one.", admin.UnloadAdapter),
    _state("weights_version", "How often the weights have changed.", admin.Weights),
    _posted(
        "reload_weights",
        "/reload_weights",
        "Read the weights from a folder.",
        admin.Reload,
        admin.Weights,
    ),
    _posted(
        "init_transfer",
        "/init_weight_transfer_engine",
        "Join a trainer's process group.",
        admin.InitTransfer,
    ),
    _posted(
        "update_weights",
        "/update_weights",
        "Take tensors that the trainer broadcasts.",
        admin.UpdateWeights,
        admin.Weights,
    ),
    _switch("close_weight_transfer_engine", "Leave the trainer's process group."),
    _posted(
        "scale_elastic_ep",
        "/scale_elastic_ep",
        "Change the number of replicas that share the experts.",
        admin.Scale,
        admin.Scaled,
    ),
    _state("expert_load", "Where the experts are, and their load.", admin.Experts),
    _switch("start_profile", "Start recording what --profiler-config describes."),
    _switch("stop_profile", "Stop recording.", response=admin.Traces),
)
