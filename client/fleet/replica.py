"""One replica: an address, and the succession of core processes that serve it."""

import contextlib
import dataclasses
import sys
import time

from msgspec.structs import replace

from hotloop.client.fleet.baseline import Baseline
from hotloop.client.fleet.core_process import CoreProcess, Launcher
from hotloop.client.fleet.vitals import Vitals
from hotloop.protocol.address import listen
from hotloop.protocol.errors import ConfigError, EngineDeadError, ProtocolError
from hotloop.protocol.live import LiveState
from hotloop.protocol.messages import Failure, Progress
from hotloop.protocol.supervision import AdapterBound, Beat, Loaded, OnTrial, ReplicaStatus

_FORGIVEN_SECONDS = 600


class Replica:
    """The listening socket stays open here, so every core of the replica has the same address."""

    def __init__(self, index: int, folder: str, baseline: Baseline, key: bytes) -> None:
        self.index = index
        self.is_spare = False
        """It has left an elastic group, or has yet to join. Clients see it as lost."""
        self.status = ReplicaStatus("starting")
        self.error: Exception | None = None
        """Why the replica is lost."""
        self.context = 0
        self.lacks_weights = self.is_asleep = False
        self.needs_restoring = False
        """The core has loaded, and gets no request until `open` is called."""
        self.vitals = Vitals()
        self.core: CoreProcess | None = None
        self._dying: CoreProcess | None = None
        self._baseline, self._args = baseline, baseline.args
        self._restarts = 0
        self._found_killer = False
        """A request caused the crashes, so they are forgiven once a core shows that it works."""
        self._ready_since = 0.0
        self._on_trial: int | None = None
        self._listener, self.address = listen(f"ipc://{folder}/{index}")
        count = max(self._args.data_parallel_size, index + 1)
        args = dataclasses.replace(self._args, data_parallel_size=count)
        self._launcher = Launcher(index, args, self.address, self._listener, key)
        self._label = f"Replica {index}: " if count > 1 else ""

    def update(self) -> None:
        """Act on whatever the core has said or suffered. With no core, start one."""
        try:
            if self._dying is not None and self._dying.has_exited():
                self._dying = None
            if self.core is not None:
                self._watch(self.core)
            elif self.status.state == "starting" and self._dying is None:  # its memory is free
                self._baseline.check_files()
                self.vitals, self._on_trial = Vitals(), None
                self.core = self._launcher.start(self._baseline.args_for_core())
        except (ConfigError, ProtocolError, OSError) as error:
            self._lose(error, f"the engine cannot be restored: {error}")

    def tick(self, seconds: float) -> None:
        if self.core is not None:
            self.vitals.tick(seconds, self.core.heartbeats)
            self.core.send_heartbeat()

    def probe(self) -> int:
        """Send a heartbeat, and return its number for `has_answered`."""
        if self.core is None:
            return 0
        self.core.send_heartbeat()
        return self.core.heartbeats

    def has_answered(self, heartbeat: int) -> bool:
        """A core that gave warning of being blocked is excused."""
        return self.vitals.beat.heard >= heartbeat or self.vitals.beat.activity == "blocked"

    def problem(self, timeout: float) -> str | None:
        if self.status.state == "ready":
            problem = self.vitals.problem(timeout)
            return problem and self._label + problem
        restarting = "restarting, because " if self.status.state == "starting" else ""
        return self._label + restarting + self.status.crash

    def note(self, state: LiveState) -> None:
        self.lacks_weights, self.is_asleep = bool(state.missing), bool(state.asleep)
        self.status = replace(self.status, unavailable=_unavailable(state))

    def open(self) -> None:
        self.needs_restoring, self._ready_since = False, time.monotonic()
        self.status = replace(self.status, state="ready")

    @property
    def has_loaded(self) -> bool:
        return self.needs_restoring or self.status.state == "ready"

    def restart(self, crash: str = "", blamed: int | None = None) -> None:
        """Kill the core. `update` starts the next."""
        if self.core is not None:
            self.core.kill()
            self._dying, self.core = self.core, None
        self.needs_restoring = self.lacks_weights = self.is_asleep = False
        old = self.status
        restarts = old.restarts + bool(crash)
        self.status = ReplicaStatus("starting", old.generation + 1, crash, blamed, "", restarts)

    def stop(self) -> None:
        if self.core is not None:
            self.restart(blamed=self._on_trial)
        self.status = replace(self.status, state="lost", unavailable="")

    def close(self) -> None:
        self.stop()
        self._listener.close()
        if self._dying is not None:
            self._dying.process.wait()

    def _watch(self, core: CoreProcess) -> None:
        exited = core.has_exited()  # first, so that its last words are read
        for message in core.receive():
            match message:
                case Beat():
                    self.vitals.hear(message)
                    if self._found_killer and message.has_generated:
                        self._restarts, self._found_killer = 0, False
                case OnTrial(ticket):
                    self._on_trial = ticket
                case Progress(text):
                    self.say(text)
                case Loaded(config=config):
                    self._baseline.check(message)
                    self.vitals.expect(config)
                    self.context, self.needs_restoring = config.max_model_len, True
                    if not self._baseline.is_final:
                        self.open()
                case AdapterBound(adapter):
                    self._baseline.adapters.learn(adapter, self.index)
                case Failure(error):
                    crash = f"the engine failed: {error.kind}: {error.message}"
                    return self.crashed(crash, error.to_exception())
        if exited or core.is_cut:
            self.crashed(core.describe_exit())
        elif problem := self.vitals.problem(self._args.hang_timeout, self.status.state != "ready"):
            self.crashed(problem)

    def crashed(self, crash: str, cause: Exception | None = None) -> None:
        if self.status.state != "ready":
            if isinstance(cause, ConfigError):  # another attempt would meet the same
                raise cause
        elif time.monotonic() - self._ready_since > _FORGIVEN_SECONDS:
            self._restarts = 0
        self._found_killer |= self._on_trial is not None and self._on_trial == self.status.blamed
        limit = self._args.max_restarts
        if self._restarts < limit and not self._is_trying:
            self._restarts += 1
            self.say(f"Restart {self._restarts} of at most {limit}: {crash}")
            self.restart(crash, self._on_trial)
        else:
            self._lose(cause or EngineDeadError(crash), f"{crash} (max_restarts={limit} is spent)")

    @property
    def _is_trying(self) -> bool:
        """Whether a caller is waiting to hear if the core starts."""
        return self.is_spare or self._baseline.is_resizing or not self._baseline.is_final

    def _lose(self, cause: Exception, reason: str) -> None:
        self.error = cause
        if not self._is_trying:
            self.say(f"Giving up: {reason}")
            self.error = EngineDeadError(reason)
        self.stop()
        self.status = replace(self.status, crash=reason)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # supervision outlasts a closed stderr
            print(self._label + text, file=sys.stderr, flush=True)


def _unavailable(state: LiveState) -> str:
    """Any caller of a server may read this, so it names no file."""
    if state.asleep:
        return "the engine is asleep"
    if state.missing:
        return "the engine lacks weights until they are all updated or reloaded"
    return "the engine is paused" if state.paused in ("abort", "wait") else ""
