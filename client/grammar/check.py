"""Finds a grammar's mistakes before it is sent, so that a caller hears of them at once."""

import functools

from hotloop.protocol import validate
from hotloop.protocol.grammar import complaint


def mistake_in(lark: str, field: str) -> str | None:
    """What is wrong with a grammar. Only the core can tell whether its special tokens exist."""
    validate.check_grammar_text(field, lark)
    return _compile(lark)


@functools.lru_cache(maxsize=64)
def _compile(lark: str) -> str | None:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
    return complaint(messages[0]) if failed else None
