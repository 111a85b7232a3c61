"""Renders the messages of a request with the server's chat template."""

import reprlib
from typing import Any

from hotloop.client.server.requests import ChatRequest, TokenizeRequest
from hotloop.client.text.chat import ChatFormat
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.errors import InvalidRequestError

_COMMON_ROLES = ("system", "user", "assistant", "tool")


def render(request: ChatRequest | TokenizeRequest, tokenizer: Tokenizer) -> str:
    if not tokenizer.pretrained.chat_template:
        raise InvalidRequestError(
            "messages", "this model has no chat template; start the server with --chat-template"
        )
    chat = ChatFormat.of(
        tokenizer.pretrained,
        None,
        request.add_generation_prompt,
        bool(request.continue_final_message),
        None,
        request.chat_template_kwargs,
    )
    template = chat.arguments["chat_template"]
    return chat.render([_normalize(message, template) for message in request.messages or ()])


def _normalize(message: dict[str, Any], template: str) -> dict[str, Any]:
    # SDKs send a reply back with its unused keys, and templates test for a key's presence.
    normal = {k: v for k, v in message.items() if k == "content" or v not in (None, [])}
    role = normal.get("role")
    if not isinstance(role, str) or role in _COMMON_ROLES:
        return normal
    if f"'{role}'" in template or f'"{role}"' in template:
        return normal
    if role == "developer":
        return normal | {"role": "system"}
    # Many templates skip a message whose role they do not know.
    raise InvalidRequestError(
        "messages", f"the chat template does not know the role {reprlib.repr(role)}"
    )
