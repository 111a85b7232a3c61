"""Puts special tokens around one text or a pair, and cuts the texts to fit between them.

The tokenizer could do both, but it keeps its length limit as state that all threads share.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.errors import InvalidRequestError

_PROBE = "a"


@dataclass(frozen=True)
class Frame:
    places: list[tuple[int | None, int]]
    """In order, each special token or None for a text, and its token type."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, texts: int) -> Self:
        """What the tokenizer adds to this many texts."""
        size = len(tokenizer.encode([_PROBE], add_special_tokens=False)[0])
        probe = tokenizer.pretrained(*[_PROBE] * texts, return_special_tokens_mask=True)
        types = probe.get("token_type_ids") or [0] * len(probe["input_ids"])
        places: list[tuple[int | None, int]] = []
        seen = 0
        columns = zip(probe["input_ids"], probe["special_tokens_mask"], types, strict=True)
        for token, is_special, kind in columns:
            if is_special or seen % size == 0:
                places.append((token if is_special else None, kind))
            seen += not is_special
        return cls(places)

    @classmethod
    def bare(cls, texts: int) -> Self:
        return cls([(None, 0)] * texts)

    def fill(
        self, texts: Sequence[list[int]], limit: int | None, keep_ends: bool = False
    ) -> tuple[list[int], list[int]]:
        """The token ids and their types."""
        if limit is not None:
            if (room := limit - len(self.places) + len(texts)) < len(texts):
                problem = f"{limit} leaves no room for text beside the special tokens"
                raise InvalidRequestError("truncate_prompt_tokens", problem)
            shares = zip(texts, _shares(texts, room), strict=True)
            texts = [text[-size:] if keep_ends else text[:size] for text, size in shares]
        ids: list[int] = []
        types: list[int] = []
        remaining = iter(texts)
        for token, kind in self.places:
            part = next(remaining) if token is None else [token]
            ids += part
            types += [kind] * len(part)
        return ids, types


def _shares(texts: Sequence[list[int]], room: int) -> tuple[int, ...]:
    """As the tokenizers library's longest_first: the shorter text may keep half the room."""
    if len(texts) == 1:
        return (room,)
    first, second = map(len, texts)
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
