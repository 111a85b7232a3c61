"""The control calls that manage LoRA adapters."""

from hotloop.protocol.config import EngineConfig


class AdapterCalls:
    config: EngineConfig
