"""Checkpoints for the tests of metrics and traces."""

from tests.client.conftest import reciter, tiny_chat

__all__ = ["reciter", "tiny_chat"]
