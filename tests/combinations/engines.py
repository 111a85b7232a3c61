"""The two engines of a case: the one that it describes, and one with everything off."""

import contextlib
import os
from unittest import mock

from hotloop import LLM, EngineArgs, LLMEngine
from hotloop.client import frontend
from hotloop.core import startup
from hotloop.core.engine import EngineCore
from hotloop.core.executor.base import Owner
from hotloop.protocol.messages import PROTOCOL_VERSION, Call, Hello, Outputs, Ready, Reply
from hotloop.protocol.supervision import Order, ReplicaStatus, Status
from hotloop.worker.live.host_memory import HostRegion
from tests.combinations.cases import ITSELF
from tests.support.ranks import thread_ranks

_CLIENT = b"test"


class SteppedTransport:
    """The core takes one step whenever the client looks for news, so a seed repeats its batches.

    Only what other threads do may come a step sooner or later: compiling a grammar, reading an
    adapter, and copying blocks.
    """

    starter_key = b""

    def __init__(self, args):
        owner = Owner(print)
        self._core = EngineCore(args, owner.report, startup.make_executor(args, owner))
        self._news = []
        self.descriptors = (os.open(os.devnull, os.O_RDONLY),)

    def tell(self, message):
        if isinstance(message, Hello):
            ready = Ready(PROTOCOL_VERSION, self._core.config)
            self._news += [ready, Status([ReplicaStatus("ready")])]
        elif isinstance(message, Order):
            self.send(0, Call(message.id, message.operation))
        elif hasattr(message, "id"):
            self._news.append(Reply(message.id))

    def send(self, replica, message):
        self._core.handle(_CLIENT, message)

    def receive(self):
        news, self._news = self._news + self._take(), []
        if not news and self._core.has_work:
            self._core.step()
            news = self._take()
        return news or [Outputs([])]

    def link(self, replica, generation):
        pass

    def hang_up(self):
        pass

    def close(self):
        if self.descriptors:
            os.close(self.descriptors[0])
            self.descriptors = ()
            self._core.shutdown()

    def _take(self):
        return [message for _, message in self._core.take_messages()]


def in_processes(case, models, **changes):
    settings = case.settings | changes
    if (drafting := settings.get("speculative_config")) and drafting["model"] != "ngram":
        name = drafting["model"]
        folder = models.path(
            {ITSELF: case.layout, "draft_model": name}.get(name, f"{name}/drafter")
        )
        settings["speculative_config"] = drafting | {"model": folder}
    return LLMEngine(EngineArgs(models.path(case.layout), **settings))


@contextlib.contextmanager
def stepped(case, models, **changes):
    """In this process. Memory that sleep discards is filled with NaN."""
    sleep = HostRegion.sleep

    def sleep_and_poison(region, keep):
        sleep(region, keep)
        if not keep:
            region.tensor().fill_(0xFF)

    with (
        mock.patch.object(HostRegion, "sleep", sleep_and_poison),
        mock.patch.object(frontend, "InProcessTransport", SteppedTransport),
        thread_ranks() if case.ranks > 1 else contextlib.nullcontext(),
        in_processes(case, models, multiprocess=False, **changes) as engine,
    ):
        yield engine


def plain(models, layout, context, **arguments):
    """It runs one sample at a time, computes each prompt whole, and waits for each token."""
    return LLM(
        models.path(layout),
        max_model_len=context,
        max_num_seqs=1,
        max_num_batched_tokens=models.scale.context,
        enable_prefix_caching=False,
        async_scheduling=False,
        enforce_eager=True,
        multiprocess=False,
        num_gpu_blocks_override=16,
        **arguments,
    )


def plain_for(case, models, context, **arguments):
    """With only those settings of a case that say what is computed."""
    kept = {"logprobs_mode": case.settings["logprobs_mode"]}
    if case.features["lora"]:
        kept |= {"enable_lora": True, "max_loras": models.scale.slots[0]}
    return plain(models, case.layout, context, **kept | arguments)
