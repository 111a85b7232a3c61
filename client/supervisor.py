"""`Supervisor`: starts an engine's cores, restarts those that die or hang, and admits clients."""

import contextlib
import dataclasses
import math
import os
import shutil
import socket
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import zmq
from msgspec.structs import replace

from hotloop.client.fleet.baseline import Baseline
from hotloop.client.fleet.desk import Desk
from hotloop.client.fleet.expert_group import ExpertGroup
from hotloop.client.fleet.introduction import introduce
from hotloop.client.fleet.replica import Replica
from hotloop.client.host import Background
from hotloop.client.telemetry.loggers import Monitor, StatLoggerFactory, make_loggers
from hotloop.client.transport.dealer import DealerTransport
from hotloop.protocol import address as addresses
from hotloop.protocol import cluster
from hotloop.protocol.args import EngineArgs, checked
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.endpoint import Endpoint
from hotloop.protocol.errors import ConfigError, EngineDeadError
from hotloop.protocol.supervision import ToSupervisor, Welcome

_HEARTBEAT_SECONDS = 0.5
_RESTART_POLL_SECONDS = 0.02
_EXIT_SECONDS = 30


class Supervisor:
    """Runs on a thread of its own, and returns at once. Clients may connect from then on.

    With no `bind`, `address` is a socket in a private folder. `private=True` is for an engine whose
    only client is in this process, and so has no need of the tokenizer's files.
    """

    def __init__(
        self,
        engine_args: EngineArgs,
        bind: str | None = None,
        key: str | None = None,
        *,
        private: bool = False,
        stat_loggers: Sequence[StatLoggerFactory] = (),
    ) -> None:
        args = checked(engine_args)
        if not args.multiprocess:
            raise ConfigError("an engine for other processes to attach to needs multiprocess=True")
        args = cluster.attach(args)
        loggers = make_loggers(args, stat_loggers)
        self._pid = os.getpid()
        self.key = os.urandom(32)
        """Shows a core that a call comes from this process. It is not the key of an address."""
        self._baseline = Baseline(args)
        self._replicas: list[Replica] = []
        self._error: Exception | None = None
        self._monitor: Monitor | None = None
        self._started, self._ended = threading.Event(), threading.Event()
        with contextlib.ExitStack() as resources:
            folder = addresses.private_folder()
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            bind = f"ipc://{folder}/engine" if bind is None else bind
            addresses.check_address(bind, key)
            listener, self.address = addresses.listen(bind)
            resources.enter_context(listener)
            socket_file = resources.enter_context(contextlib.ExitStack())
            if key is None:
                socket_file.callback(_remove, os.path.abspath(addresses.path_of(bind)))
            resources.callback(self._close_replicas)
            for index in range(args.data_parallel_size):
                self._replicas.append(replica := Replica(index, folder, self._baseline, self.key))
                replica.update()
            self._bell, self._ringer = map(resources.enter_context, socket.socketpair())
            shown, files = (args, {}) if private else introduce(args)
            # MessagePack has no larger integers.
            shown = dataclasses.replace(shown, seed=args.seed and args.seed % 2**64)
            welcome = Welcome(shown, files, [replica.address for replica in self._replicas], 0)
            options = addresses.server_options(self.address, key)
            endpoint: Endpoint[ToSupervisor] = Endpoint(
                self.address, listener.detach(), ToSupervisor, options
            )
            group = partial(ExpertGroup, self._replicas, self._baseline, folder, self.key)
            shared = group if args.enable_expert_parallel else None
            self._desk = Desk(endpoint, self._replicas, self._baseline, welcome, shared)
            resources.callback(self._desk.close)
            resources.callback(socket_file.close)  # once nothing listens, it may be a successor's
            if loggers:
                link = DealerTransport(self.address, addresses.client_options(self.address, key))
                self._monitor = Monitor(link, args, loggers)
                resources.callback(self._monitor.close)
            self._thread = Background("hotloop-supervisor", partial(self._run, resources.pop_all()))

    def wait_ready(self) -> EngineConfig:
        """Wait for every replica to start. If one cannot, raise the cause as its own type."""
        self._started.wait()
        self.check_alive()
        return self._config()

    def wait(self) -> None:
        """Wait until the engine is closed or beyond restarting, and raise the reason."""
        self._ended.wait()
        self.check_alive()

    def check_alive(self) -> None:
        if self._error is not None:
            raise self._error

    def hang_up(self) -> None:
        """Start closing, without waiting. Safe from any thread; does nothing in a forked child."""
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._ringer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Stop the cores and release everything. Clients' calls raise `EngineDeadError`."""
        self.hang_up()
        self._thread.join(_EXIT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, resources: contextlib.ExitStack) -> None:
        with resources:
            try:
                self._supervise()
            except Exception as error:
                self._end(error)
                raise
            if self._monitor and self._baseline.is_final:
                self._monitor.finish()
            self._end(EngineDeadError("the engine was shut down"))

    def _supervise(self) -> None:
        last_tick = time.monotonic()
        readable: list[Any] = []
        while self._bell.fileno() not in readable:
            if (elapsed := time.monotonic() - last_tick) >= _HEARTBEAT_SECONDS:
                last_tick += elapsed
                for replica in self._replicas:
                    # A longer gap means that this process was suspended, or starved of the GIL.
                    replica.tick(min(elapsed, 1.5 * _HEARTBEAT_SECONDS))
            # In this order, what a core said on its lifeline is known by the time of its reply.
            self._desk.errands.read()
            for replica in self._replicas:
                replica.update()
            self._take_stock()
            self._desk.serve(readable)
            readable = self._poll(last_tick + _HEARTBEAT_SECONDS - time.monotonic())

    def _poll(self, seconds: float) -> list[Any]:
        watched: list[Any] = [self._bell.fileno(), *self._desk.sockets]
        for replica in self._replicas:
            if replica.core is not None:
                watched.append(replica.core.lifeline.fileno())
            elif replica.status.state == "starting":
                seconds = min(seconds, _RESTART_POLL_SECONDS)
        wanted = [(each, zmq.POLLIN) for each in watched]
        return [each for each, _ in zmq.zmq_poll(wanted, max(math.ceil(seconds * 1000), 0))]

    def _take_stock(self) -> None:
        """Start-up needs every replica, and so do shared experts. Otherwise one is enough."""
        errors = [each.error for each in self._replicas if each.error and not each.is_spare]
        group = self._desk.group
        is_fatal = group or len(errors) == len(self._replicas) or not self._baseline.is_final
        if errors and is_fatal and not self._baseline.is_resizing:
            self._end(errors[0])
        elif not self._baseline.is_final and (config := self._baseline.config):
            ready = [replica for replica in self._replicas if replica.status.state == "ready"]
            if roomier := [each for each in ready if each.context > config.max_model_len]:
                for replica in roomier:  # a request must end at the same length wherever it runs
                    replica.restart()
            elif len(ready) == len(self._replicas) and (not group or group.is_formed):
                self._baseline.is_final = True
                self._desk.open(self._config(), self._baseline.args_for_core().revision)
                self._started.set()

    def _config(self) -> EngineConfig:
        assert self._baseline.config is not None
        size = sum(not replica.is_spare for replica in self._replicas)
        return replace(self._baseline.config, data_parallel_size=size)

    def _close_replicas(self) -> None:
        with contextlib.ExitStack() as stack:
            for replica in self._replicas:
                stack.callback(replica.close)

    def _end(self, error: Exception) -> None:
        self._error = self._error or error
        self._desk.fail(error)
        for replica in self._replicas:
            replica.stop()
        self._started.set()
        self._ended.set()


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
