"""Tells a busy engine from a frozen or dead one."""

import asyncio
import contextlib
import time

from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.errors import ApiError
from hotloop.protocol.errors import EngineDeadError

_WAIT_SECONDS = 0.5


class Health:
    """The core answers only between steps, so a probe may outlive the check that sent it.

    All checks share that probe, and fail once it has gone unanswered for `timeout` seconds.
    """

    def __init__(self, engine: ServedEngine, timeout: float) -> None:
        self._engine = engine
        self._timeout = timeout
        self._probe: asyncio.Task[None] | None = None
        self._sent = 0.0

    async def check(self) -> None:
        if self._probe is None or self._probe.done():
            self._probe, self._sent = asyncio.create_task(self._ask()), time.monotonic()
        answered, _ = await asyncio.wait([self._probe], timeout=_WAIT_SECONDS)
        self._engine.check_alive()
        if not answered and (silence := time.monotonic() - self._sent) > self._timeout:
            raise ApiError(
                503, f"the engine has not answered for {silence:.0f} s", code="engine_frozen"
            )

    async def _ask(self) -> None:
        with contextlib.suppress(EngineDeadError):  # `check` reports it, if anyone still waits
            await self._engine.check_health()
