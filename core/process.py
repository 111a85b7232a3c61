"""The engine process and its busy loop. A supervisor runs `python -m hotloop.core.process`."""

import argparse
import gc
import os
import sys
import time
import traceback
from typing import NoReturn

import msgspec

from hotloop.core.engine import EngineCore
from hotloop.core.lifeline import Lifeline
from hotloop.core.probation import Probation
from hotloop.core.starter import meet_starter
from hotloop.protocol import extend, live
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.endpoint import Endpoint
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import (
    PROTOCOL_VERSION,
    Call,
    ClientMessage,
    Failure,
    Progress,
    Reply,
    WorkerOperation,
)
from hotloop.protocol.supervision import AdapterBound, Loaded

_SLOW_CALLS = WorkerOperation | live.Restore | live.ReloadWeights


def busy_loop(
    core: EngineCore, endpoint: Endpoint[ClientMessage], lifeline: Lifeline, key: bytes
) -> NoReturn:
    """Read what has arrived, step, and send. With nothing to do, block on the socket."""
    probation = Probation(core, lifeline.send)
    totals = lifeline.totals = core.scheduler.totals
    while True:
        if not core.has_work and not probation.can_admit:
            lifeline.activity = "idle"
            endpoint.socket.poll(_milliseconds_to_wait(core))
            lifeline.activity = "stepping"
        for client, request, _ in endpoint.receive():
            if isinstance(request, Call) and (refused := extend.refusal(request.operation, key)):
                endpoint.send(client, Reply(request.id, error=ErrorInfo.of(refused)))
            elif isinstance(request, Call) and isinstance(request.operation, _SLOW_CALLS):
                with lifeline.blocked():
                    core.handle(client, request)
            else:
                probation.handle(client, request)
        if probation.is_active:
            probation.admit()
        core.step()
        for client, message in core.take_messages():
            endpoint.send(client, message)
            if probation.is_active:
                probation.observe(client, message)
        for client in endpoint.take_gone():
            probation.drop_client(client)
        totals.progress += 1


def _milliseconds_to_wait(core: EngineCore) -> int | None:
    weights = core.live.weights
    return max(int((weights.deadline - time.monotonic()) * 1000), 1) if weights.updates else None


def start_core(args: EngineArgs, replica: int, lifeline: Lifeline) -> EngineCore:
    # Start-up makes millions of lasting objects. Collecting among them would slow it down, and
    # later stall a step.
    gc.disable()
    with lifeline.blocked():
        if args.data_parallel_size > 1:
            from hotloop.core.executor.placement import device_of  # imports torch

            args.device = device_of(replica, args)
        core = EngineCore(args, lambda text: lifeline.send(Progress(text)), replica=replica)
    core.adapters.on_bound = lambda adapter: lifeline.send(AdapterBound(adapter))
    gc.freeze()
    gc.enable()
    lifeline.send(Loaded(PROTOCOL_VERSION, core.config, str(sys.modules["torch"].__version__)))
    return core


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", required=True, help="ipc://, in a folder to remove at exit")
    parser.add_argument("--listener", required=True, type=int, help="the fd that listens there")
    parser.add_argument("--lifeline", required=True, type=int, help="exit when this fd closes")
    parser.add_argument("--replica", required=True, type=int, help="which replica this is")
    parser.add_argument("--args", required=True, help="EngineArgs as JSON")
    options = parser.parse_args()

    key = meet_starter(options.lifeline)
    lifeline = Lifeline(options.lifeline, os.path.dirname(options.address.removeprefix("ipc://")))
    os.set_inheritable(options.listener, False)
    core = None
    try:
        endpoint: Endpoint[ClientMessage] = Endpoint(
            options.address, options.listener, ClientMessage
        )
        args = msgspec.json.decode(options.args, type=EngineArgs)
        core = start_core(args, options.replica, lifeline)
        busy_loop(core, endpoint, lifeline, key)
    except Exception as error:
        if core is not None:  # a restart will hide it from the caller
            traceback.print_exc()
        lifeline.send(Failure(ErrorInfo.of(error)))
    os._exit(1)


if __name__ == "__main__":
    main()
