"""The constraint on a request's output, as it travels to the core."""

import msgspec


class Grammar(msgspec.Struct, frozen=True):
    text: str
    """An llguidance grammar."""
