"""The server's life: take the port, load the model, serve, and drain on a signal."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop

from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.service import Service
from hotloop.client.server.web.app import build_app
from hotloop.client.server.web.settings import Settings
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError

_log = logging.getLogger(__name__)
_BACKLOG = 4096
_FLUSH_SECONDS = 3
# Longer than clients keep an idle connection, or they would reuse one as we close it.
_KEEP_ALIVE_SECONDS = 75


def serve(args: EngineArgs, settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in progress have ended."""
    if not args.multiprocess:
        raise ConfigError("--no-multiprocess is not supported: the engine would stall the server")
    _log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading, nothing needs draining
    with _listen(settings.host, settings.port) as listener, ServedEngine(args) as engine:
        names = settings.served_model_name or [args.model]
        service = Service(engine, names, settings.max_num_queued_reqs)
        gc.freeze()  # a collection among the tokenizer's lasting objects would stall every stream
        uvloop.run(_serve(service, settings, listener))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would close the port at once, and end by raising the signal."""
        yield


async def _serve(service: Service, settings: Settings, listener: socket.socket) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    server = _Server(_uvicorn_config(service, settings))

    async def stop_on_signal() -> None:
        await signals.get()
        try:
            await _drain(service, settings.shutdown_timeout, signals)
        finally:
            server.should_exit = True

    stopper = asyncio.create_task(stop_on_signal())
    _log.info("serving %s at %s", service.model(None).id, _url(listener, settings))
    try:
        await server.serve([listener])
    finally:
        stopper.cancel()


async def _drain(service: Service, timeout: float, signals: asyncio.Queue[None]) -> None:
    drained = asyncio.create_task(service.admission.drain())
    again = asyncio.create_task(signals.get())
    _log.info("shutting down: requests in progress have %g s to finish", timeout)
    await asyncio.wait([drained, again], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    again.cancel()
    if drained.cancel():
        _log.warning("ending the requests that are still in progress")
        service.engine.shutdown()  # each then tells its caller


def _listen(host: str, port: int) -> socket.socket:
    """Listens at once: a port that is only bound can still be taken while the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None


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
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=settings.ssl_cert_reqs,
    )


def _url(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("hotloop: %(message)s"))
    for name, level in (("hotloop", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
