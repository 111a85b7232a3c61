"""One rank: a worker that obeys its core's orders, wherever it was started."""

import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from msgspec.structs import replace

from hotloop.core.executor.line import Line
from hotloop.core.executor.placement import device_of, for_worker, group_timeout, sharers_of
from hotloop.protocol import extend, plugins, ranks
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ErrorInfo, HotloopError
from hotloop.protocol.messages import Progress, WorkerOperation
from hotloop.worker.parallel.group import GroupError, Wiring, open_store, serve_store
from hotloop.worker.runner import PendingStep
from hotloop.worker.worker import Worker


class Rank:
    def __init__(self, line: Line) -> None:
        self._line, self._setup, self._number = line, line.setup, line.setup.rank
        self.worker = Worker()
        self._has_failed = False
        self._waiter = ThreadPoolExecutor(1, "hotloop-results")
        """Waits for the device, while this thread launches the next step."""

    def obey(self, order: ranks.Order) -> None:
        if self._has_failed:
            return
        try:
            if answer := self._carry_out(order):
                self._line.send(answer)
        except BaseException as error:
            self._fail(error)

    def close(self) -> None:
        self._waiter.shutdown(wait=False)
        try:
            self.worker.shutdown()
        finally:
            self.worker.ranks.close()
            vars(self).pop("_store", None)

    def _carry_out(self, order: ranks.Order) -> ranks.Answer | None:
        worker = self.worker
        match order:
            case ranks.Forward(plan):
                worker.forward(plan)
            case ranks.Sample(masks):
                pending = worker.sample(masks)
                if worker.ranks.is_last and worker.ranks.tensor.rank == 0:
                    if pending.done:
                        self._waiter.submit(self._tell, pending)
                    else:
                        self._tell(pending)
            case ranks.Perform(operation):
                return self._perform(operation)
            case ranks.Inspect():
                return self._inspect(order)
            case ranks.ServeStore():
                host = self._setup.host or Wiring.host
                self._store = serve_store(host, group_timeout(self._args))
                return ranks.Done(self._number, f"{host}:{self._store.port}")
            case ranks.Meet():
                return self._meet(order)
            case ranks.Load(config):
                return ranks.Measured(self._number, worker.load(self._own(config), self._report))
            case ranks.Start(config):
                worker.start(self._own(config), self._report)
                return ranks.Done(self._number)
        return None

    def _inspect(self, order: ranks.Inspect) -> ranks.Found:
        self._args, self.worker.ranks.replica = order.args, order.replica
        name = self._setup.device or device_of(order.replica, order.args, self._number)
        model, device = self.worker.inspect(for_worker(order.args, name), self._report)
        self._device = replace(device, sharers=1 if self._setup.device else sharers_of(order.args))
        memory = machine_name()
        if self._device.kind == "cuda":
            memory = str(torch.cuda.get_device_properties(self._device.index).uuid)
        return ranks.Found(self._number, model, self._device, memory)

    def _meet(self, order: ranks.Meet) -> ranks.Done:
        args, place = self._args, self.worker.ranks
        self._device, timeout = replace(self._device, sharers=order.sharers), group_timeout(args)
        place.wiring = Wiring.of(self._device, timeout, self._setup.host)
        store = open_store(order.store, timeout)
        place.connect(store, self._number, args.tensor_parallel_size, args.pipeline_parallel_size)
        return ranks.Done(self._number)

    def _perform(self, operation: WorkerOperation) -> ranks.Done:
        try:
            result = self.worker.call(operation)
        except GroupError:
            raise
        except Exception as error:
            return ranks.Done(self._number, error=_describe(error))
        error_of_code = result.error if isinstance(result, extend.Returned) else None
        if error_of_code and error_of_code.kind == GroupError.__name__:
            raise GroupError(error_of_code.message)
        return ranks.Done(self._number, result)

    def _tell(self, pending: PendingStep) -> None:
        try:
            if pending.done:  # or this thread would make a context on the first GPU
                torch.cuda.set_device(self._device.index)
            self._line.send(ranks.Stepped(pending.result()))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._has_failed = True
        if not isinstance(error, HotloopError | GroupError):
            traceback.print_exception(error)
        self._line.send(ranks.Failed(self._number, _describe(error)))

    def _own(self, config: EngineConfig) -> EngineConfig:
        return replace(config, device=self._device)

    def _report(self, text: str) -> None:
        if self._number == 0:
            self._line.send(Progress(text))


def machine_name() -> str:
    """The same for processes that can share a folder and a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    spaces = [Path("/proc/self/ns", name) for name in ("net", "mnt")]
    marks = [boot.read_text().strip(), *(p.readlink() for p in spaces)] if boot.exists() else []
    return " ".join(map(str, [socket.gethostname(), *marks]))


def _describe(error: BaseException) -> ErrorInfo:
    described = plugins.describe(error)
    return replace(described, trace=None) if isinstance(error, HotloopError) else described
