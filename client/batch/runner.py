"""Runs rows through a `Service`: enough at once to fill the engine, and no more."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

from hotloop.client.batch import outcomes
from hotloop.client.batch.outcomes import Outcome
from hotloop.client.batch.rows import ROUTES, Row
from hotloop.client.server.errors import ApiError
from hotloop.client.server.service import Service
from hotloop.protocol.errors import EngineDeadError, InvalidRequestError

_WINDOW_BYTES = 2**27
_QUEUE_FULL = 429


class Runner:
    def __init__(self, service: Service, window: int, record: Callable[[Outcome], None]) -> None:
        """window: the most rows in flight."""
        self._service = service
        self._window = _Window(window)
        self._record = record
        self._row_ended = asyncio.Event()

    async def run(self, rows: Iterator[Row]) -> None:
        """If the engine stops, the rows in flight get no outcome, so that a later run does them."""
        arrivals: asyncio.Queue[Row | Exception | None] = asyncio.Queue()
        # A daemon, since it may be waiting on a pipe when the run is interrupted.
        arguments = (rows, asyncio.get_running_loop(), arrivals)
        threading.Thread(target=self._read, args=arguments, daemon=True).start()
        try:
            async with asyncio.TaskGroup() as group:
                while isinstance(arrival := await arrivals.get(), Row):
                    group.create_task(self._settle(arrival))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._window.close()
        if arrival is not None:
            raise arrival

    def _read(
        self,
        rows: Iterator[Row],
        loop: asyncio.AbstractEventLoop,
        arrivals: asyncio.Queue[Row | Exception | None],
    ) -> None:
        end = None
        try:
            for row in rows:
                if not self._window.enter(len(row.body)):
                    return
                loop.call_soon_threadsafe(arrivals.put_nowait, row)
        except Exception as error:
            end = error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrivals.put_nowait, end)

    async def _settle(self, row: Row) -> None:
        try:
            if row.problem is not None:
                outcome = outcomes.broken(row, *row.problem)
            else:
                outcome = outcomes.answered(row, await self._answer(row))
        except EngineDeadError:
            raise
        except Exception as error:
            outcome = outcomes.refused(row, ApiError.of(error))
        self._record(outcome)
        self._window.leave(len(row.body))
        self._row_ended.set()
        self._row_ended.clear()

    async def _answer(self, row: Row) -> object:
        request = await self._service.parse(row.body, ROUTES[row.url])
        if getattr(request, "stream", None):
            raise InvalidRequestError("stream", "a batch cannot stream")
        while True:
            try:
                async with self._service.answer(request) as reply:
                    return reply
            except ApiError as error:  # rows with many samples fill the queue before the window
                if error.status != _QUEUE_FULL:
                    raise
            await self._row_ended.wait()


class _Window:
    """Holds the reading thread back while the rows in flight are too many, or too large."""

    def __init__(self, rows: int) -> None:
        self._rows, self._bytes = rows, _WINDOW_BYTES
        self._closed = False
        self._changed = threading.Condition()

    def enter(self, size: int) -> bool:
        """False once the run has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or min(self._rows, self._bytes) > 0)
            self._rows, self._bytes = self._rows - 1, self._bytes - size
            return not self._closed

    def leave(self, size: int) -> None:
        with self._changed:
            self._rows, self._bytes = self._rows + 1, self._bytes + size
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
