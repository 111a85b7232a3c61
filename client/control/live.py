"""The control calls that change a running engine: sleep, pause and new weights."""

from hotloop.protocol.config import EngineConfig


class LiveCalls:
    config: EngineConfig
