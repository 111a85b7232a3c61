"""Puts a scheduler together from the features that are switched on."""

from hotloop.core.addon import Addon
from hotloop.core.connectors.prefill import Core
from hotloop.core.connectors.scheduler import ConnectedScheduler
from hotloop.core.connectors.setup import connect
from hotloop.core.connectors.transfers import Transfers
from hotloop.core.drafting import Drafting
from hotloop.core.encoding import Encoding
from hotloop.core.executor.base import Executor, Report
from hotloop.core.pipeline import Pipeline
from hotloop.core.pooling import WholePrompts, is_encoder
from hotloop.core.scheduler import Scheduler
from hotloop.core.windows import Windows
from hotloop.protocol.config import EngineConfig


def make_scheduler(
    config: EngineConfig, executor: Executor, report: Report, core: Core
) -> tuple[Scheduler, Transfers | None]:
    """With KV connectors, also what the loop calls between steps to move their blocks."""
    scheduler: Scheduler
    transfers = None
    if config.kv_transfer or config.kv_offloading_bytes:
        scheduler = ConnectedScheduler(config, executor, report)
        transfers = scheduler.transfers
        connect(scheduler, executor, report, core)
    else:
        scheduler = Scheduler(config)
    scheduler.addons = _addons(scheduler)
    return scheduler, transfers


def _addons(scheduler: Scheduler) -> list[Addon]:
    config, kv, metrics = scheduler.config, scheduler.kv, scheduler.metrics
    addons: list[Addon] = []
    if any(policy.slides for policy in kv.policies):
        addons.append(Windows(kv))
    if is_encoder(config):
        addons.append(WholePrompts(config))
    if config.speculation:
        addons.append(Drafting(config, kv, metrics))
    if config.model.media:
        addons.append(Encoding(config, metrics))
    if config.parallel.stages:  # last, since it tells the first stage of the drafts too
        addons.append(Pipeline(config.parallel.pipeline))
    return addons
