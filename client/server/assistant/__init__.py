"""Tool calls and reasoning: the grammar that a reply is held to, and the parser that reads it."""

from hotloop.client.server.assistant.events import (
    CallArguments,
    CallStart,
    Content,
    Event,
    Reasoning,
)
from hotloop.client.server.assistant.parser import ReplyParser
from hotloop.client.server.assistant.planning import Assistant, Plan
from hotloop.client.server.assistant.thinking import REASONING_PARSERS
from hotloop.client.server.assistant.tools import TOOL_CALL_PARSERS

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "Assistant",
    "CallArguments",
    "CallStart",
    "Content",
    "Event",
    "Plan",
    "Reasoning",
    "ReplyParser",
]
