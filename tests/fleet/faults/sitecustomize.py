"""Plants faults in every core that has this folder on its path. A request's salt sets one off."""

import os
import signal
import sys
import time
from pathlib import Path


def once(marker):
    first = not Path(marker).exists()
    Path(marker).touch()
    return first


def suffer(request):
    match (request.cache_salt or "").split(" ", 1):
        case ["kill", tokens] if len(request.tokens) - request.prompt_len >= int(tokens):
            os.kill(os.getpid(), signal.SIGKILL)
        case ["raise", marker] if once(marker):
            raise RuntimeError("a planted fault")
        case ["sleep", marker] if once(marker):
            time.sleep(3600)
        case ["compute", marker] if once(marker):
            while not Path(marker).read_text():
                sum(range(10_000))


if "hotloop.core.process" in sys.orig_argv:
    from msgspec.structs import replace

    from hotloop.core import memory_plan
    from hotloop.core.engine import EngineCore
    from hotloop.protocol import validate

    def step(core, step=EngineCore.step):
        step(core)
        for run in core.scheduler.running:
            suffer(run.request)

    def check_request(request, config, check_request=validate.check_request):
        if request.cache_salt == "slow to check":
            time.sleep(0.05)
        check_request(request, config)

    def size_cache(args, config, memory, report, size_cache=memory_plan.size_cache):
        """A file beside the checkpoint says for how many blocks this replica has memory."""
        replica = sys.orig_argv[sys.orig_argv.index("--replica") + 1]
        if (limit := Path(config.model.folder, f"blocks-{replica}")).exists():
            memory = replace(memory, available=int(limit.read_text()) * memory.block)
        return size_cache(args, config, memory, report)

    def call(core, operation, reply, call=EngineCore._call):
        """A file beside the checkpoint, such as ReloadWeights-1, spoils one replica's next call."""
        replica = sys.orig_argv[sys.orig_argv.index("--replica") + 1]
        fault = Path(core.config.model.folder, f"{type(operation).__name__}-{replica}")
        if fault.exists():
            kind = fault.read_text()
            fault.unlink()
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("a planted fault")
        call(core, operation, reply)

    EngineCore._call = call
    EngineCore.step, memory_plan.size_cache = step, size_cache
    validate.check_request = check_request
