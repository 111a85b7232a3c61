"""Carries out the core's `Transfer`s on one rank. The core decides when each is safe."""

import time

from hotloop.protocol import pair, plugins, transfer
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.plan import StepPlan
from hotloop.protocol.transfer import KVConnector, KVShard, KVTransferConfig
from hotloop.worker.addon import Addon
from hotloop.worker.connectors.checksum import weights_digest
from hotloop.worker.connectors.host_pool import HostPool
from hotloop.worker.connectors.hosted import Hosted
from hotloop.worker.connectors.lane import hold_steps, steps_so_far
from hotloop.worker.connectors.pair import Fetcher, Lender
from hotloop.worker.connectors.task import Task
from hotloop.worker.runner import Runner

_POLL_SECONDS = 0.0001


class Transfers(Addon):
    operations = transfer.WorkerOperation

    def __init__(self, runner: Runner) -> None:
        self._runner, self._device = runner, runner.device
        self._tasks: dict[int, Task] = {}
        self._done: dict[int, int] = {}
        self._hosted: Hosted | None = None
        self._lender: Lender | None = None
        self._host: HostPool | None = None

    def start(self, config: EngineConfig) -> None:
        ranks, caches = self._runner.ranks, self._runner.caches
        size = sum(cache.block_bytes for cache in caches)
        self._shard = shard = KVShard(ranks.rank, ranks.size, ranks.replica, size)
        if config.kv_offloading_bytes:
            self._host = HostPool(caches, config.offload_slots)
        if (wanted := config.kv_transfer) is None:
            return
        if not wanted.is_pair:
            self._hosted = Hosted(_own(wanted, shard), caches, wanted.kv_role != "kv_consumer")
        elif wanted.kv_role == "kv_producer":
            self._lender = Lender(pair.settings_of(wanted), shard, caches)
        else:
            self._hosted = Hosted(Fetcher(pair.settings_of(wanted), shard), caches, saves=False)

    def before_step(self, plan: StepPlan) -> None:
        if plan.transfer:
            self.apply(plan.transfer)

    def apply(self, order: transfer.Transfer) -> None:
        """Launches copies and returns, without waiting for any."""
        host = self._host
        for job_id in order.ended:
            self._end(self._tasks.pop(job_id))
        if host and order.evicted:
            host.evict(order.evicted)
        after = [steps_so_far(self._device)] if order.jobs else []
        for job in order.jobs:
            task = self._tasks[job.id] = Task(job, after)
            if host and job.kind == "restore":
                host.restore(task)
            else:
                mover = self._lender or self._hosted
                assert mover is not None
                mover.start(task)
        if host and order.cold:
            host.save(order.cold)

    def call(self, operation: transfer.WorkerOperation) -> transfer.Result | None:
        if isinstance(operation, transfer.HashWeights):
            digest = weights_digest(self._runner.slots_behind_caches())
            return transfer.Hashes([digest], [self._shard.block_bytes])
        if isinstance(operation, transfer.ResetConnector):
            assert self._hosted is not None
            self._hosted.reset()
            return None
        self.apply(operation)
        deadline = time.monotonic() + operation.wait
        while not self._note_done() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        errors = {job: error for job in self._done if (error := self._tasks[job].error)}
        return transfer.Transferred(self._done.copy(), errors)

    def close(self) -> None:
        while self._tasks:
            self._end(self._tasks.popitem()[1])
        for part in (self._hosted, self._lender, self._host):
            if part:
                part.close()

    def _note_done(self) -> bool:
        """Whether any job has become done."""
        before = len(self._done)
        for job, task in self._tasks.items():
            if job not in self._done and task.is_done:
                self._done[job] = task.count or 0
        return len(self._done) > before

    def _end(self, task: Task) -> None:
        with task.lock:
            task.is_ended = True
        hold_steps(self._device, task.touched)
        self._done.pop(task.job.id, None)
        if self._lender and task.job.kind == "lend":
            self._lender.end(task)


def _class_of(config: KVTransferConfig) -> type[KVConnector]:
    name = f"{config.kv_connector_module_path}:{config.kv_connector}"
    found = plugins.import_class("kv_transfer_config", name, KVConnector)
    needed = {"kv_producer": ["save"], "kv_consumer": ["load"], "kv_both": ["load", "save"]}
    for method in needed[config.kv_role]:
        if getattr(found, method) is getattr(KVConnector, method):
            raise ConfigError(f"kv_role={config.kv_role!r} needs {name} to define {method}")
    return found


def _own(config: KVTransferConfig, shard: KVShard) -> KVConnector:
    kind = _class_of(config)
    try:
        return kind(dict(config.kv_connector_extra_config), shard)
    except Exception as error:
        problem = f"{config.kv_connector} did not start: {plugins.summary(error)}"
        raise ConfigError(f"kv_transfer_config: {problem}") from error
