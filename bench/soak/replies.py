"""Reads a reply, whole or streamed, into one form, and says what is wrong with it."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from bench.soak.traffic import PATTERN, Bad, Body

_ROUNDING = 1e-3
"""Logprobs differ in their last digits from batch to batch."""


class Wrong(Exception):
    """A request did not end as it should."""


@dataclass
class Choice:
    text: str = ""
    call: str = ""
    """A tool's name, and then its arguments."""
    token_ids: list[int] = field(default_factory=list)
    ends: list[tuple[str, Any]] = field(default_factory=list)
    """Each finish reason that was sent, with its stop reason."""
    logprobs: list[float] = field(default_factory=list, compare=False)

    def add(self, part: Body) -> None:
        message = part.get("message") or part.get("delta") or {}
        self.text += part.get("text") or message.get("content") or ""
        for call in message.get("tool_calls") or ():
            self.call += call["function"].get("name", "") + call["function"]["arguments"]
        self.token_ids += part.get("token_ids") or ()
        if part.get("finish_reason"):
            self.ends.append((part["finish_reason"], part.get("stop_reason")))
        if logprobs := part.get("logprobs"):
            self.logprobs += logprobs.get("token_logprobs", ())
            self.logprobs += (each["logprob"] for each in logprobs.get("content", ()))


Reply = dict[int, Choice]


def read(status: int, data: bytes, streamed: bool) -> Reply:
    if status != 200:
        raise Wrong(f"status {status}: {data[:300]!r}")
    events = [data]
    if streamed:
        *events, last = data.removeprefix(b"data: ").split(b"\n\ndata: ")
        if last != b"[DONE]\n\n" or not events:
            raise Wrong(f"the stream ends with {last[:300]!r}")
    reply: Reply = {}
    for event in map(msgspec.json.decode, events):
        if "error" in event:
            raise Wrong(f"the stream failed: {event}")
        for part in event["choices"]:
            reply.setdefault(part["index"], Choice()).add(part)
    count = sum(len(choice.token_ids) for choice in reply.values())
    if event["usage"]["completion_tokens"] != count:
        raise Wrong(f"{count} tokens came, but the usage is {event['usage']}")
    return reply


def check_obeys(body: Body, reply: Reply) -> None:
    """What can be said of a reply with no other to compare it with."""
    if sorted(reply) != list(range(body.get("n", 1))):
        raise Wrong(f"the choices are {sorted(reply)}")
    for choice in reply.values():
        count, reasons = len(choice.token_ids), [reason for reason, _ in choice.ends]
        obeys = 0 < count <= body["max_tokens"] and len(reasons) == 1
        obeys &= reasons != ["length"] or count == body["max_tokens"]
        obeys &= len(choice.logprobs) == (count if "logprobs" in body else 0)
        obeys &= "min_tokens" in body or not any(s in choice.text for s in body.get("stop", ()))
        if "guided_regex" in body or "guided_grammar" in body:
            obeys &= bool(re.fullmatch(PATTERN, choice.text))
        if "guided_json" in body or "tools" in body:
            value = json.loads(choice.call.removeprefix("f") or choice.text)
            obeys &= value in ({"a": True}, {"a": False})
        if not obeys:
            raise Wrong(f"{choice} does not obey the request")


def check_same(reply: Reply, expected: Reply) -> None:
    if reply != expected or not all(_close(reply[i], expected[i]) for i in expected):
        raise Wrong(f"got {reply}, but undisturbed it gave {expected}")


def check_refused(bad: Bad, status: int, data: bytes) -> None:
    error = msgspec.json.decode(data)["error"] if status == bad.status else None
    if error is None or (error["param"], error["code"]) != (bad.param, bad.code):
        due = (bad.status, bad.param, bad.code)
        raise Wrong(f"got status {status} and {data[:300]!r}, where {due} was due")


def _close(one: Choice, other: Choice) -> bool:
    gaps = [abs(a - b) for a, b in zip(one.logprobs, other.logprobs, strict=False)]
    return len(one.logprobs) == len(other.logprobs) and all(gap < _ROUNDING for gap in gaps)
