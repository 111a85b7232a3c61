"""Engines whose cores are threads of this process, under the real supervisor, and their checks."""

import contextlib
import os
import socket
import threading
from unittest import mock

import pytest
import torch

from hotloop import LLM, SamplingParams
from hotloop.client.fleet.core_process import CoreProcess, Launcher
from hotloop.core import process
from hotloop.core.executor.base import Owner
from hotloop.core.executor.local import LocalExecutor
from hotloop.core.lifeline import Lifeline
from hotloop.core.lockstep import Lockstep
from hotloop.core.lockstep_engine import LockstepCore
from hotloop.protocol.endpoint import Endpoint
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import PROTOCOL_VERSION, ClientMessage, Failure
from hotloop.protocol.supervision import Loaded
from tests.engine.support import load_reference, random_ids
from tests.support.checkpoints import tiny_model
from tests.support.ranks import ThreadExecutor

SPREAD = {"device": "cpu", "skip_tokenizer_init": True, "enable_expert_parallel": True}
PROMPTS = [random_ids(5 + 13 * i, seed=i % 4) for i in range(6)]


class CoreThread(Lifeline):
    """Stands in for a core's `Popen`. Killing it makes its next wait raise."""

    def __init__(self, replica, args, lifeline, listener, address, key):
        self.core, self.returncode, self._is_killed = None, None, False
        self._endpoint = Endpoint(address, listener, ClientMessage)
        super().__init__(lifeline, "")
        self._thread = threading.Thread(target=self._run, args=(replica, args, key), daemon=True)
        self._thread.start()

    def _listen(self, parent, socket_folder):
        with contextlib.suppress(OSError), self._socket:
            while heartbeats := self._socket.recv(4096):
                self._heard += len(heartbeats)
                self._beat()

    def _run(self, replica, args, key):
        owner = Owner(lambda text: None, replica)
        executor = ThreadExecutor(owner) if args.ranks > 1 else LocalExecutor(replica)
        try:
            self.core = LockstepCore(Lockstep(), self, key, args, owner.report, executor, replica)
            self.send(Loaded(PROTOCOL_VERSION, self.core.config, ""))
            process.busy_loop(self.core, self._endpoint, self, key)
        except Exception as error:
            self.send(Failure(ErrorInfo.of(error)))
        if self.core:
            self.core.lockstep.leave()
            self.core.shutdown()
        self._endpoint.socket.close(0)
        self._endpoint._disconnects.close(0)

    def kill(self):
        threading.Thread(target=self._endpoint.socket.context.term, daemon=True).start()

    def poll(self):
        return None if self._thread.is_alive() else 1

    def wait(self, timeout=20):
        self._thread.join(timeout)
        return 1


@contextlib.contextmanager
def threaded(model, **arguments):
    """An `LLM` with expert parallelism that starts no process."""
    keys, make = {}, Launcher.__init__

    def remember(launcher, replica, args, address, listener, key):
        make(launcher, replica, args, address, listener, key)
        keys[launcher] = replica, address, key

    def start(launcher, args):
        (replica, address, key), (ours, theirs) = keys[launcher], socket.socketpair()
        listener = os.dup(launcher._listener.fileno())
        return CoreProcess(CoreThread(replica, args, theirs.detach(), listener, address, key), ours)

    with (
        mock.patch.multiple(Launcher, __init__=remember, start=start),
        LLM(model, **SPREAD | arguments) as llm,
    ):
        yield llm


def save_skewed(folder):
    """Every embedding leans one way, and the routers' first three experts favour that way."""
    model = tiny_model("qwen3-moe")
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] += 4
        for layer in model.model.layers:
            layer.mlp.gate.weight[:3, 0] += 1
    model.save_pretrained(folder)
    return str(folder)


def trained(folder, seed):
    model, generator = load_reference(folder), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def cores(llm):
    replicas = llm._session.transport.owned._replicas
    return [replica.core.process.core for replica in replicas if replica.core]


def sampled(max_tokens=12, **options):
    """For `PROMPTS`."""
    options |= {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0}
    return [SamplingParams(seed=seed, **options) for seed in range(len(PROMPTS))]


def results(outputs):
    """Compares equal for the same tokens with nearly the same probabilities."""
    samples = [output.outputs[0] for output in outputs]
    return [(list(s.token_ids), pytest.approx(s.cumulative_logprob, abs=2e-3)) for s in samples]


def run(llm, max_tokens=12):
    return results(llm.generate(PROMPTS, sampled(max_tokens), use_tqdm=False))


def assert_same(found, expected):
    assert [(tokens, logprob.expected) for tokens, logprob in found] == expected
