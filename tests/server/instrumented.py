"""The `hotloop` command with what tests need beside it: the engine's load, and planted faults."""

import sys
import threading

from hotloop.client import cli
from hotloop.client.server import chat, conversation
from hotloop.client.server.web import app, routes

FAULT = "a secret detail"

app.ROUTES = (*routes.ROUTES, routes.Route("probe", "/probe", "", None, needs_key=False))
_render, _write_chunks = conversation.render, chat.ChatGeneration._write_chunks
_rendered_on = []


async def probe(self):
    stats = await self._service.engine.get_stats()
    held = self._service.admission._held
    return {"stats": stats, "held": held, "rendered_on": _rendered_on, "source": cli.__file__}


def render(request, tokenizer):
    _rendered_on[:] = [threading.current_thread().name]
    if getattr(request, "user", None) == "fail early":
        raise KeyError(FAULT)
    return _render(request, tokenizer)


def write_chunks(self, *args):
    if self._head[0].endswith("fail-late") and self._opened:
        raise KeyError(FAULT)
    _write_chunks(self, *args)


app._Queries.probe = probe
conversation.render, chat.ChatGeneration._write_chunks = render, write_chunks
sys.exit(cli.main())
