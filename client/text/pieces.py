"""The bytes that each token adds to a text, worked out the first time that the token is seen."""

import functools
import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"


class Pieces(dict[int, bytes]):
    """Token id to bytes. Ids that the tokenizer lacks, such as padding rows, map to no bytes."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            decode = backend.decode
        else:
            decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._decode = functools.partial(decode, skip_special_tokens=skip_special_tokens)
        # Decoders drop a space at the start of a text, so tokens are decoded after this one.
        self.anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode(self.anchor))

    def __missing__(self, token_id: int) -> bytes:
        piece = self[token_id] = self._work_out(token_id)
        return piece

    def opening(self, token_id: int) -> bytes:
        """The token's bytes when nothing comes before it."""
        if not (piece := self[token_id]):
            return piece
        text = self._decode([token_id])
        return piece if _REPLACEMENT in text else text.encode()

    def _work_out(self, token_id: int) -> bytes:
        try:
            token = self._tokenizer.convert_ids_to_tokens(token_id)
        except (LookupError, ValueError):
            token = None
        if token is None:
            return b""
        text = self._decode([*self.anchor, token_id])[self._anchor_length :]
        return (_REPLACEMENT in text and _partial_character(token)) or text.encode()


def _partial_character(token: str | bytes) -> bytes | None:
    """The bytes of a token that is not valid UTF-8 alone, from how the vocabulary spells it."""
    if isinstance(token, bytes):
        return token
    if match := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    alphabet = _byte_level_alphabet()
    return bytes(alphabet[c] for c in token) if alphabet.keys() >= set(token) else None


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others in order from U+0100."""
    visible = {byte for byte in range(256) if chr(byte).isprintable()} - {ord(" ")}
    hidden = sorted(set(range(256)) - visible)
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
