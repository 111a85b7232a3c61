"""The `hotloop` command with what tests need beside it: the engine's load, and planted faults."""

import socket
import sys
import threading

from hotloop.client import cli
from hotloop.client.server import chat, conversation
from hotloop.client.server.web import app, routes, run

FAULT = "a secret detail"

app.ROUTES = (*routes.ROUTES, routes.Route("probe", "/probe", "", None, needs_key=False))
_render, _write_chunks = conversation.Template.render, chat.ChatGeneration._write_chunks
_listen = run._listen
_seen = {}


async def probe(self):
    stats = await self._service.engine.get_stats()
    held = self._service.admission.held
    return {"stats": stats, "held": held, "source": cli.__file__} | _seen


def render(self, request):
    _seen["rendered_on"] = threading.current_thread().name
    if getattr(request, "user", None) == "fail early":
        raise KeyError(FAULT)
    return _render(self, request)


def write_chunks(self, position, output, ready):
    _seen["trace_headers"] = output.metrics.trace_headers
    if self._head[0].endswith("fail-late") and self._opened:
        raise KeyError(FAULT)
    _write_chunks(self, position, output, ready)


def listen(host, port):
    """With a small buffer, which a client that does not read soon fills."""
    listener = _listen(host, port)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
    return listener


app._Queries.probe, run._listen = probe, listen
conversation.Template.render, chat.ChatGeneration._write_chunks = render, write_chunks
sys.exit(cli.main())
