"""Moved to `hotloop.protocol.address`."""

from hotloop.protocol.address import *  # noqa: F403
