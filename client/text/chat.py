"""Renders a conversation to text with a chat template."""

import inspect
import itertools
import json
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.client.media import parts
from hotloop.client.text.call_formats import PLAIN, format_of
from hotloop.protocol.errors import InvalidRequestError

Conversation = Sequence[Mapping[str, Any]]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def read_template(template: str | os.PathLike[str]) -> str:
    """The text of a template that was given as text or as a file."""
    if not isinstance(template, str | os.PathLike):
        raise InvalidRequestError("chat_template", f"must be text or a path, got {template!r}")
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    try:
        return Path(os.path.expanduser(template)).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise InvalidRequestError(
            "chat_template", f"is neither Jinja text nor a readable file: {error}"
        ) from None


@dataclass(frozen=True)
class ChatFormat:
    """A template with its arguments, checked once for any number of conversations."""

    tokenizer: Any
    arguments: dict[str, Any]

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        chat_template: str | os.PathLike[str] | None,
        add_generation_prompt: bool | None,
        continue_final_message: bool,
        tools: list[Any] | None,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> "ChatFormat":
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "continue_final_message", "cannot be combined with add_generation_prompt=True"
            )
        arguments = {
            "chat_template": _choose_template(tokenizer, chat_template, tools),
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools or None,
        }
        return cls(tokenizer, arguments | _template_variables(tokenizer, chat_template_kwargs))

    def prompt(
        self, messages: Conversation, modality: str | None, mm_processor_kwargs: Any = None
    ) -> dict[str, Any]:
        """The text and its images, as `generate` takes them. modality: what the model reads."""
        images: list[Any] = []
        takes_parts = modality == "image" and "image" in self.arguments["chat_template"]
        if modality == "image" and not takes_parts and parts.has_images(messages):
            raise InvalidRequestError("messages", "hold an image, but the chat template reads none")
        prompt: dict[str, Any] = {"prompt": self.render(messages, images if takes_parts else None)}
        if images:
            prompt["multi_modal_data"] = {"image": images}
        if mm_processor_kwargs is not None:
            prompt["mm_processor_kwargs"] = mm_processor_kwargs
        return prompt

    def render(self, messages: Conversation, images: list[Any] | None = None) -> str:
        """With `images`, which collects them, the template gets every content as parts."""
        if not isinstance(messages, list | tuple) or not messages:
            raise _bad_messages("must be a non-empty list of messages", messages)
        conversation = [_normalize(message, images) for message in messages]
        if any(message.get("tool_calls") or "tool_call_id" in message for message in conversation):
            _fit_calls(conversation, self.arguments["chat_template"])
        try:
            return self.tokenizer.apply_chat_template(
                conversation, tokenize=False, **self.arguments
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                "messages", f"the chat template failed: {type(error).__name__}: {error}"
            ) from error


def _choose_template(
    tokenizer: Any, given: str | os.PathLike[str] | None, tools: list[Any] | None
) -> str:
    text = None if given is None else read_template(given)
    try:
        template = tokenizer.get_chat_template(text, tools or None)
    except ValueError:
        raise InvalidRequestError(
            "chat_template", "this model has none; pass one as Jinja text or as a file"
        ) from None
    if tools and "tools" not in template:
        raise InvalidRequestError(
            "tools", "the chat template does not use tools, so the model would never see them"
        )
    return template


def _template_variables(tokenizer: Any, variables: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(variables, Mapping | None):
        raise InvalidRequestError("chat_template_kwargs", f"must be a dict, got {variables!r}")
    # transformers would take these as its own options, and the template would not get them.
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
    for name in variables or ():
        if name in reserved:
            raise InvalidRequestError(
                "chat_template_kwargs", f"{name!r} is not available as a template variable"
            )
    return dict(variables or {})


def _normalize(message: Any, images: list[Any] | None) -> dict[str, Any]:
    """Templates expect plain text as content, and a tool call's arguments as a dict."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _bad_messages("each must be a dict with a 'role'", message)
    if "content" not in message and not message.get("tool_calls"):
        raise _bad_messages("each needs 'content' or 'tool_calls'", message)
    content = message.get("content")
    content = _text_of(content) if images is None else _parts_of(content, images)
    normal = {**message, "content": content}
    if isinstance(reasoning := message.get("reasoning"), str):
        normal.setdefault("reasoning_content", reasoning)  # the name that templates read
    if calls := message.get("tool_calls"):
        try:
            normal["tool_calls"] = [_parse_arguments(call) for call in calls]
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise _bad_messages("tool calls must be dicts with JSON arguments", calls) from None
    return normal


def _fit_calls(conversation: list[dict[str, Any]], template: str) -> None:
    """Give earlier calls ids that the template accepts, or make them text if it skips them."""
    form = format_of(template) or PLAIN
    for message in conversation:
        if isinstance(answered := message.get("tool_call_id"), str):
            message["tool_call_id"] = form.fit_id(answered)
        if not (calls := message.get("tool_calls")):
            continue
        if "tool_calls" in template:
            message["tool_calls"] = [
                {**call, "id": form.fit_id(call["id"])} if isinstance(call.get("id"), str) else call
                for call in calls
            ]
            continue
        try:
            text = form.write(call.get("function", call) for call in calls)
        except (KeyError, TypeError, ValueError):
            raise _bad_messages("each tool call needs a name and JSON arguments", calls) from None
        is_text = isinstance(message["content"], str)
        message["content"] += text if is_text else [{"type": "text", "text": text}]


def _parts_of(content: Any, images: list[Any]) -> list[dict[str, str]]:
    """Some of the templates that know images drop a content that is plain text."""
    found = []
    given = content if isinstance(content, list | tuple) and content else [_text_of(content)]
    for is_image, run in itertools.groupby(given, parts.is_image):
        if not is_image:
            found.append({"type": "text", "text": _text_of(list(run))})
            continue
        for part in run:
            images.append(parts.image_of(part))
            found.append({"type": "image"})
    return found


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise _bad_messages("content must be text or a list of parts", content)
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    text = part
    if isinstance(part, Mapping) and (kind := part.get("type")) in _TEXT_PARTS:
        text = part.get("refusal" if kind == "refusal" else "text")
    if parts.is_image(part):
        raise _bad_messages("this model reads no images, so only text parts are supported", part)
    if not isinstance(text, str):
        raise _bad_messages("only text and image parts are supported", part)
    return text


def _parse_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call.get("function", {})
    if not isinstance(arguments := function.get("arguments"), str):
        return call
    return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}


def _bad_messages(problem: str, value: object) -> InvalidRequestError:
    return InvalidRequestError("messages", f"{problem}, got {reprlib.repr(value)}")
