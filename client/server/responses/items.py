"""Gathers a reply's reasoning, text and calls into output items, and tells of each step."""

import itertools
import uuid

from msgspec import Struct
from msgspec.structs import replace

from hotloop.client.server.assistant import CallStart, Content, Event, Reasoning
from hotloop.client.server.replies import ChatLogprob
from hotloop.client.server.responses import replies
from hotloop.client.server.responses.replies import (
    CallItem,
    Item,
    ItemStatus,
    MessageItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
)


class Items:
    """One item is open at a time. Events are encoded later, so nothing in one is ever changed."""

    def __init__(self) -> None:
        self.done: list[Item] = []
        self.numbers = itertools.count()
        self.new_logprobs: list[ChatLogprob] = []
        """They go out with the next text."""
        self._open: Item | None = None
        self._texts: list[str] = []
        self._logprobs: list[ChatLogprob] = []

    def add(self, event: Event, ready: list[Struct]) -> None:
        if isinstance(event, CallStart):
            self._begin(CallItem(_new_id("fc"), "in_progress", event.id, event.name, ""), ready)
            return
        if isinstance(event, Content):
            if not isinstance(self._open, MessageItem):
                self._begin(MessageItem(_new_id("msg"), "in_progress", []), ready)
            logprobs, self.new_logprobs = self.new_logprobs, []
            self._logprobs += logprobs
            ready.append(
                replies.TextDelta("response.output_text.delta", *self._at(), event.text, logprobs)
            )
        elif isinstance(event, Reasoning):
            if not isinstance(self._open, ReasoningItem):
                self._begin(ReasoningItem(_new_id("rs"), "in_progress", []), ready)
            ready.append(
                replies.ReasoningDelta("response.reasoning_text.delta", *self._at(), event.text)
            )
        else:
            ready.append(
                replies.ArgumentsDelta(
                    "response.function_call_arguments.delta", *self._at(), event.text
                )
            )
        self._texts.append(event.text)

    def finish(self, status: ItemStatus, ready: list[Struct]) -> None:
        if self._open is None or (self.new_logprobs and isinstance(self._open, MessageItem)):
            self.add(Content(""), ready)
        self._close(status, ready)

    def _begin(self, item: Item, ready: list[Struct]) -> None:
        self._close("completed", ready)
        self._open = item
        place = (next(self.numbers), len(self.done))
        ready.append(replies.ItemEvent("response.output_item.added", *place, item))
        if not isinstance(item, CallItem):
            part = OutputText("", []) if isinstance(item, MessageItem) else ReasoningText("")
            ready.append(replies.PartEvent("response.content_part.added", *self._at(), part))

    def _close(self, status: ItemStatus, ready: list[Struct]) -> None:
        if (item := self._open) is None:
            return
        text, logprobs = "".join(self._texts), self._logprobs
        if isinstance(item, CallItem):
            item = replace(item, status=status, arguments=text)
            ready.append(
                replies.ArgumentsDone(
                    "response.function_call_arguments.done", *self._at(), item.name, text
                )
            )
        else:
            if isinstance(item, MessageItem):
                item = replace(item, status=status, content=[OutputText(text, logprobs)])
                end: Struct = replies.TextDone(
                    "response.output_text.done", *self._at(), text, logprobs
                )
            else:
                item = replace(item, status=status, content=[ReasoningText(text)])
                end = replies.ReasoningDone("response.reasoning_text.done", *self._at(), text)
            part = item.content[0]
            ready += [end, replies.PartEvent("response.content_part.done", *self._at(), part)]
        place = (next(self.numbers), len(self.done))
        ready.append(replies.ItemEvent("response.output_item.done", *place, item))
        self.done.append(item)
        self._open, self._texts, self._logprobs = None, [], []

    def _at(self) -> tuple[int, int, str]:
        """The next event's number, and the open item's index and id."""
        assert self._open is not None
        return next(self.numbers), len(self.done), self._open.id


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
