"""Drives a session from an event loop, with no thread or task of its own."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

from hotloop.client.session import Session
from hotloop.protocol.errors import EngineDeadError


class LoopDriver:
    """Attaches to whichever loop uses the engine, and moves on when that loop has stopped."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop: asyncio.AbstractEventLoop | None = None
        self._descriptors: list[int] = []
        self._events: set[asyncio.Event] = set()
        self._poll_scheduled = False

    @contextlib.contextmanager
    def event(self) -> Iterator[asyncio.Event]:
        """An event to pass to `wait`, which the engine's death also sets."""
        self.attach()
        event = asyncio.Event()
        self._events.add(event)
        try:
            yield event
        finally:
            self._events.discard(event)

    async def wait(self, event: asyncio.Event) -> None:
        if not event.is_set():
            self._session.check_alive()
            await event.wait()
        event.clear()

    def attach(self) -> None:
        self._session.check_alive()
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError("this AsyncLLM is in use by the event loop of another thread")
        self._detach()
        # Copies, so that a shutdown from another thread closes nothing that the loop is watching.
        self._descriptors = [os.dup(fd) for fd in self._session.transport.descriptors]
        self._loop, self._poll_scheduled = loop, False
        for descriptor in self._descriptors:
            loop.add_reader(descriptor, self._poll)

    def poll_soon(self) -> None:
        """Due after every send, which may have consumed the signal of a message's arrival."""
        if not self._poll_scheduled and self._loop is not None and not self._loop.is_closed():
            self._poll_scheduled = True
            self._loop.call_soon(self._poll)

    def close(self) -> None:
        """Wake every waiter and let go of the loop. Safe from any thread."""
        if (loop := self._loop) is None or self._session.is_forked:
            return
        if loop.is_running():
            loop.call_soon_threadsafe(self._stop)
        elif loop.is_closed():
            self._detach()
        else:
            self._stop()

    def _poll(self) -> None:
        self._poll_scheduled = False
        try:
            if self._session.poll():
                self.poll_soon()  # applying messages can send aborts
        except EngineDeadError:
            self._stop()

    def _stop(self) -> None:
        for event in self._events:
            event.set()
        self._detach()

    def _detach(self) -> None:
        loop, descriptors = self._loop, self._descriptors
        self._loop, self._descriptors = None, []
        for descriptor in descriptors:
            if loop is not None and not loop.is_closed():
                loop.remove_reader(descriptor)
            os.close(descriptor)
