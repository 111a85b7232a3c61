"""Discarded memory that cannot pass for weights."""

from tests.live.conftest import poisoned

__all__ = ["poisoned"]
