"""How models set their reasoning apart, and how much of that a prompt has already written."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    """Reasoning comes first in a reply, or not at all."""

    opener: str
    closer: str
    gap: str = ""
    """What the model writes between the closer and its answer."""
    opened: bool = False
    """Whether the prompt ends inside the reasoning."""

    def after(self, prompt: str, turn_header: str) -> "Thinking | None":
        """What is left to the reply: None if the prompt has closed the reasoning.

        Only the last turn counts, since a user may quote the markers.
        """
        _, header, turn = prompt.rpartition(turn_header) if turn_header else ("", "", "")
        if not header:
            end = prompt.rstrip()
            turn = next((mark for mark in (self.opener, self.closer) if end.endswith(mark)), "")
        if self.closer in turn:
            return None
        return dataclasses.replace(self, opened=self.opener in turn)


_THINK = Thinking("<think>", "</think>", gap="\n\n")

REASONING_PARSERS = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "granite": Thinking("Here is my thought process:", "Here is my response:"),
    "none": None,
}


def thinking_of(template: str) -> Thinking | None:
    known = filter(None, REASONING_PARSERS.values())
    return next(
        (kind for kind in known if kind.opener in template or kind.closer in template), None
    )
