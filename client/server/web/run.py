"""The server's start: take the port, reach an engine, and run one frontend or several."""

import logging
import signal
import socket
import sys

from hotloop.client.host import allow_descriptors
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.settings import Settings
from hotloop.client.server.web.frontend import BACKLOG, log_to_stderr, run_frontend
from hotloop.client.server.web.parent import run_frontends
from hotloop.client.server.web.remote import Remote
from hotloop.client.supervisor import Supervisor
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError

_log = logging.getLogger(__name__)
_WANTED_DESCRIPTORS = 2**16


def serve(source: EngineArgs | Remote, settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT, once the requests in progress have ended."""
    if isinstance(source, EngineArgs) and not source.multiprocess:
        raise ConfigError("--no-multiprocess is not supported: the engine would stall the server")
    if isinstance(source, EngineArgs):
        settings.check_engine(source)
    log_to_stderr()
    allow_descriptors(_WANTED_DESCRIPTORS)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading, nothing needs draining
    with _listen(settings.host, settings.port) as listener:
        url = _url(listener, settings)

        def announce(model: str) -> None:
            _log.info("serving %s at %s", model, url)

        if settings.api_server_count == 1:
            with source.attach() if isinstance(source, Remote) else ServedEngine(source) as engine:
                run_frontend(engine, settings, listener, announce)
        elif isinstance(source, Remote):
            run_frontends(source, settings, listener, announce)
        else:
            with Supervisor(source) as supervisor:
                run_frontends(Remote(supervisor.address), settings, listener, announce)


def _listen(host: str, port: int) -> socket.socket:
    """Listens at once: a port that is only bound can still be taken while the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()  # "::" takes IPv4 too
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --host or --port"
        ) from None


def _url(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
