"""Ranks that torchrun started: how each finds its place, and meets the others of its engine."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

import msgspec

from hotloop.core.executor.placement import group_timeout, listed_devices
from hotloop.core.executor.rank import machine_name
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError, EngineDeadError, ErrorInfo
from hotloop.protocol.messages import Failure
from hotloop.protocol.ranks import Setup
from hotloop.worker.device import find_device
from hotloop.worker.parallel.default_group import address_facing, join_world, world_store

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_FOR_LOGS = ("disable_log_stats", "stat_loggers", "stats_interval", "otlp_traces_endpoint")
_FREE = ("device", "seed", *_FOR_LOGS)


def local_device(args: EngineArgs) -> str:
    """The GPU that `args.device` names, or else `LOCAL_RANK`'s."""
    listed, local = listed_devices(args), int(os.environ.get("LOCAL_RANK", 0))
    if listed and local >= len(listed):
        raise ConfigError(f"device={args.device!r} lists no GPU for LOCAL_RANK={local}")
    if listed or ":" in args.device:
        return listed[local] if listed else args.device
    if find_device(args.device).kind == "cpu":
        return "cpu"
    try:
        return f"cuda:{find_device(f'cuda:{local}').index}"
    except ConfigError as error:
        raise ConfigError(
            f"LOCAL_RANK={local} has no GPU of its own: {error}. If it sees only its own, or is to "
            "share one, pass device='cuda:0'"
        ) from None


@dataclass
class Seat:
    """This process's place in its engine. The first rank's is also its `Launcher`."""

    rank: int
    size: int
    device: str
    store: Any
    patience: float
    host: str | None = None
    _has_posted: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def find(cls, args: EngineArgs) -> "Seat":
        """Each `args.ranks` consecutive processes are one engine."""
        device = local_device(args)
        try:
            rank, world = join_world(device)
        except ValueError as error:
            raise ConfigError(
                "distributed_executor_backend='external_launcher' needs torchrun, or a default "
                f"process group, or {', '.join(_VARIABLES)}: {error}"
            ) from None
        if world % args.ranks:
            raise ConfigError(
                f"the launcher started {world} processes, which is not a multiple of an engine's "
                f"{args.ranks} ranks (tensor_parallel_size x pipeline_parallel_size)"
            )
        engine, place = divmod(rank, args.ranks)
        # The store outlasts both an engine and, under an elastic launcher, its process.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        name = f"hotloop/{attempt}/{args.ranks}/{engine}"
        name += f"/{world_store(name).add(f'engines of {place}', 1)}"
        return cls(place, args.ranks, device, world_store(name), group_timeout(args))

    def meet(self) -> None:
        """Find out whether the ranks are on one machine, and so need no TCP."""
        self.store.set(f"machine {self.rank}", machine_name().encode())
        if len({self._get("machine", rank) for rank in range(self.size)}) > 1:
            if "MASTER_ADDR" not in os.environ:
                raise ConfigError("ranks on several machines need MASTER_ADDR to find their route")
            self.host = address_facing(os.environ["MASTER_ADDR"])

    def check_same(self, args: EngineArgs) -> None:
        """Only the first rank's arguments are used, so no other may ask for something else."""
        own = {f.name: getattr(args, f.name) for f in fields(args) if f.name not in _FREE}
        self.store.set(f"arguments {self.rank}", msgspec.json.encode(own, enc_hook=str))
        everyone = [msgspec.json.decode(self._get("arguments", rank)) for rank in range(self.size)]
        for rank, theirs in enumerate(everyone):
            for name, first in everyone[0].items():
                if theirs[name] != first:
                    raise ConfigError(
                        f"the ranks of an engine need the same arguments, but {name} is "
                        f"{first!r} on its rank 0 and {theirs[name]!r} on rank {rank}"
                    )

    def setup(self) -> Setup:
        """Waits for the first rank to listen."""
        if self.rank == 0:  # a wait in the store would lock our core's thread out of it
            self._has_posted.wait()
        setup = msgspec.json.decode(self._get("setup", self.rank), type=Setup | Failure)
        if isinstance(setup, Failure):
            raise setup.error.to_exception()
        setup.host, setup.device = self.host, self.device
        return setup

    def prepare(self) -> str | None:
        return self.host

    def start(self, setups: Sequence[Setup | Failure]) -> None:
        try:
            for rank, setup in enumerate(setups):
                self.store.set(f"setup {rank}", msgspec.json.encode(setup))
        finally:
            self._has_posted.set()

    def give_up(self, error: ErrorInfo) -> None:
        """Release those who still wait for their `setup`."""
        if not self._has_posted.is_set():
            self.start([Failure(error)] * self.size)

    def ending(self, rank: int, wait: float) -> None:
        return None

    def stop(self) -> None:
        """The processes are the launcher's. Each rank leaves when its line is cut."""

    def _get(self, what: str, rank: int) -> bytes:
        try:
            self.store.wait([key := f"{what} {rank}"], timedelta(seconds=self.patience))
            return self.store.get(key)
        except RuntimeError as error:
            raise EngineDeadError(
                f"not every rank started the engine within {self.patience:g} s: {error}"
            ) from None
