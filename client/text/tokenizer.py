"""A checkpoint's tokenizer, as the rest of the client uses it."""

import os
from collections.abc import Iterable
from typing import Any, Self

from hotloop.client.text.chat import read_template
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.client.text.loading import blaming_files, load_pretrained
from hotloop.client.text.pieces import Pieces
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import CheckpointError, ConfigError, InvalidRequestError

_PROBE = "The quick brown fox jumps over unbelievably lazy dogs"


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        """The transformers tokenizer."""
        self.all_pieces = Pieces(pretrained, skip_special_tokens=False)
        self.plain_pieces = Pieces(pretrained, skip_special_tokens=True)
        self._adds_bos = pretrained.encode("")[:1] == [pretrained.bos_token_id]
        self._check_streamable()

    @classmethod
    def load(cls, args: EngineArgs) -> Self:
        try:
            template = None if args.chat_template is None else read_template(args.chat_template)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None
        name = args.tokenizer or args.model
        revision = args.revision if name == args.model else None
        pretrained = load_pretrained(os.path.expanduser(name), revision, args.trust_remote_code)
        if template is not None:
            pretrained.chat_template = template
        with blaming_files(name):  # some faults show only once a text is encoded
            return cls(pretrained)

    def encode(
        self, texts: list[str], add_special_tokens: bool = True, max_length: int | None = None
    ) -> list[list[int]]:
        """Tokenize a batch. A text that opens with the BOS token does not get a second one."""
        bos = self.pretrained.bos_token if add_special_tokens and self._adds_bos else None
        has_bos = [bos is not None and text.startswith(bos) for text in texts]
        encoded: list[list[int]] = [[] for _ in texts]
        for own_bos in set(has_bos):
            rows = [row for row, has in enumerate(has_bos) if has == own_bos]
            batch = self._whole([texts[row] for row in rows], add_special_tokens and not own_bos)
            for row, (token_ids, is_added) in zip(rows, batch, strict=True):
                excess = 0 if max_length is None else len(token_ids) - max_length
                encoded[row] = self._cut(token_ids, is_added, excess) if excess > 0 else token_ids
        return encoded

    @property
    def cuts_starts(self) -> bool:
        """Whether truncation keeps the end of a text."""
        return bool(self.pretrained.truncation_side == "left")

    def _whole(self, texts: list[str], add_special_tokens: bool) -> Iterable[tuple[list[int], ...]]:
        """Each text's ids, and a 1 for each that is not from the text.

        The tokenizer holds a call's truncation and padding as state, which reaches the calls of
        other threads. So we set neither, and try again if a user's thread has. Only from
        tokenizers 0.23.3 on does `overflowing` show that a text was cut.
        """
        while True:
            batch = self.pretrained(
                texts,
                add_special_tokens=add_special_tokens,
                return_attention_mask=True,
                return_special_tokens_mask=True,
                return_token_type_ids=False,
                verbose=False,  # the engine's context decides what is too long
            )
            is_cut = any(each.overflowing for each in batch.encodings or ())
            if not is_cut and all(map(all, batch["attention_mask"])):
                return zip(batch["input_ids"], batch["special_tokens_mask"], strict=True)

    def _cut(self, token_ids: list[int], is_added: list[int], excess: int) -> list[int]:
        """As transformers truncates, keeping the special tokens around the text."""
        own = [place for place, added in enumerate(is_added) if not added]
        dropped = set(own[:excess] if self.cuts_starts else own[-excess:])
        return [token for place, token in enumerate(token_ids) if place not in dropped]

    def spellings(self, words: Iterable[str]) -> list[list[int]]:
        """The token sequences of these words, at the start of a text and after a space."""
        bare = [word.lstrip(" ") or word for word in words]
        texts = [prefix + word for word in bare for prefix in ("", " ")]
        distinct = dict.fromkeys(map(tuple, self.encode(texts, add_special_tokens=False)))
        return [list(token_ids) for token_ids in distinct]

    def _check_streamable(self) -> None:
        """Detokenizing relies on a token's text being independent of its neighbours."""
        token_ids = self.pretrained.encode(_PROBE, add_special_tokens=False)
        whole = self.pretrained.decode(token_ids, clean_up_tokenization_spaces=False)
        if (streamed := Detokenizer(self.all_pieces).push(token_ids)) != whole:
            raise CheckpointError(
                f"this tokenizer's decoder is not supported: token by token it gives {streamed!r} "
                f"for {whole!r}; pass skip_tokenizer_init=True to work with token ids"
            )
