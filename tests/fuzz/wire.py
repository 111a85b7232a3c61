"""Valid messages to start from, and changed ones as frames."""

import contextlib
import socket
import threading

import msgspec
import numpy as np

from hotloop.protocol import extend, live, lora, messages
from hotloop.protocol.codec import Encoder
from hotloop.protocol.params import TokenParams
from hotloop.protocol.plain import pack
from tests.fuzz.mutator import Mutator
from tests.fuzz.subjects import adapter

CLIENT_MESSAGE = msgspec.inspect.type_info(messages.ClientMessage)
OPERATION = msgspec.inspect.type_info(messages.Operation)
PROMPT = np.arange(5, 25, dtype=np.int32)
GREEDY = TokenParams(temperature=0, seed=0, max_tokens=3, ignore_eos=True)
UPDATES = range(1, 3)
_NORM = live.TensorSpec("model.norm.weight", "float32", [64])
_DERIVED = live.TensorSpec("model.rotary_emb.inv_freq", "float32", [8])


@contextlib.contextmanager
def closed_port():
    """Ours for as long as this lasts, and refusing every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        try:
            yield held.getsockname()[1]
        finally:
            for thread in threading.enumerate():
                if thread.name == "hotloop-group":  # it goes on trying after its call has failed
                    thread.join(30)


def plain(message):
    head, *arrays = Encoder().encode(message)
    return msgspec.msgpack.decode(head), arrays


def frames_of(head, arrays):
    return [msgspec.msgpack.encode(head), *arrays]


def check_error(error):
    """Only an error that nobody meant to raise has a traceback, but for these few."""
    meant = ("accepted only from", "cannot save to", "being recorded", "must be a file name")
    assert not error or not error.trace or any(x in error.message for x in meant), error.trace


class Messages:
    def __init__(self, seed, model, scratch, port):
        self.adapter = lora.LoRARequest("a", 1, adapter(scratch / "adapter"))
        places = [model, self.adapter.path, str(scratch / "saved"), str(scratch / ("x" * 300))]
        places += ["", "\0", "absent", "~\0"]
        pinned = dict.fromkeys(("folder", "path", "lora_path"), places)
        pinned |= {"address": ["127.0.0.1"], "port": [port], "timeout": [0.01]}
        self.mutator = Mutator(seed, pinned)
        self.rng = self.mutator.rng
        write = live.WriteWeights(1, [live.Bytes(0, np.ones(64, np.float32))])
        begin = live.BeginUpdate(1, [_NORM, _DERIVED], 3)
        state = live.LiveState("keep", ["kv_cache"], 1, 2, live.Source(model), "a")
        pattern = "{rank}-{part}.safetensors"
        self._scripts = [
            [begin, write, live.EndUpdate(1)],
            [live.CheckWeights([_NORM]), begin, live.ReceiveWeights(1), live.EndUpdate(1)],
            [live.Sleep(2, "wait"), live.WakeUp(["weights"]), live.ReloadWeights(model, 5)],
            [live.Restore(state), live.Resume(), live.ReloadWeights()],
            [live.Pause("wait"), live.UpdateConfig(model, "auto", {}), live.ReloadWeights()],
            [lora.AddLoRA(self.adapter), lora.PinLoRA(1), lora.RemoveLoRA(1)],
            [extend.CallWorkers("get_worker_info", pack(((), {})))],
            [extend.SaveWeights("sharded_state", places[2], pattern, 2**20, {"vocab.txt": b"a"})],
        ]

    def request(self, valid):
        """A message about one request. It names no place, so even its bytes may be damaged."""
        head, arrays = plain(valid)
        request = self.mutator.change(head, CLIENT_MESSAGE.types[1].fields[0].type.item_type)
        head = self.rng.choice(
            [{"type": "Submit", "requests": [request]}] * 6
            + [{"type": "Retry", "request": request, "ticket": 1}]
            + [{"type": "Submit", "requests": [request, head, request]}]
            + [self.mutator.draw(self.rng.choice(CLIENT_MESSAGE.types[:4]))]
        )
        frames = frames_of(head, arrays)
        if self.rng.random() < 0.15 and b"lora_path" not in frames[0]:
            at = self.rng.randrange(len(frames))
            frames[at] = self.mutator.damage(frames[at])
        return head, frames

    def operations(self):
        """A few calls that belong together with one changed, among calls of any kind."""
        script = [plain(each) for each in self.rng.choice(self._scripts)]
        head, arrays = script[at := self.rng.randrange(len(script))]
        script[at] = self.mutator.change(head, OPERATION), arrays
        for _ in range(self.rng.randrange(3)):
            drawn = self.mutator.draw(OPERATION), [PROMPT.tobytes()]
            script.insert(self.rng.randrange(len(script) + 1), drawn)
        return script

    @staticmethod
    def healing(model, script):
        """The calls that undo whatever `script` did."""
        heads = [head for head, _ in script if isinstance(head, dict)]
        ids = [x.get("id") for x in heads if x.get("type") == "BeginUpdate"]
        calls = [live.EndUpdate(each) for each in ids if type(each) is int]
        calls += [messages.StopProfile(), live.WakeUp(), live.UpdateConfig(model, "auto", {})]
        return [*calls, live.ReloadWeights(), live.Resume()]
