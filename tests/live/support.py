"""Trainers' models, and an engine whose stepping a test controls."""

import copy
import itertools
from collections import defaultdict

import numpy as np
import torch

from hotloop import EngineArgs
from hotloop.core.engine import EngineCore
from hotloop.protocol import live
from hotloop.protocol.messages import Call, NewRequest, Outputs, Submit
from hotloop.protocol.params import TokenParams
from tests.engine.support import assert_greedy, generate, random_ids

PROMPT = random_ids(40)
SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 64}


@torch.no_grad()
def trained(model, seed=1):
    """A copy in which every weight has moved."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight += 0.1 * torch.randn(weight.shape, generator=generator).to(weight)
    return model


@torch.no_grad()
def greedy(reference, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(reference(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[-count:]


def assert_serves(llm, reference, version=None):
    outputs = generate(llm, [PROMPT], 4, logprobs=3)
    assert_greedy(reference, outputs)
    if version is not None:
        assert outputs[0].weights_version == version
        assert outputs[0].outputs[0].weights_versions == [version] * 4
    return outputs[0]


class Stepped:
    """A real core on a real model, with no thread: nothing happens until a test asks."""

    def __init__(self, model, **arguments):
        fixed = {"device": "cpu", "skip_tokenizer_init": True, "async_scheduling": True}
        args = EngineArgs(model, enable_sleep_mode=True, **fixed | SMALL | arguments)
        self.replies, self.deltas = {}, defaultdict(list)
        self.core = EngineCore(args, print)
        self._ids = itertools.count()

    def send(self, message):
        self.core.handle(b"test", message)
        self._read()

    def submit(self, prompt=PROMPT, max_tokens=12, resumed=0, **options):
        params = TokenParams(max_tokens=max_tokens, temperature=0, seed=0, **options)
        request = NewRequest(next(self._ids), np.array(prompt, np.int32), params, resumed=resumed)
        self.send(Submit([request]))
        return request.id

    def begin(self, operation):
        self.send(Call(call := next(self._ids), operation))
        return call

    def call(self, operation):
        reply = self.replies[self.begin(operation)]
        if reply.error:
            raise reply.error.to_exception()
        return reply.result

    def announce(self, tensors):
        specs = [live.TensorSpec(name, "float32", [*t.shape]) for name, t in tensors.items()]
        self.call(live.BeginUpdate(1, specs))
        return [live.Reference(index, tensor) for index, tensor in enumerate(tensors.values())]

    def push(self, tensors):
        self.call(live.WriteWeights(1, self.announce(tensors)))
        return self.call(live.EndUpdate(1))

    def step(self, count=1):
        for _ in range(count):
            self.core.step()
            self._read()

    def run(self):
        while self.core.has_work:
            self.step()

    def tokens(self, request):
        return [token for delta in self.deltas[request] for token in delta.token_ids]

    def end(self, request):
        return self.deltas[request][-1].finished if self.deltas[request] else None

    def _read(self):
        for _, message in self.core.take_messages():
            if isinstance(message, Outputs):
                for delta in message.deltas:
                    self.deltas[delta.id].append(delta)
            else:
                assert message.id not in self.replies
                self.replies[message.id] = message
