"""Tells a busy core from a frozen or stuck one, by its answers to heartbeats."""

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.supervision import Beat

_PATIENCE = 20
"""How many times the usual timeout slow but legitimate work may take."""
_COMPUTING_SHARE = 0.02
"""Of a CPU core. Answering heartbeats takes far less, and a step on a crowded machine more."""
_SLOWEST_CPU = 4e9
"""Tokens times bytes of weights in a second."""


class Vitals:
    """Its clocks run only in `tick`, so time that the supervisor spent suspended does not count."""

    def __init__(self) -> None:
        self.beat = Beat(0, "blocked", 0, 0.0)
        self._longest_cpu_step: float | None = None
        self._since_beat = 0.0
        self._silent = 0.0
        """Since a heartbeat went unanswered."""
        self._stalled = 0.0
        """Since the loop last made progress or had nothing to do."""
        self._resting = 0.0
        """The same, or since the core last computed anything if that is later."""
        self._cpu_seconds = 0.0

    def expect(self, config: EngineConfig) -> None:
        # Waiting for a GPU spins, so there the use of CPU time says nothing about progress.
        if config.device.kind == "cpu" and config.memory:
            work = config.max_num_batched_tokens * config.memory.weights
            self._longest_cpu_step = work / _SLOWEST_CPU

    def tick(self, seconds: float, heartbeats: int) -> None:
        self._since_beat += seconds
        if heartbeats > self.beat.heard:
            self._silent += seconds

    def hear(self, beat: Beat) -> None:
        self._stalled += self._since_beat
        self._resting += self._since_beat
        last, self.beat, self._since_beat, self._silent = self.beat, beat, 0.0, 0.0
        moved = (beat.activity, beat.progress) != (last.activity, last.progress)
        if moved or beat.activity == "idle":
            self._stalled = 0.0
        computed = beat.cpu_seconds - self._cpu_seconds
        if not self._stalled or computed > _COMPUTING_SHARE * max(self._resting, 1):
            self._resting, self._cpu_seconds = 0.0, beat.cpu_seconds

    def problem(self, timeout: float, loading: bool = False) -> str | None:
        """What has been wrong for longer than `timeout` allows."""
        allowed = timeout * _PATIENCE if self.beat.activity == "blocked" else timeout
        if self._silent > allowed:
            return f"the engine process has not answered for {self._silent:.0f} s"
        if loading:  # a download takes as long as it takes
            return None
        if self._longest_cpu_step is not None and self._resting <= max(timeout, 1):
            allowed = max(timeout * _PATIENCE, self._longest_cpu_step)
        if self._stalled > allowed:
            return f"the engine process has been stuck in one step for {self._stalled:.0f} s"
        return None
