"""Builds the connector that an engine's `kv_transfer_config` asks for."""

from hotloop.core.connectors.decode import Decode
from hotloop.core.connectors.prefill import Core, Prefill
from hotloop.core.connectors.scheduler import ConnectedScheduler
from hotloop.core.connectors.store import Store
from hotloop.core.executor.base import Executor, Report


def connect(scheduler: ConnectedScheduler, executor: Executor, report: Report, core: Core) -> None:
    config, transfers = scheduler.config, scheduler.transfers
    if (wanted := config.kv_transfer) is None:
        return
    if not wanted.is_pair:
        transfers.connectors.append(Store(config, scheduler.kv, transfers.jobs, executor, report))
    elif wanted.kv_role == "kv_producer":
        transfers.connectors.append(Prefill(scheduler, executor, core))
    else:
        transfers.connectors.append(Decode(config, transfers.jobs, executor, report))
