"""Builds the scheduler and the connectors that an engine's settings ask for."""

from hotloop.core.connectors.decode import Decode
from hotloop.core.connectors.prefill import Core, Prefill
from hotloop.core.connectors.scheduler import ConnectedScheduler
from hotloop.core.connectors.store import Store
from hotloop.core.executor.base import Executor, Report
from hotloop.protocol.config import EngineConfig


def connect(
    config: EngineConfig, executor: Executor, report: Report, core: Core, replica: int
) -> ConnectedScheduler | None:
    if not (config.kv_transfer or config.kv_offloading_bytes):
        return None
    scheduler = ConnectedScheduler(config, executor, report)
    if (transfer := config.kv_transfer) is None:
        return scheduler
    if not transfer.is_pair:
        scheduler.connectors.append(Store(config, scheduler.kv, scheduler.jobs, executor, report))
    elif transfer.kv_role == "kv_producer":
        scheduler.connectors.append(Prefill(scheduler, executor, core, replica))
    else:
        scheduler.connectors.append(Decode(config, scheduler.jobs, executor, report))
    return scheduler
