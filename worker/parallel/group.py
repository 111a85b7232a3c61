"""Process groups as plain objects, apart from torch.distributed's default one."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotloop.protocol.config import DeviceInfo
from hotloop.protocol.errors import ConfigError
from hotloop.worker.device import torch_device

_LARGE_ELEMENTS = 2**22
c10d: Any = dist


def connect_gloo(store: Any, rank: int, size: int, host: str, timeout: float) -> Any:
    """A gloo backend that listens on `host` alone, which only torch's private options allow."""
    options = c10d.ProcessGroupGloo._Options()
    options._devices = [c10d.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = timedelta(seconds=timeout)
    return c10d.ProcessGroupGloo(store, rank, size, options)


class GroupError(RuntimeError):
    """A collective failed, nearly always because another rank did. The group is of no more use."""


@dataclass(frozen=True)
class Wiring:
    """How this rank reaches the others. All of its groups are made with it."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    backend: str = "gloo"
    host: str = "127.0.0.1"
    """The only address that gloo listens on."""
    timeout: float = 600.0
    """The longest wait for the others, in seconds."""

    @classmethod
    def of(cls, device: DeviceInfo, timeout: float, host: str | None = None) -> "Wiring":
        """NCCL refuses two ranks on one GPU, so those go through the host."""
        backend = "nccl" if device.kind == "cuda" and device.sharers == 1 else "gloo"
        return cls(torch_device(device), backend, host or cls.host, timeout)


class Group:
    """Collectives on contiguous tensors, in stream order. Under NCCL, graphs can capture them.

    Under gloo a GPU's tensors pass through the host, and the call waits for the device.
    """

    def __init__(self, backend: Any = None) -> None:
        """backend: a `ProcessGroupGloo` or `ProcessGroupNCCL`, or None for a group of one."""
        self._backend = backend
        self._is_nccl = backend is not None and backend.name() == "nccl"
        self.rank: int = backend.rank() if backend else 0
        self.size: int = backend.size() if backend else 1

    @classmethod
    def connect(cls, store: Any, name: str, rank: int, size: int, wiring: Wiring) -> "Group":
        """Wait for the others who give this name, which must be new to the store."""
        if size == 1:
            return cls()
        store = dist.PrefixStore(name, store)
        if wiring.backend != "nccl":
            with _failing("connecting"):
                return cls(connect_gloo(store, rank, size, wiring.host, wiring.timeout))
        if not dist.is_nccl_available():
            raise ConfigError(f"several GPUs need NCCL, which PyTorch {torch.__version__} lacks")
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=wiring.timeout)
        with _failing("connecting"):
            torch.cuda.set_device(wiring.device)
            group = cls(c10d.ProcessGroupNCCL(store, rank, size, options))
        group._exercise(wiring.device)
        return group

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        """The "sum", "max" or "min", in place. Every rank gets the same bits."""
        if self.size > 1:
            options = c10d.AllreduceOptions()
            options.reduceOp = getattr(dist.ReduceOp, op.upper())
            staged = self._staged(tensor)
            self._run("allreduce", options, [staged])
            _fill(tensor, staged)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[size, *tensor.shape]"""
        if self.size == 1:
            return tensor[None]
        staged = self._staged(tensor)
        out = staged.new_empty((self.size, *tensor.shape))
        options = torch._C._distributed_c10d.AllgatherOptions()
        self._run("_allgather_base", options, _bytes(out), _bytes(staged))
        return out.to(tensor.device)

    def reduce_scatter(self, tensor: Tensor) -> Tensor:
        """tensor: [size, ...]. Returns the sum of every rank's `tensor[self.rank]`."""
        if self.size == 1:
            return tensor[0]
        staged = self._staged(tensor)
        out = staged.new_empty(tensor.shape[1:])
        options = c10d.ReduceScatterOptions()
        self._run("_reduce_scatter_base", options, out.view(-1), staged.view(-1))
        return out.to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            options = c10d.BroadcastOptions()
            options.rootRank = source
            staged = self._staged(tensor)
            self._run("broadcast", options, [_bytes(staged)])
            _fill(tensor, staged)

    def send(self, tensor: Tensor, to: int) -> "Sending":
        """Start sending. The tensor must not change until the result's `wait()` has returned.

        The first exchange of two ranks under NCCL connects them, and so waits for the receiver.
        """
        with _failing("send"):
            return Sending(self._open().send([_bytes(self._staged(tensor))], to, 0))

    def receive(self, tensor: Tensor, source: int) -> None:
        staged = tensor if self._reaches(tensor) else torch.empty_like(tensor, device="cpu")
        with _failing("receive"):
            self._open().recv([_bytes(staged)], source, 0).wait()
        _fill(tensor, staged)

    def close(self) -> None:
        """Leave without waiting for anyone, so it also serves to abort. May be called twice.

        Synchronize first if collectives in flight should finish, and drop the graphs that
        captured any: NCCL keeps its communicator for as long as they live.
        """
        backend, self._backend = self._backend, None
        if backend is not None and self._is_nccl:
            backend.abort()

    def _run(self, name: str, options: Any, *arguments: Any) -> None:
        options.asyncOp = False  # NCCL then uses the current stream, and has nothing to wait for
        with _failing(name.strip("_")):
            if work := getattr(self._open(), name)(*arguments, options):
                work.wait()

    def _open(self) -> Any:
        if self._backend is None:
            raise RuntimeError("the group is closed")
        return self._backend

    def _reaches(self, tensor: Tensor) -> bool:
        return self._is_nccl or tensor.is_cpu

    def _staged(self, tensor: Tensor) -> Tensor:
        return tensor if self._reaches(tensor) else tensor.cpu()

    def _exercise(self, device: torch.device) -> None:
        """NCCL connects each algorithm on first use, and picks one by size. Capture is too late."""
        for elements in (1, _LARGE_ELEMENTS // self.size):
            tensor = torch.zeros(self.size, elements, device=device)
            self.all_reduce(tensor)
            self.all_gather(self.reduce_scatter(tensor))
            self.broadcast(tensor, 0)
        torch.cuda.synchronize(device)


@dataclass
class Sending:
    _work: Any

    def wait(self) -> None:
        with _failing("send"):
            self._work.wait()


@dataclass
class Ranks:
    """A worker's place in its replica. A group may be replaced between steps."""

    tensor: Group = field(default_factory=Group)
    """The ranks of its stage."""
    pipeline: Group = field(default_factory=Group)
    """Its counterpart in each stage."""
    replica: int = 0
    wiring: Wiring = field(default_factory=Wiring)

    def connect(self, store: Any, rank: int, tensor: int, stages: int) -> None:
        stage, place = divmod(rank, tensor)
        self.tensor = Group.connect(store, f"stage {stage}", place, tensor, self.wiring)
        self.pipeline = Group.connect(store, f"place {place}", stage, stages, self.wiring)

    def close(self) -> None:
        """Both at once: under NCCL, one abort may wait for a collective of the other group."""
        if self.wiring.backend == "nccl" and self.tensor.size > 1 and self.pipeline.size > 1:
            (other := threading.Thread(target=self.pipeline.close, daemon=True)).start()
            self.tensor.close()
            other.join()
        else:
            self.tensor.close()
            self.pipeline.close()

    @property
    def rank(self) -> int:
        return self.pipeline.rank * self.tensor.size + self.tensor.rank

    @property
    def size(self) -> int:
        return self.pipeline.size * self.tensor.size

    @property
    def is_first(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last(self) -> bool:
        """Whether its stage samples."""
        return self.pipeline.rank == self.pipeline.size - 1


def serve_store(host: str, timeout: float, port: int = 0) -> Any:
    """A store for ranks on several machines. It listens only on `host`, and lives while held."""
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((host, port), family=family)
    port, limit = listener.getsockname()[1], timedelta(seconds=timeout)
    return dist.TCPStore(
        host, port, None, True, limit, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def open_store(address: str, timeout: float) -> Any:
    """address: the path of a file in a private folder, or a served store's HOST:PORT."""
    limit = timedelta(seconds=timeout)
    if address.startswith("/"):
        store = dist.FileStore(address, -1)
        store.set_timeout(limit)
        return store
    host, _, port = address.rpartition(":")
    with _failing("connecting"):
        return dist.TCPStore(host, int(port), timeout=limit, wait_for_workers=False)


@contextlib.contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise GroupError(f"{what} among the ranks failed: {error}") from None


def _bytes(tensor: Tensor) -> Tensor:
    """Backends know few types, and moving data needs none."""
    return tensor.view(-1).view(torch.uint8)


def _fill(tensor: Tensor, staged: Tensor) -> None:
    if staged is not tensor:
        tensor.copy_(staged)
