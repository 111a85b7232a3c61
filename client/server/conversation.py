"""Renders the messages of a request with the server's chat template, and plans the reply."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from hotloop.client.server.assistant import Assistant, Plan
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.requests import ChatRequest, Effort, TokenizeRequest
from hotloop.client.text.chat import ChatFormat
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.grammar import StructuredOutputsParams

_COMMON_ROLES = ("system", "user", "assistant", "tool")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_ASKED_FOR = ("tools", "reasoning_effort", *_THINKING_SWITCHES)


class Template:
    """The server's one chat template. A request can set its variables, and never replace it."""

    def __init__(
        self,
        engine: ServedEngine,
        tool_call_parser: str | None,
        reasoning_parser: str | None,
        defaults: Mapping[str, Any],
    ) -> None:
        self._engine = engine
        self._defaults = dict(defaults)
        self._assistant: Assistant | None = None
        self._variables: set[str] = set()
        if (tokenizer := engine.tokenizer) is not None and tokenizer.pretrained.chat_template:
            self._assistant = Assistant(tokenizer, None, tool_call_parser, reasoning_parser)
            given = tokenizer.pretrained.chat_template
            text = "".join(given.values()) if isinstance(given, dict) else given
            self._variables = {name for name in _ASKED_FOR if _reads(text, name)}
            try:
                ChatFormat.of(tokenizer.pretrained, None, None, False, None, defaults)
            except InvalidRequestError as error:
                raise ConfigError(f"--default-chat-template-kwargs: {error.problem}") from None
        elif tool_call_parser or reasoning_parser or defaults:
            raise ConfigError(
                "--tool-call-parser, --reasoning-parser and --default-chat-template-kwargs "
                "need a tokenizer with a chat template; pass --chat-template"
            )

    def plan(
        self, request: ChatRequest, constraint: StructuredOutputsParams | None
    ) -> tuple[dict[str, Any], Plan]:
        """The prompt, and what the reply to it may hold."""
        prompt = self.render(request)
        assert self._assistant is not None
        calls = (request.tools, request.tool_choice, request.parallel_tool_calls)
        return prompt, self._assistant.plan(prompt["prompt"], *calls, constraint)

    def render(self, request: ChatRequest | TokenizeRequest) -> dict[str, Any]:
        tokenizer = self._engine.need_tokenizer("messages")
        if self._assistant is None:
            raise InvalidRequestError(
                "messages", "this model has no chat template; start the server with --chat-template"
            )
        unwanted = isinstance(request, ChatRequest) and request.tool_choice == "none"
        chat = ChatFormat.of(
            tokenizer.pretrained,
            None,
            request.add_generation_prompt,
            bool(request.continue_final_message),
            None if unwanted and "tools" not in self._variables else request.tools,
            self._defaults
            | self._for_effort(request.reasoning_effort)
            | (request.chat_template_kwargs or {}),
        )
        template = chat.arguments["chat_template"]
        messages = [_normalize(message, template) for message in request.messages or ()]
        media = self._engine.config.model.media
        modality = media.modality if media else None
        prompt = chat.prompt(messages, modality, request.mm_processor_kwargs)
        try:
            prompt["prompt"].encode()
        except UnicodeEncodeError:  # from the JSON in a call's arguments
            raise InvalidRequestError("messages", "hold a lone surrogate") from None
        return prompt

    def _for_effort(self, effort: Effort | None) -> dict[str, Any]:
        if effort is None:
            return {}
        settings: dict[str, Any] = dict.fromkeys(_THINKING_SWITCHES, effort != "none")
        settings["reasoning_effort"] = effort
        known = {name: value for name, value in settings.items() if name in self._variables}
        if not known and effort != "none":
            raise InvalidRequestError(
                "reasoning_effort", "the chat template has no switch for reasoning"
            )
        return known


def _reads(template: str, name: str) -> bool:
    """Whether a variable of this name appears inside a Jinja tag."""
    tags = re.findall(r"{[{%].*?[}%]}", template, re.DOTALL)
    return any(re.search(rf"(?<![\w.'\"]){name}\b", tag) for tag in tags)


def _normalize(message: dict[str, Any], template: str) -> dict[str, Any]:
    # SDKs send a reply back with its unused keys, and templates test for a key's presence.
    normal = {k: v for k, v in message.items() if k == "content" or v not in (None, [])}
    role = normal.get("role")
    if "function_call" in normal and "function_call" not in template:
        raise InvalidRequestError("messages", "function_call is not supported; use tool_calls")
    if role == "assistant":
        if not isinstance(normal.get("refusal", ""), str):
            raise InvalidRequestError("messages", "a refusal must be text")
        normal["content"] = normal.get("content") or normal.get("refusal")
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
