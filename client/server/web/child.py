"""A frontend in a process of its own, run by `parent` as `python -m` with a socket's number."""

import contextlib
import os
import socket
import sys
import threading

import msgspec

from hotloop.client.server.admission import Ledger
from hotloop.client.server.settings import Settings
from hotloop.client.server.web.frontend import log_to_stderr, run_frontend
from hotloop.client.server.web.remote import Remote
from hotloop.protocol.errors import ErrorInfo, HotloopError


class Orders(msgspec.Struct):
    """The first line on the lifeline. It holds keys, which a command line would show to all."""

    settings: Settings
    remote: Remote
    listener: int
    ledger: int
    """This and `listener` are inherited descriptors."""
    index: int = 0


class Report(msgspec.Struct):
    """A line to the parent: the model's name once it is served, or why it cannot be."""

    model: str = ""
    error: ErrorInfo | None = None


def main(lifeline: socket.socket) -> int:
    def report(news: Report) -> None:
        lifeline.sendall(msgspec.json.encode(news) + b"\n")

    if not (line := lifeline.makefile("rb").readline()):
        return 1
    orders = msgspec.json.decode(line, type=Orders)
    threading.Thread(target=_exit_with_parent, args=[lifeline], daemon=True).start()
    log_to_stderr()
    settings, listener = orders.settings, socket.socket(fileno=orders.listener)
    ledger = Ledger(settings.api_server_count, orders.ledger)
    try:
        with orders.remote.attach() as engine:
            run_frontend(
                engine, settings, listener, lambda name: report(Report(name)), ledger, orders.index
            )
    except HotloopError as error:
        report(Report(error=ErrorInfo.of(error)))
        return 1
    return 0


def _exit_with_parent(lifeline: socket.socket) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))
