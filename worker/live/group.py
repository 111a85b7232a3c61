"""A trainer and its engines as a process group, apart from torch.distributed's default one."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hotloop.protocol.errors import ConfigError
from hotloop.protocol.live import JoinGroup
from hotloop.worker.parallel.default_group import address_facing
from hotloop.worker.parallel.group import connect_gloo

T = TypeVar("T")

READY = "hotloop/ready"
"""A counter in the store. An engine adds one as it enters a call, so that the trainer never
starts a collective that the engines have refused to take part in."""
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


def in_background(function: Callable[[], T]) -> Future[T]:
    """On a daemon thread, since a call that waits for a frozen peer cannot be interrupted."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hotloop-group", daemon=True).start()
    return future


class Group:
    """Rank 0 sends. No wait is longer than `timeout`, and only tensors' bytes travel."""

    def __init__(self, store: dist.Store, join: JoinGroup, rank: int, device: torch.device) -> None:
        self.store, self.timeout = store, join.timeout
        self.device = device if join.backend == "nccl" else torch.device("cpu")
        self._backend: Any = None
        try:
            self.bounded(lambda: self._connect(join, rank))
        except BaseException:
            self.close()
            raise

    @classmethod
    def join(cls, join: JoinGroup, device: torch.device) -> "Group":
        check_backend(join.backend, device)

        def meet() -> dist.Store:
            limit = timedelta(seconds=join.timeout)
            store = dist.TCPStore(join.address, join.port, timeout=limit, wait_for_workers=False)
            store.add(READY, 1)
            return store

        return cls(_within(join.timeout, meet), join, join.rank_offset, device)

    def bounded(self, function: Callable[[], T]) -> T:
        return _within(self.timeout, function)

    def broadcast(self, tensor: Tensor) -> None:
        """tensor: contiguous, on `device`."""
        work = self._backend.broadcast([tensor.view(-1).view(torch.uint8)], dist.BroadcastOptions())
        work.wait(timedelta(seconds=self.timeout))

    def close(self) -> None:
        if self._backend is not None and self.device.type == "cuda":
            in_background(self._backend.abort)
        self._backend = None

    def _connect(self, join: JoinGroup, rank: int) -> None:
        if join.backend == "gloo":
            address = join.address if rank == 0 else address_facing(join.address)
            self._backend = connect_gloo(self.store, rank, join.world_size, address, join.timeout)
        else:
            torch.cuda.set_device(self.device)
            self._backend = _nccl(self.store, rank, join)
        self.broadcast(torch.zeros(1, device=self.device))  # NCCL connects on first use


def check_backend(backend: str, device: torch.device) -> None:
    if backend == "nccl" and (device.type != "cuda" or not dist.is_nccl_available()):
        raise ConfigError(f"backend='nccl' needs a GPU and NCCL, but this end is on {device}")


def _nccl(store: dist.Store, rank: int, join: JoinGroup) -> Any:
    c10d: Any = dist
    options = c10d.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=join.timeout)
    # Without this a watchdog ends the process when a peer dies. Only the constructor reads it.
    before, os.environ[_BLOCKING_WAIT] = os.environ.get(_BLOCKING_WAIT), "1"
    try:
        return c10d.ProcessGroupNCCL(store, rank, join.world_size, options)
    finally:
        del os.environ[_BLOCKING_WAIT]
        os.environ.update({} if before is None else {_BLOCKING_WAIT: before})


def _within(seconds: float, function: Callable[[], T]) -> T:
    try:
        return in_background(function).result(seconds)
    except TimeoutError:
        raise TimeoutError(f"no answer from the rest of the group for {seconds:g} s") from None
