"""Finds stop strings in streamed text, and holds back whatever may turn out to be one."""

import bisect
from collections.abc import Iterable


class StopStrings:
    """A request's stop strings, arranged for searching."""

    def __init__(self, strings: Iterable[str], include_in_output: bool) -> None:
        self._sorted = sorted(set(strings))
        self._initials = {string[0] for string in self._sorted}
        self._include = include_in_output

    def cut(self, text: str, old: int) -> tuple[str, str] | None:
        """`text` up to the first stop string that ends after `old` characters, and that string.

        The first is the one that ends first, which does not depend on how tokens split the text.
        """
        matches = [
            (start + len(stop), start, stop)
            for stop in self._sorted
            if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if not matches:
            return None
        end, start, stop = min(matches)
        return text[: end if self._include else start], stop

    def safe_length(self, text: str) -> int:
        """How much of `text` cannot become part of a stop string, whatever follows."""
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                after = bisect.bisect_right(self._sorted, tail)
                if after < len(self._sorted) and self._sorted[after].startswith(tail):
                    return start
        return len(text)


class StopScanner:
    """The search through one sample's text."""

    __slots__ = ("_held", "_stops")

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._held = ""

    def feed(self, new_text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that can be shown now, and the stop string if one has just ended."""
        text = self._held + new_text
        if may_stop and (found := self._stops.cut(text, len(self._held))):
            self._held = ""
            return found
        safe = self._stops.safe_length(text)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        held, self._held = self._held, ""
        return held
