"""Makes an error name the field that the caller sent, where the library's name for it differs."""

from collections.abc import Callable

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


class Renaming:
    """Not a generator: from Python 3.12, one that swaps the error leaves the request in a cycle."""

    def __init__(self, name_of: Callable[[str], str]) -> None:
        self._name_of = name_of

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidRequestError):
            raise type(error)(self._name_of(error.field), error.problem) from None


def naming(request: ModelRequest) -> Renaming:
    return Renaming(lambda field: _api_name(field, request))


def _api_name(field: str, request: ModelRequest) -> str:
    if field.startswith("structured_outputs") or field == "grammar":
        sources = (*structure.FIELDS, "response_format", "text", "tools")
        return next((name for name in sources if getattr(request, name, None) is not None), field)
    if field in _EVERYWHERE:
        return _EVERYWHERE[field]
    if isinstance(request, ResponseRequest):
        return _IN_RESPONSES.get(field, field)
    return _IN_CHAT.get(field, field) if isinstance(request, ChatRequest) else field
