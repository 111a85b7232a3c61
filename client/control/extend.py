"""The control calls that run a caller's code on the workers, or save their weights."""

from hotloop.protocol.config import EngineConfig


class ExtendCalls:
    config: EngineConfig
