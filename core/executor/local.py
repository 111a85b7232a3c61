"""The executor for one device, whose worker lives in the core's own process."""

from msgspec.structs import replace

from hotloop.core.executor.base import Executor, Report
from hotloop.core.executor.placement import device_of, for_worker, group_timeout, sharers_of
from hotloop.core.memory_plan import tightest
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DeviceInfo, EngineConfig, MemoryReport, ModelInfo
from hotloop.worker.parallel.group import Ranks, Wiring
from hotloop.worker.worker import Worker


class LocalExecutor(Worker, Executor):
    """A single worker needs no forwarding: its methods are the executor's."""

    def __init__(self, replica: int = 0, device: str = "") -> None:
        super().__init__(Ranks(replica=replica))
        self._given_device = device

    def inspect(self, args: EngineArgs, report: Report) -> tuple[ModelInfo, DeviceInfo]:
        name = self._given_device or device_of(self.ranks.replica, args)
        model, device = super().inspect(for_worker(args, name), report)
        device = replace(device, sharers=sharers_of(args))
        self.ranks.wiring = Wiring.of(device, group_timeout(args))
        return model, device

    def load(self, config: EngineConfig, report: Report) -> MemoryReport:
        return tightest(self._args, config, [super().load(config, report)])
