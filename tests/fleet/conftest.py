"""A checkpoint for the fleet's tests."""

from tests.client.conftest import tiny_chat

__all__ = ["tiny_chat"]
