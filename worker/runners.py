"""Puts a runner together from the features that are switched on."""

from hotloop.protocol.config import EngineConfig
from hotloop.worker.arena import Arenas
from hotloop.worker.lora.overlay import LoRAOverlay
from hotloop.worker.models.base import CausalLM
from hotloop.worker.overlay import Overlay
from hotloop.worker.runner import Runner
from hotloop.worker.speculation.runner import SpeculativeRunner


def make_runner(config: EngineConfig, model: CausalLM, arenas: Arenas) -> Runner:
    overlay = LoRAOverlay(model, config, arenas) if config.lora else Overlay(model)
    return (SpeculativeRunner if config.speculation else Runner)(config, overlay, arenas)
