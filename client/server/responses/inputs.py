"""Rewrites a Responses request as the chat request that means the same."""

import reprlib
from typing import Any

from hotloop.client.server.requests import (
    ChatRequest,
    GenerationRequest,
    ResponseFormat,
    ResponseRequest,
    StreamOptions,
    ToolChoice,
)
from hotloop.protocol.errors import InvalidRequestError

_SAME_FIELDS = (
    *GenerationRequest.__struct_fields__,
    "parallel_tool_calls",
    "logprobs",
    "top_logprobs",
    "chat_template_kwargs",
    "mm_processor_kwargs",
)


def as_chat(request: ResponseRequest) -> ChatRequest:
    wanted = request.text and request.text.format
    return ChatRequest(
        **{name: getattr(request, name) for name in _SAME_FIELDS},
        messages=_messages(request),
        max_tokens=request.max_output_tokens,
        response_format=ResponseFormat(wanted.type, wanted) if wanted else None,
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        tools=[_nested("tools", tool) for tool in request.tools] if request.tools else None,
        tool_choice=_tool_choice(request.tool_choice),
        stream_options=None if request.stream_options is None else StreamOptions(),
    )


def _messages(request: ResponseRequest) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]
    for item in request.input:
        _add(item, messages)
    return messages


def _add(item: dict[str, Any], messages: list[dict[str, Any]]) -> None:
    """A turn's reasoning, text and calls are separate items here, and one message to a template."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    match item.get("type") or "message":
        case "message":
            message = {"role": _text(item, "role"), "content": _given(item, "content")}
            if last and message["role"] == "assistant" and last["content"] is None:
                last.update(message)
            else:
                messages.append(message)
        case "reasoning":
            if reasoning := _reasoning(item):
                messages.append({"role": "assistant", "content": None, "reasoning": reasoning})
        case "function_call":
            function = {"name": _text(item, "name"), "arguments": _text(item, "arguments")}
            call = {"id": _text(item, "call_id"), "type": "function", "function": function}
            if last is None:
                messages.append(last := {"role": "assistant", "content": None})
            last.setdefault("tool_calls", []).append(call)
        case "function_call_output":
            call_id = _text(item, "call_id")
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": _given(item, "output")}
            )
        case kind:
            raise InvalidRequestError(
                "input",
                f"items of type {reprlib.repr(kind)} are not supported; "
                "send message, reasoning, function_call or function_call_output items in full",
            )


def _reasoning(item: dict[str, Any]) -> str:
    if item.get("encrypted_content"):
        raise InvalidRequestError("input", "encrypted reasoning cannot be read by this server")
    parts = item.get("content") or item.get("summary") or []
    if not isinstance(parts, list):
        raise InvalidRequestError("input", f"reasoning must be a list, got {reprlib.repr(parts)}")
    return "\n".join(_text(part, "text") for part in parts)


def _given(item: dict[str, Any], key: str) -> Any:
    if key not in item:
        raise InvalidRequestError("input", f"needs {key!r} in {reprlib.repr(item)}")
    return item[key]


def _text(item: Any, key: str) -> str:
    if not isinstance(item, dict) or not isinstance(item.get(key), str):
        raise InvalidRequestError("input", f"needs text under {key!r} in {reprlib.repr(item)}")
    return item[key]


def _tool_choice(choice: ToolChoice | None) -> ToolChoice | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
        allowed = [_nested("tool_choice", tool) for tool in choice["tools"]]
        options = {"mode": choice.get("mode"), "tools": allowed}
        return {"type": "allowed_tools", "allowed_tools": options}
    return _nested("tool_choice", choice)


def _nested(field: str, tool: Any) -> dict[str, Any]:
    """Chat keeps a function's keys in an object of their own."""
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise InvalidRequestError(
            field, f"only function tools are supported, got {reprlib.repr(tool)}"
        )
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}
