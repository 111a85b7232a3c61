"""Decides, for a model and then for each request, what a reply may hold and how it is read."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from hotloop.client.grammar import grammar_of
from hotloop.client.server.assistant.grammar import ReplyGrammar
from hotloop.client.server.assistant.parser import ReplyParser
from hotloop.client.server.assistant.thinking import REASONING_PARSERS, Thinking, thinking_of
from hotloop.client.server.assistant.tools import (
    TOOL_CALL_PARSERS,
    Calls,
    read_choice,
    read_tools,
)
from hotloop.client.text import call_formats
from hotloop.client.text.chat import ChatFormat
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.grammar import StructuredOutputsParams

T = TypeVar("T")

_MOST_BARE_TOOLS = 128
"""With no opener, every tool is a candidate at once, and llguidance bounds the work of a mask."""
_PROBE = "(a question)"


@dataclass(frozen=True)
class Plan:
    structured_outputs: StructuredOutputsParams | None
    skip_special_tokens: bool | None
    """False when the parser needs a special token. None leaves it to the request."""
    thinking: Thinking | None
    calls: Calls | None

    def parser(self) -> ReplyParser:
        """A parser for one choice."""
        return ReplyParser(self.thinking, self.calls)


class Assistant:
    """What a model's template and tokenizer say about its replies. Safe on any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        pretrained = tokenizer.pretrained
        templates = chat_template or pretrained.chat_template or ""
        template = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        added = pretrained.added_tokens_decoder
        self._token_ids = {token.content: token_id for token_id, token in added.items()}
        self._special = {token.content for token in added.values() if token.special}
        self._tags = [x for x in self._token_ids.keys() - self._special if x[:1] + x[-1:] == "<>"]

        self._format = call_formats.format_of(template)
        if tool_call_parser is not None:
            named = _look_up("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS)
            self._format = self._mistral_form() if tool_call_parser == "mistral" else named
        self._thinking = thinking_of(template)
        if reasoning_parser is not None:
            self._thinking = _look_up("--reasoning-parser", reasoning_parser, REASONING_PARSERS)
        self._turn_header = _turn_header(pretrained, chat_template, self._thinking)

    def plan(
        self,
        prompt_text: str,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        structured_outputs: StructuredOutputsParams | None = None,
    ) -> Plan:
        """`tools` and `tool_choice` are as a chat completion request gives them."""
        calls = self._calls(prompt_text, tools, tool_choice, parallel_tool_calls is not False)
        if calls and structured_outputs is not None:
            if calls.required:  # no reply can be an answer, but a mistake in it is still refused
                grammar_of(structured_outputs)
            calls = _beside_schema(calls)
        thinking = self._thinking and self._thinking.after(prompt_text, self._turn_header)
        if calls or (thinking and structured_outputs is not None):
            grammar = ReplyGrammar(self._token_ids, self._tags, structured_outputs)
            structured_outputs = StructuredOutputsParams(grammar=grammar.text(thinking, calls))
        if calls and not calls.tools:
            calls = None
        markers = [thinking.opener, thinking.closer] if thinking else []
        markers += calls.format.markers if calls else ()
        skip_special_tokens = None if self._special.isdisjoint(markers) else False
        return Plan(structured_outputs, skip_special_tokens, thinking, calls)

    def _calls(self, prompt_text: str, tools: Any, choice: Any, parallel: bool) -> Calls | None:
        offered = read_tools(tools)
        mode, allowed = read_choice(choice, offered)
        if not offered or not (allowed or self._format):
            return None
        for tool in allowed:
            if tool.name not in prompt_text:
                raise InvalidRequestError(
                    "tools",
                    f"the chat template does not show the tool {tool.name!r} to the model; "
                    "start the server with a --chat-template that does",
                )
        if self._format is None and mode == "auto":
            raise InvalidRequestError(
                "tool_choice",
                "'auto' needs the model's format of tool calls, and its chat template shows no "
                "known one; use 'required' or a name, or start the server with --tool-call-parser "
                f"({', '.join(TOOL_CALL_PARSERS)})",
            )
        form = self._format or call_formats.PLAIN
        if form.bare and mode == "auto" and len(allowed) > _MOST_BARE_TOOLS:
            raise InvalidRequestError(
                "tools",
                f"has {len(allowed)} tools; with this model and tool_choice 'auto', "
                f"the limit is {_MOST_BARE_TOOLS}",
            )
        several = parallel and form.parallel and mode != "named"
        return Calls(form, allowed, mode != "auto", several, after_text=mode == "auto")

    def _mistral_form(self) -> call_formats.CallFormat:
        """One name covers both forms. The template decides, or else the vocabulary."""
        older, newer = call_formats.MISTRAL_LIST, call_formats.MISTRAL_ARGS
        if self._format is not None and self._format in (older, newer):
            return self._format
        return newer if newer.divider in self._token_ids else older


def _beside_schema(calls: Calls) -> Calls | None:
    """An answer that is held to a format has no room for calls, so a reply is one or the other."""
    if not calls.tools:
        return None
    form = calls.format
    if form.listed and not calls.required:  # a bare "[" could as well begin the answer
        form = dataclasses.replace(form, bare=False)
    return dataclasses.replace(calls, format=form, after_text=False)


def _look_up(flag: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise ConfigError(f"{flag} must be one of {', '.join(known)}, got {name!r}")
    return known[name]


def _turn_header(pretrained: Any, template: str | None, thinking: Thinking | None) -> str:
    """What the template adds to begin the assistant's turn, or "" if that cannot be told."""
    if thinking is None:
        return ""
    question = [{"role": "user", "content": _PROBE}]
    try:
        without, begun = (
            ChatFormat.of(pretrained, template, begin, False, None, None).render(question)
            for begin in (False, True)
        )
    except InvalidRequestError:
        return ""
    added = begun.removeprefix(without) if begun.startswith(without) else ""
    # Some templates have no header of their own: the end of the user's turn serves as one.
    header = added or begun.partition(_PROBE)[2]
    return header.partition(thinking.opener)[0].partition(thinking.closer)[0].strip()
