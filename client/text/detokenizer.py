"""Turns token ids into text as they arrive, at a constant cost for each token."""

from codecs import utf_8_decode
from collections.abc import Sequence

import numpy as np

from hotloop.client.text.pieces import Pieces


class Detokenizer:
    """The text that follows a prompt. It is the same however the ids are split between calls.

    Bytes are held until they make a whole character, so one that is cut short never appears.
    """

    __slots__ = ("_at_start", "_held", "_pieces")

    def __init__(self, pieces: Pieces, prompt: Sequence[int] | np.ndarray = ()) -> None:
        self._pieces = pieces
        tail = b""
        for token_id in reversed(prompt):
            tail = pieces[int(token_id)] + tail
            if len(tail) >= 3:  # the longest unfinished character
                break
        self._held = tail[utf_8_decode(tail, "replace", False)[1] :]
        self._at_start = not tail

    def push(self, token_ids: list[int]) -> str:
        """The characters that these tokens complete."""
        if self._at_start:
            data = b"".join(map(self._take_piece, token_ids))
        else:
            data = self._held + b"".join(map(self._pieces.__getitem__, token_ids))
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def peek(self, token_id: int) -> tuple[str, bytes]:
        """The characters that this token would complete if it came next, and its own bytes."""
        piece = self._pieces.opening(token_id) if self._at_start else self._pieces[token_id]
        return utf_8_decode(self._held + piece, "replace", False)[0], piece

    def _take_piece(self, token_id: int) -> bytes:
        piece = self._pieces[token_id]
        if self._at_start and piece:
            self._at_start = False
            return self._pieces.opening(token_id)
        return piece
