"""Splits a reply into reasoning, content and calls. The result is the same however it arrives."""

import re
from collections.abc import Callable, Iterable

from hotloop.client.server.assistant.events import (
    CallArguments,
    CallStart,
    Content,
    Event,
    Reasoning,
)
from hotloop.client.server.assistant.thinking import Thinking
from hotloop.client.server.assistant.tools import NAME, Calls
from hotloop.client.text.call_formats import Pattern

_WHITESPACE = " \t\r\n"
_VISIBLE = re.compile(r"[^ \t\r\n]|\Z")
_SPELLED_NAME = re.compile(rf'[ \t\r\n]*("?(?:{NAME.pattern})?"?)')
_JSON_SYNTAX = re.compile(r'["\\{}]')
_PIECE = 1024
"""Characters read at once, since every move copies what is left of them."""

_State = Callable[["ReplyParser"], None]
"""Not a bound method, which would make every parser a cycle."""


class _Incomplete(Exception):
    """The text so far does not decide what comes next."""


class ReplyParser:
    """A state is a method that reads from `_held`, and either moves on or raises `_Incomplete`."""

    def __init__(self, thinking: Thinking | None, calls: Calls | None) -> None:
        self._held = ""
        self._blanks: list[str] = []
        """Follows `_held`, once that is long. Reading it all for each would take quadratic time."""
        self._events: list[Event] = []
        self._thinking = thinking
        self._calls = None if calls is None else _CallSyntax(calls)
        self._count = 0
        self.is_cut = False
        """Whether the reply has ended inside a call."""
        self._arguments = _ObjectScanner()
        self._state: _State = ReplyParser._answer_start
        if thinking is not None:
            self._state = ReplyParser._reasoning if thinking.opened else ReplyParser._reply_start

    def feed(self, text: str) -> list[Event]:
        """The events that this text completes. What may be part of a marker is held back."""
        if self._calls is None and self._state == ReplyParser._content:
            return [Content(text)] if text else []
        for start in range(0, len(text), _PIECE):
            piece = text[start : start + _PIECE]
            if len(self._held) > _PIECE and not piece.strip(_WHITESPACE):
                self._blanks.append(piece)
            else:
                self._read(piece)
        events, self._events = self._events, []
        return events

    def finish(self, finish_reason: str) -> tuple[list[Event], str]:
        """What was held back, and the reason: "tool_calls" only if the calls are whole."""
        if self._blanks:
            self._read("")
        state = self._state
        self.is_cut = state == ReplyParser._in_arguments or self._holds_a_head()
        if state == ReplyParser._reasoning:
            self._emit(Reasoning, len(self._held))
        elif state != ReplyParser._tail and (not self._count or self._held.strip(_WHITESPACE)):
            self._emit(Content, len(self._held))
        whole = self._count and not self.is_cut
        return self._events, "tool_calls" if whole and finish_reason == "stop" else finish_reason

    def _holds_a_head(self) -> bool:
        if self._calls is None or self._state in (ReplyParser._reasoning, ReplyParser._tail):
            return False
        is_opened = self._held.lstrip(_WHITESPACE).startswith(tuple(self._calls.format.openers))
        return is_opened or self._state == ReplyParser._next_in_list

    def _read(self, piece: str) -> None:
        self._held = "".join([self._held, *self._blanks, piece])
        self._blanks.clear()
        try:
            while self._held:
                self._state(self)
        except _Incomplete:
            pass

    def _emit(self, kind: type[Content | Reasoning], end: int) -> None:
        if end:
            self._events.append(kind(self._held[:end]))
            self._held = self._held[end:]

    def _move(self, state: _State, skip: int = 0) -> None:
        self._state, self._held = state, self._held[skip:]

    def _reply_start(self) -> None:
        assert self._thinking is not None
        if end := _match(self._held, (self._thinking.opener,)):
            self._move(ReplyParser._reasoning, end)
        else:
            self._move(ReplyParser._answer_start)

    def _reasoning(self) -> None:
        assert self._thinking is not None
        closer = self._thinking.closer
        self._emit(Reasoning, _first_marker(self._held, [closer]))
        if not self._held.startswith(closer):
            raise _Incomplete
        self._move(ReplyParser._gap, len(closer))

    def _gap(self) -> None:
        assert self._thinking is not None
        gap = self._thinking.gap
        if gap.startswith(self._held) and gap != self._held:
            raise _Incomplete
        self._move(ReplyParser._answer_start, len(gap) if self._held.startswith(gap) else 0)

    def _answer_start(self) -> None:
        if self._calls is None or not self._open_call(self._calls.first):
            self._move(ReplyParser._content)

    def _after_call(self) -> None:
        assert self._calls is not None
        if not self._open_call(self._calls.marked):
            self._move(ReplyParser._content)

    def _content(self) -> None:
        if self._calls is None or not self._calls.after_text:
            self._emit(Content, len(self._held))
            return
        self._emit(Content, _first_marker(self._held, self._calls.format.openers))
        if not self._open_call(self._calls.marked):
            self._emit(Content, 1)

    def _open_call(self, lead_ins: list[Pattern]) -> bool:
        """Nothing is taken before the name is known, so a false start can still become content."""
        assert self._calls is not None
        start = _match_any(self._held, lead_ins)
        if start is None or (head := self._calls.head(self._held, start)) is None:
            return False
        name, end = head
        self._events.append(CallStart(self._count, self._calls.format.new_id(), name))
        self._count += 1
        self._move(ReplyParser._in_arguments, end)
        return True

    def _in_arguments(self) -> None:
        end = self._arguments.scan(self._held)
        self._events.append(CallArguments(self._count - 1, self._held[:end]))
        self._move(ReplyParser._in_arguments if self._arguments.depth else ReplyParser._tail, end)

    def _tail(self) -> None:
        assert self._calls is not None
        form = self._calls.format
        if form.listed and (end := _match(self._held, (*form.tail, ","))):
            self._move(ReplyParser._next_in_list, end)
        else:
            self._move(ReplyParser._after_call, _match(self._held, self._calls.last_tail) or 0)

    def _next_in_list(self) -> None:
        if not self._open_call([()]):
            self._move(ReplyParser._content)


