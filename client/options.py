"""A caller's `SamplingParams`, checked and frozen, since the caller may go on to change them."""

from dataclasses import dataclass
from typing import Self

from hotloop.client.grammar import grammar_of
from hotloop.client.text.pieces import Pieces
from hotloop.client.text.stops import StopStrings
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol import validate
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.grammar import Grammar
from hotloop.protocol.params import RequestOutputKind, SamplingParams, TokenParams

_MOST_GRAMMAR_COPIED = 2**26
"""In characters. Each of a request's samples takes a copy of its grammar to the core."""


@dataclass(frozen=True, slots=True)
class Options:
    """Shared by every request of a batch that was given the same params."""

    n: int
    seed: int | None
    for_core: TokenParams
    """With a placeholder for the seed, which each sample replaces."""
    bad_word_ids: list[list[int]]
    grammar: Grammar | None
    output_kind: RequestOutputKind
    stops: StopStrings | None
    include_stop: bool
    text_pieces: Pieces | None
    """None when nothing is detokenized."""
    logprob_pieces: Pieces | None
    """Logprobs always spell special tokens out."""

    @classmethod
    def of(
        cls,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        output_kind: RequestOutputKind | None = None,
    ) -> Self:
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(
                "sampling_params", f"must be hotloop's SamplingParams, got {type(params)}"
            )
        validate.check_sampling_params(params)
        for field in ("stop", "bad_words", "structured_outputs"):
            if tokenizer is None and getattr(params, field):
                raise InvalidRequestError(field, "needs a tokenizer, but skip_tokenizer_init=True")
        text_pieces = all_pieces = None
        if tokenizer is not None and params.detokenize:
            all_pieces = tokenizer.all_pieces
            text_pieces = tokenizer.plain_pieces if params.skip_special_tokens else all_pieces
        include_stop, words = params.include_stop_str_in_output, params.bad_words
        return cls(
            n=int(params.n),
            seed=None if params.seed in (None, -1) else int(params.seed),
            for_core=params.for_engine(0),
            bad_word_ids=tokenizer.spellings(words) if tokenizer and words else [],
            grammar=_grammar(params),
            output_kind=output_kind or params.output_kind,
            stops=StopStrings(params.stop_strings, include_stop) if params.stop else None,
            include_stop=include_stop,
            text_pieces=text_pieces,
            logprob_pieces=all_pieces,
        )


def _grammar(params: SamplingParams) -> Grammar | None:
    if params.structured_outputs is None:
        return None
    grammar = grammar_of(params.structured_outputs)
    if params.n > (most := _MOST_GRAMMAR_COPIED // len(grammar.text)):
        raise InvalidRequestError("n", f"must be at most {most} with a grammar of this size")
    return grammar
