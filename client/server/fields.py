"""Makes an error name the field that the caller sent, where the library's name for it differs."""

import contextlib
from collections.abc import Iterator

from hotloop.client.server import structure
from hotloop.client.server.requests import ChatRequest, ModelRequest, ResponseRequest
from hotloop.protocol.errors import InvalidRequestError

_EVERYWHERE = {"extra_args": "vllm_xargs", "lora_request": "model"}
_IN_CHAT = {"prompt": "messages", "multi_modal_data": "messages", "logprobs": "top_logprobs"}
_IN_RESPONSES = {
    "prompt": "input",
    "messages": "input",
    "multi_modal_data": "input",
    "logprobs": "top_logprobs",
    "max_tokens": "max_output_tokens",
    "response_format": "text",
    "reasoning_effort": "reasoning",
}


@contextlib.contextmanager
def naming(request: ModelRequest) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(_api_name(error.field, request), error.problem) from None


def _api_name(field: str, request: ModelRequest) -> str:
    if field.startswith("structured_outputs") or field == "grammar":
        sources = (*structure.FIELDS, "response_format", "text", "tools")
        return next((name for name in sources if getattr(request, name, None) is not None), field)
    if field in _EVERYWHERE:
        return _EVERYWHERE[field]
    if isinstance(request, ResponseRequest):
        return _IN_RESPONSES.get(field, field)
    return _IN_CHAT.get(field, field) if isinstance(request, ChatRequest) else field
