"""One frontend's life: serve on a socket until a signal or the engine's end, and then drain."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator

import uvicorn
import uvloop

from hotloop.client.server.admission import Ledger
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.service import Service
from hotloop.client.server.settings import Settings
from hotloop.client.server.web.app import build_app
from hotloop.client.speech.audio import missing_modules

BACKLOG = 4096

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 3
_WATCH_SECONDS = 0.5
# libuv accepts one connection for each descriptor in a turn of the loop, and a turn that writes to
# hundreds of streams takes milliseconds.
_ACCEPTORS = 16
# Longer than clients keep an idle connection, or they would reuse one as we close it.
_KEEP_ALIVE_SECONDS = 75


def run_frontend(
    engine: ServedEngine,
    settings: Settings,
    listener: socket.socket,
    on_ready: Callable[[str], None],
    ledger: Ledger | None = None,
    index: int = 0,
) -> None:
    """`on_ready` gets the model's name. Raises `EngineDeadError` if the engine stops for good."""
    service = Service(engine, settings, ledger, index)
    hears = "transcription" in engine.config.model.tasks
    if hears and index == 0 and (missing := " and ".join(missing_modules())):
        _log.warning("uploads will be refused without %s: pip install 'hotloop[audio]'", missing)
    _tune_interpreter()
    uvloop.run(_serve(service, settings, listener, on_ready))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("hotloop: %(message)s"))
    for name, level in (("hotloop", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False


def _tune_interpreter() -> None:
    gc.freeze()  # a collection among the tokenizer's lasting objects would stall every stream
    # One step's deltas alone pass the usual threshold, and reference counts free all of them.
    gc.set_threshold(50_000)
    # A tokenizing thread waits this long for a busy loop, each time that it releases the GIL.
    sys.setswitchinterval(0.0005)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would close the port at once, and end by raising the signal."""
        yield


async def _serve(
    service: Service, settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    stop, hurry = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    # SIGTERM never hurries, since a process manager and our own parent may each send one.
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: (hurry if stop.is_set() else stop).set())
    await service.catalog.start(settings.lora_modules or ())
    server = _Server(_uvicorn_config(service, settings))

    async def end() -> None:
        try:
            while not await _is_set_within(stop, _WATCH_SECONDS):
                service.engine.check_alive()
            await _drain(service, settings.shutdown_timeout, hurry)
        finally:
            server.should_exit = True

    ending = asyncio.create_task(end())
    on_ready(service.catalog.names[0])
    try:
        await server.serve(acceptors(listener))
        await ending
    finally:
        ending.cancel()


def acceptors(listener: socket.socket) -> list[socket.socket]:
    # `dup` sets the mode that all processes share. If it were blocking for even a moment, another
    # frontend's loop could stop in `accept` until the next connection.
    listener.setblocking(False)
    return [listener.dup() for _ in range(_ACCEPTORS)]


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


async def _drain(service: Service, timeout: float, hurry: asyncio.Event) -> None:
    drained = asyncio.create_task(service.admission.drain())
    hurried = asyncio.create_task(hurry.wait())
    _log.info("shutting down: requests in progress have %g s to finish", timeout)
    await asyncio.wait([drained, hurried], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    hurried.cancel()
    if drained.cancel():
        _log.warning("ending the requests that are still in progress")
        service.engine.shutdown()  # each then tells its caller


def _uvicorn_config(service: Service, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        build_app(service, settings),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=settings.ssl_cert_reqs,
    )
