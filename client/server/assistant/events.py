"""The parts of a reply, as a parser reports them. No event has empty text."""

from msgspec import Struct


class Content(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    index: int
    text: str


Event = Content | Reasoning | CallStart | CallArguments
