"""Puts a runner and its addons together from the features that are switched on."""

from hotloop.protocol.config import EngineConfig
from hotloop.worker import packing, shortcut
from hotloop.worker.addon import Addon
from hotloop.worker.arena import Arenas
from hotloop.worker.connectors.transfers import Transfers
from hotloop.worker.experts.parallel import ExpertParallel
from hotloop.worker.extension import Extension
from hotloop.worker.lora.overlay import LoRAOverlay
from hotloop.worker.models.base import CausalLM
from hotloop.worker.overlay import Overlay
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.parallel.pipeline import EarlyStage, SpeculativeStage, Stage
from hotloop.worker.pooling.runner import PoolingRunner, PoolingStage
from hotloop.worker.runner import Runner
from hotloop.worker.speculation.runner import SpeculativeRunner


def make_runner(config: EngineConfig, model: CausalLM, arenas: Arenas, ranks: Ranks) -> Runner:
    overlay = LoRAOverlay(model, config, arenas) if config.lora else Overlay(model)
    kind: type[Runner]
    if not ranks.is_last:
        kind = EarlyStage
    elif config.model.pooling:
        kind = PoolingRunner if ranks.is_first else PoolingStage
    elif not ranks.is_first:
        kind = SpeculativeStage if config.speculation else Stage
    else:
        kind = SpeculativeRunner if config.speculation else Runner
    runner = kind(config, overlay, arenas, ranks)
    runner.encoder = model.make_encoder(runner)
    return runner


def make_addons(runner: Runner, extension: Extension) -> list[Addon]:
    config = runner.config
    addons: list[Addon] = []
    if config.kv_transfer or config.kv_offloading_bytes:
        addons.append(Transfers(runner))
    if config.parallel.expert:
        addons.append(ExpertParallel(runner, extension))
    if packing.suits(config):
        addons.append(packing.Packing(runner))
    if shortcut.suits(runner):
        addons.append(shortcut.Shortcut(runner))
    return addons
