"""The engine process and its busy loop. A supervisor runs `python -m hotloop.core.process`."""

import argparse
import gc
import importlib.metadata
import math
import os
import time
import traceback
from functools import partial
from typing import NoReturn

import msgspec
import zmq

from hotloop.core.engine import EngineCore
from hotloop.core.executor.base import Owner
from hotloop.core.lifeline import Lifeline
from hotloop.core.lockstep import Lockstep
from hotloop.core.lockstep_engine import LockstepCore
from hotloop.core.probation import Probation
from hotloop.core.starter import meet_starter
from hotloop.core.startup import make_executor
from hotloop.protocol import extend, live
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.endpoint import Endpoint
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import (
    PROTOCOL_VERSION,
    Call,
    ClientMessage,
    Failure,
    Reply,
    WorkerOperation,
)
from hotloop.protocol.supervision import AdapterBound, Loaded

_BYSTANDER_SECONDS = 5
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
            watched = [(each, zmq.POLLIN) for each in (endpoint.socket, *core.sockets)]
            patience = core.live.patience
            zmq.zmq_poll(watched, math.ceil(1000 * patience) if patience else -1)
            lifeline.activity = "stepping"
        for client, request, _ in endpoint.receive():
            if isinstance(request, Call) and (refused := extend.refusal(request.operation, key)):
                endpoint.send(client, Reply(request.id, error=ErrorInfo.of(refused)))
            elif isinstance(request, Call) and isinstance(request.operation, _SLOW_CALLS):
                with lifeline.blocked():
                    probation.handle(client, request)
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


def start_core(
    args: EngineArgs, owner: Owner, lifeline: Lifeline, lockstep: Lockstep, key: bytes
) -> EngineCore:
    # Start-up makes millions of lasting objects. Collecting among them would slow it down, and
    # later stall a step.
    gc.disable()
    with lifeline.blocked():
        in_step = partial(LockstepCore, lockstep, lifeline, key)
        kind = in_step if args.enable_expert_parallel else EngineCore
        core = kind(args, owner.report, make_executor(args, owner), owner.replica)
    core.adapters.on_bound = lambda adapter: lifeline.send(AdapterBound(adapter))
    gc.freeze()
    gc.enable()
    lifeline.send(Loaded(PROTOCOL_VERSION, core.config, importlib.metadata.version("torch")))
    return core


def die(lifeline: Lifeline, lockstep: Lockstep, error: Exception) -> NoReturn:
    """Called on any thread."""
    if lockstep.has_lost_a_peer():
        time.sleep(_BYSTANDER_SECONDS)  # so that the supervisor blames the core that went first
    lifeline.send(Failure(ErrorInfo.of(error)))
    os._exit(1)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", required=True, help="ipc://, in a folder to remove at exit")
    parser.add_argument("--listener", required=True, type=int, help="the fd that listens there")
    parser.add_argument("--lifeline", required=True, type=int, help="exit when this fd closes")
    parser.add_argument("--replica", required=True, type=int, help="which replica this is")
    parser.add_argument("--args", required=True, help="EngineArgs as JSON")
    options = parser.parse_args()

    key = meet_starter(options.lifeline)
    folder = os.path.dirname(options.address.removeprefix("ipc://"))
    lifeline, lockstep = Lifeline(options.lifeline, folder), Lockstep()
    fail = partial(die, lifeline, lockstep)
    owner = Owner(lifeline.report, options.replica, folder, fail, lifeline.add_cpu_seconds)
    os.set_inheritable(options.listener, False)
    core = None
    try:
        endpoint: Endpoint[ClientMessage] = Endpoint(
            options.address, options.listener, ClientMessage
        )
        args = msgspec.json.decode(options.args, type=EngineArgs)
        core = start_core(args, owner, lifeline, lockstep, key)
        busy_loop(core, endpoint, lifeline, key)
    except Exception as error:
        if core is not None and not lockstep.has_lost_a_peer():
            traceback.print_exc()  # a restart will hide it from the caller
        die(lifeline, lockstep, error)


if __name__ == "__main__":
    main()