class _CallSyntax:
    """A format's patterns, for the tools of one request."""

    def __init__(self, calls: Calls) -> None:
        form = self.format = calls.format
        self.after_text = calls.after_text
        bracket = ("[",) if form.listed else ()
        self.marked: list[Pattern] = [(opener, *bracket) for opener in form.openers]
        self.first = self.marked + ([bracket] if form.bare else [])
        self._names = {form.spell(tool.name): tool.name for tool in calls.tools}
        self._before_name = form.before_name
        self._after_name = [(*pattern, "{") for pattern in form.after_name]
        self.last_tail = (*form.tail, "]") if form.listed else form.tail

    def head(self, text: str, position: int) -> tuple[str, int] | None:
        """The tool's name, and where its arguments begin."""
        if (start := _match_any(text, self._before_name, position)) is None:
            return None
        spelled = next(_SPELLED_NAME.finditer(text, start))
        if spelled.end() == len(text):
            raise _Incomplete
        if (name := self._names.get(spelled[1])) is None:
            return None
        end = _match_any(text, self._after_name, spelled.end())
        return None if end is None else (name, end - 1)


class _ObjectScanner:
    """Finds the end of a JSON object that arrives in parts."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = -1
        """The position of the character that follows a backslash."""

    def scan(self, text: str) -> int:
        """How much of `text` belongs to the object."""
        for found in _JSON_SYNTAX.finditer(text):
            if found.start() == self._escaped:
                continue
            if found[0] == '"':
                self._in_string = not self._in_string
            elif found[0] == "\\":
                self._escaped = found.end()
            elif not self._in_string:
                self.depth += 1 if found[0] == "{" else -1
                if not self.depth:
                    self._escaped = -1
                    return found.end()
        self._escaped -= len(text)
        return len(text)


def _match(text: str, pattern: Pattern, position: int = 0) -> int | None:
    """Where the pattern ends, or None if the text goes another way."""
    for piece in pattern:
        position = next(_VISIBLE.finditer(text, position)).start()
        if not text.startswith(piece, position):
            if len(text) - position < len(piece) and piece.startswith(text[position:]):
                raise _Incomplete
            return None
        position += len(piece)
    return position


def _match_any(text: str, patterns: Iterable[Pattern], position: int = 0) -> int | None:
    """No pattern may begin with another, so one that is incomplete rules out the rest."""
    ends = (_match(text, pattern, position) for pattern in patterns)
    return next((end for end in ends if end is not None), None)


def _first_marker(text: str, markers: Iterable[str]) -> int:
    """Where a marker begins, or the start of one that the text's end cuts short; else the end."""
    first = len(text)
    for marker in markers:
        start = text.find(marker)
        if start < 0:
            start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
            while start >= 0 and not marker.startswith(text[start:]):
                start = text.find(marker[0], start + 1)
        if start >= 0:
            first = min(first, start)
    return first
