"""The engine process and its busy loop. A client starts it as `python -m hotloop.core.process`."""

import argparse
import gc
from typing import NoReturn

import msgspec

from hotloop.core.endpoint import Endpoint
from hotloop.core.engine import EngineCore
from hotloop.core.lifeline import exit_with_parent
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import EngineDeadError, ErrorInfo
from hotloop.protocol.messages import PROTOCOL_VERSION, Failure, Progress, Ready


def busy_loop(core: EngineCore, endpoint: Endpoint) -> NoReturn:
    """Read what has arrived, step, and send. With nothing to do, block on the socket."""
    while True:
        for client, request in endpoint.receive(wait=not core.has_work):
            core.handle(client, request)
        core.step()
        for client, message in core.take_messages():
            endpoint.send(client, message)


def start_core(args: str, endpoint: Endpoint) -> EngineCore:
    def report(text: str) -> None:
        endpoint.announce(Progress(text))
        refuse(endpoint, EngineDeadError("the engine is not ready; wait for Ready"), wait=False)

    # Start-up makes millions of lasting objects. Collecting among them would slow it down, and
    # later stall a step.
    gc.disable()
    core = EngineCore(msgspec.json.decode(args, type=EngineArgs), report)
    gc.freeze()
    gc.enable()
    endpoint.announce(Ready(PROTOCOL_VERSION, core.config))
    return core


def refuse(endpoint: Endpoint, error: Exception, wait: bool) -> None:
    """Complete handshakes, and answer anything else with `error`."""
    for client, _ in endpoint.receive(wait):
        endpoint.send(client, Failure(ErrorInfo.of(error)))


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", required=True, help="the ipc:// address to bind")
    parser.add_argument("--lifeline", required=True, type=int, help="exit when this fd closes")
    parser.add_argument("--args", required=True, help="EngineArgs as JSON")
    options = parser.parse_args()

    exit_with_parent(options.lifeline, options.address.removeprefix("ipc://"))
    endpoint = Endpoint(options.address)
    try:
        busy_loop(start_core(options.args, endpoint), endpoint)
    except Exception as error:
        # Stay until the lifeline closes: an exit now could overtake the message with the cause.
        endpoint.announce(Failure(ErrorInfo.of(error)))
        while True:
            refuse(endpoint, error, wait=True)


if __name__ == "__main__":
    main()
