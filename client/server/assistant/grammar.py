"""Writes the grammar of a whole reply: its reasoning, then its calls or its answer.

A marker may be one token or several. The parser sees only text, so where a model could spell out a
marker that has a token of its own, the grammar gives both the same meaning.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from hotloop.client.grammar import as_lark, json_rule
from hotloop.client.server.assistant.thinking import Thinking
from hotloop.client.server.assistant.tools import Calls, Tool
from hotloop.client.text.call_formats import CallFormat, Pattern
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.grammar import StructuredOutputsParams

_TERMINALS = r"""
TEXT: /(?s:.+)/
ANY: /(?s:.*)/
WS: /[ \t\r\n]{1,24}/
PAD: WS?
ANY_PAD: /[ \t\r\n]*/
"""


class ReplyGrammar:
    """Each method returns a Lark expression, and adds the definitions that it refers to."""

    def __init__(
        self,
        token_ids: Mapping[str, int],
        tags: Iterable[str],
        answer: StructuredOutputsParams | None,
    ) -> None:
        """tags: the added tokens that are not special, but that llguidance takes for such."""
        self._token_ids, self._tags = token_ids, tags
        self._answer = answer
        self._json_answer = answer is not None and (answer.json is not None or answer.json_object)
        self._is_terminal = answer is not None and bool(answer.regex or answer.choice)
        self._definitions = [_TERMINALS]

    def text(self, thinking: Thinking | None, calls: Calls | None) -> str:
        body = self._body(calls)
        reasoning = "" if thinking is None else self._reasoning(thinking, calls)
        return "\n".join([f"start: {reasoning} ({body})", *self._definitions])

    def _reasoning(self, thinking: Thinking, calls: Calls | None) -> str:
        free = self._answer is None and calls is not None and not calls.required
        rest = self._through([thinking.closer], "TEXT?", "ANY")
        mentioned = {*self._tags, *(calls.format.markers if calls else ())} - {thinking.closer}
        if ids := sorted(self._token_ids[tag] for tag in mentioned if tag in self._token_ids):
            rest = f"(TEXT? <[{','.join(map(str, ids))}]>)* {rest}"
        if thinking.gap and not free:
            # The parser drops the gap. If optional, an answer's own newlines could pass for it.
            exact = self._answer is not None and not self._json_answer
            rest += f" {_quote(thinking.gap)}{'' if exact else '?'}"
        if thinking.opened:
            return rest
        return f"({self._through([thinking.opener], 'WS?', 'ANY_PAD' if free else 'PAD')} {rest})?"

    def _body(self, calls: Calls | None) -> str:
        if calls is None:
            return self._bound_answer(self._answer)
        form = calls.format
        if not calls.tools:
            spelled = " | ".join(map(_quote, form.openers))
            return self._define("NO_CALL", f"TEXT & ~(ANY ({spelled}) ANY)") + "?"
        arguments = {tool.name: self._arguments(tool) for tool in calls.tools}
        call = self._call(form, arguments)
        more = (f'(WS? "," {call})* ' if calls.several else "") + 'WS? "]"' if form.listed else ""
        block = f'WS? "[" {call} {more}' if form.listed else call
        repeated = calls.several and not form.listed

        if calls.after_text:
            marked = f"{self._through(form.openers, 'TEXT?', 'ANY')} {block}"
            options = [f"({marked})* TEXT?" if repeated else f"TEXT? | {marked} WS?"]
            if form.bare:
                options.append(f"{self._bare_call(calls, arguments)} {more} WS?")
            return " | ".join(options)

        options = []
        if form.openers:
            marked = f"WS? {self._markers(form.openers)} {block}"
            options.append(f"({marked}){'+' if repeated else ''} WS?")
        if form.bare and self._json_answer and not calls.required:
            return " | ".join([*options, self._bare_call_or_answer(calls)])
        if form.bare:
            beside_text = not calls.required and self._is_terminal
            bare = f"{self._bare_call(calls, arguments)} {more}" if beside_text else block
            options.append(f"{bare} WS?")
        return " | ".join(options if calls.required else [*options, self._other_answer(calls)])

    def _other_answer(self, calls: Calls) -> str:
        """One that the parser does not take for a call, as far as a terminal can rule that out."""
        answer, form = self._answer, calls.format
        assert answer is not None
        if not self._is_terminal:
            return self._bound_answer(answer)
        heads: list[Pattern] = [(opener,) for opener in form.openers]
        heads += [head for tool in calls.tools for head in form.heads(tool.name) if form.bare]
        self._definitions.append(as_lark(answer, "ANSWER"))
        return self._define("NO_CALL", f"ANSWER & ~(({_spell(heads)}) ANY)") if heads else "ANSWER"

    def _arguments(self, tool: Tool) -> str:
        return self._define("arguments", json_rule(_enforceable(tool), "tools"))

    def _call(self, form: CallFormat, arguments: Mapping[str, str]) -> str:
        """Only the name is a lexeme of each tool's own, which keeps masks cheap for hundreds."""
        before, after = (
            self._define("syntax", " | ".join(self._sequence(p) or '""' for p in patterns))
            for patterns in (form.before_name, form.after_name)
        )
        tools = " | ".join(
            f"{_quote(form.spell(name))} {after} WS? {rule}" for name, rule in arguments.items()
        )
        return self._define("call", f"{before} WS? ({tools}) {self._sequence(form.tail)}")

    def _bare_call(self, calls: Calls, arguments: Mapping[str, str]) -> str:
        """Free text turns into a call at the end of a head, where the parser takes it for one."""
        form = calls.format
        bracket = ("[",) if form.listed else ()
        options = []
        for name, rule in arguments.items():
            heads = [(*bracket, *head) for head in form.heads(name)]
            options.append(f"{self._lazy(_spell(heads))} WS? {rule}")
        return f"({' | '.join(options)}) {self._sequence(form.tail)}"

    def _bare_call_or_answer(self, calls: Calls) -> str:
        """Both begin with "{". The lexer keeps both open only as schemas of equal whitespace."""
        assert self._answer is not None
        form = calls.format
        options = []
        for tool in calls.tools:
            # The id keeps "#" in a reference pointing at the tool's own schema.
            schema = {"$id": "urn:hotloop:tool"} | _enforceable(tool)
            for key in form.keys:
                fields = {"type": {"const": "function"}} if form.typed else {}
                fields |= {"name": {"const": tool.name}, key: schema}
                call = {"type": "object", "properties": fields, "required": ["name", key]}
                options.append(_with_schema(self._answer, call | {"additionalProperties": False}))
        options.append(_without_keys(self._answer, form.keys))
        return " | ".join(map(self._bound_answer, options))

    def _bound_answer(self, answer: StructuredOutputsParams | None) -> str:
        assert answer is not None
        name = f"answer_{len(self._definitions)}"
        self._definitions.append(as_lark(answer, name))
        return name

    def _through(self, markers: Iterable[str], before_token: str, before_spelling: str) -> str:
        """What comes before the first of these markers, and the marker."""
        options = []
        for marker in markers:
            options.append(self._lazy(f"{before_spelling} {_quote(marker)}"))
            if marker in self._token_ids:
                options.append(f"{before_token} <[{self._token_ids[marker]}]>")
        return f"({' | '.join(options)})"

    def _sequence(self, pattern: Pattern) -> str:
        return " ".join(f"WS? {self._markers([piece])}" for piece in pattern)

    def _markers(self, markers: Iterable[str]) -> str:
        tokens = [f"<[{self._token_ids[m]}]>" for m in markers if m in self._token_ids]
        return f"({' | '.join([*map(_quote, markers), *tokens])})"

    def _lazy(self, terminals: str) -> str:
        """A lexeme that ends as soon as it matches, and then wins over free text."""
        return self._define("until", terminals, "[lazy]")

    def _define(self, stem: str, expression: str, attributes: str = "") -> str:
        name = f"{stem}_{len(self._definitions)}"
        self._definitions.append(f"{name}{attributes}: {expression}")
        return name


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _spell(patterns: Iterable[Pattern]) -> str:
    return " | ".join(" ".join(f"ANY_PAD {_quote(p)}" for p in pattern) for pattern in patterns)


def _without_keys(answer: StructuredOutputsParams, keys: Iterable[str]) -> StructuredOutputsParams:
    """An open object would admit a call with any arguments, so it loses the keys that make one."""
    schema: Any = {"type": "object"} if answer.json is None else answer.json
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except ValueError:
        return answer  # it is refused when it is compiled
    if not isinstance(schema, dict) or schema.get("additionalProperties") is False:
        return answer
    known, required = schema.get("properties", {}), schema.get("required", [])
    if "$ref" in schema or not isinstance(known, dict) or not isinstance(required, list):
        return answer
    banned = {key: False for key in keys if key not in known and key not in required}
    return _with_schema(answer, schema | {"properties": known | banned})


def _with_schema(answer: StructuredOutputsParams, schema: Any) -> StructuredOutputsParams:
    return dataclasses.replace(answer, json=schema, json_object=None)


def _enforceable(tool: Tool) -> dict[str, Any]:
    try:
        json_rule(tool.schema, "tools")
    except InvalidRequestError as error:
        if tool.lenient:
            return {"type": "object"}
        raise InvalidRequestError(
            "tools",
            f"the parameters of {tool.name!r}: {error.problem}. "
            'With "strict": false, this tool would accept any JSON object',
        ) from None
    return tool.schema
