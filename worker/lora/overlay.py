"""Runs the model with each row's own adapter."""

from hotloop.protocol import lora
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.messages import CallResult
from hotloop.worker.arena import Arenas
from hotloop.worker.models.base import CausalLM
from hotloop.worker.overlay import Overlay


class LoRAOverlay(Overlay):
    def __init__(self, model: CausalLM, config: EngineConfig, arenas: Arenas) -> None:
        raise ConfigError("enable_lora is not supported")

    def call(self, operation: lora.WorkerOperation) -> CallResult:
        raise NotImplementedError
