"""The core's slots and host cache, on a fake device that notices a wrong adapter."""

import itertools
import random
import sys

import numpy as np
import pytest

from hotloop import LoRARequest
from hotloop.protocol import lora
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import Call, NewRequest, Submit
from hotloop.protocol.params import TokenParams
from tests.core.support import FakeDevice, Harness


class AdapterDevice(FakeDevice):
    """`files` maps each path to its digest. A read ends with probability `speed` at each look."""

    def __init__(self, rng, speed):
        super().__init__()
        self.rng, self.speed = rng, speed
        self.files = {f"/{number}": f"content {number}" for number in range(1, 2000)}
        self.reads, self.host, self.filled, self.row_slots = {}, {}, {}, {}
        self.ran_with = {}
        """By seed, the content that a request has run with."""
        self.asleep = False

    def call(self, operation):
        match operation:
            case lora.ReadAdapter(key, path):
                assert key not in self.reads and key not in self.host
                self.reads[key] = self.files.get(path)
            case lora.CollectReads():
                done = [key for key in self.reads if self.rng.random() < self.speed]
                return lora.Reads([self._end_read(key) for key in done])
            case lora.FillSlot(slot, key):
                assert not self.asleep and 0 <= slot < self.config.lora.max_loras
                self.filled[slot] = self.host[key]
            case lora.DropAdapter(key):
                del self.host[key]

    def forward(self, plan):
        super().forward(plan)
        self.row_slots |= {join.row: join.adapter_slot for join in plan.joins}
        for row in plan.rows:
            content = None if (slot := self.row_slots[row]) is None else self.filled[slot]
            assert self.ran_with.setdefault(self.rows[row].seed, content) == content

    def _contents(self, row, start, **options):
        slot = next(
            (j.adapter_slot for j in self.plan.joins if j.row == row), self.row_slots.get(row)
        )
        for place, content in super()._contents(row, start, **options):
            yield place, (content, self.filled.get(slot))

    def _end_read(self, key):
        if (content := self.reads.pop(key)) is None:
            return lora.Read(key, error=ErrorInfo("CheckpointError", "no such folder"))
        self.host[key] = content
        return lora.Read(key, content)


class Tenants(Harness):
    def __init__(self, seed=0, speed=1.0, **arguments):
        device = AdapterDevice(random.Random(seed), speed)
        super().__init__(device, enable_lora=True, **{"num_gpu_blocks_override": 200} | arguments)
        self._numbers = itertools.count(1000)

    def ask(self, number, max_tokens=3, priority=0, prompt=(1, 2, 3, 4, 5), **fields):
        """Adapter 0 is the base model. Returns the request's id, which gives its seed too."""
        id_ = next(self._numbers)
        params = TokenParams(seed=3 * id_, max_tokens=max_tokens)
        request = NewRequest(id_, np.array(prompt, np.int32), params, priority=priority)
        request.adapter = adapter(number, **fields) if number else None
        self.core.handle(b"", Submit([request]))
        return id_

    def call(self, operation):
        self.core.handle(b"", Call(0, operation))

    def ending(self, id_):
        deltas = self.deltas[b"", id_]
        return deltas[-1].finished if deltas else None

    def content(self, id_):
        return self.device.ran_with[3 * id_]


def adapter(number, **fields):
    return LoRARequest(f"a{number}", number, **{"lora_path": f"/{number}"} | fields)


@pytest.mark.parametrize("seed", range(16))
def test_under_random_use_every_request_ends_and_has_run_with_its_own_adapter(seed):
    rng = random.Random(seed)
    slots, policy = rng.randint(1, 3), rng.choice(["fcfs", "priority"])
    room = slots + rng.choice([0, 0, 2])
    limits = {"max_loras": slots, "max_cpu_loras": room, "num_gpu_blocks_override": 14}
    engine = Tenants(
        seed, rng.choice([0.2, 1]), scheduling_policy=policy, max_model_len=40, **limits
    )
    device, asked, calls, calm = engine.device, {}, 0, seed % 2
    for _ in range(300):
        number, roll = rng.randint(1, 7), rng.random()
        if roll < 0.4:
            number *= rng.random() < 0.8
            again = rng.random() < 0.1
            priority = rng.randint(0, 2) if policy == "priority" else 0
            asked[engine.ask(number, rng.randint(1, 9), priority, load_inplace=again)] = number
        elif roll < 0.45 and asked:
            engine.abort((b"", victim := rng.choice(list(asked)[-8:])))
            del asked[victim]
        elif roll < 0.55:
            choices = [
                lora.AddLoRA(adapter(number, load_inplace=roll < 0.47)),
                lora.RemoveLoRA(number),
            ]
            engine.call(rng.choice(choices if calm else [*choices, lora.PinLoRA(number)]))
            calls += 1
        elif roll < 0.57 and not calm:
            device.files[f"/{number}"] = rng.choice([None, f"content {number} at {roll}"])
        elif roll < 0.6:
            device.asleep = engine.core.adapters.frozen = not device.asleep
        else:
            engine.step()
            assert len(device.host) <= room + 1 + (0 if calm else slots)
    device.asleep = engine.core.adapters.frozen = False
    engine.drain()

    assert len(engine.replies) == calls and len(device.host) <= room
    for id_, number in asked.items():
        if error := engine.ending(id_).error:
            assert number and not calm and error.field == "lora_request"
        else:
            assert (engine.content(id_) or "content 0").split()[1] == str(number)
    for number in range(1, 8):
        engine.call(lora.RemoveLoRA(number))
    engine.drain()
    adapters = engine.core.adapters
    assert not (
        device.host or adapters._entry_of or adapters._unread or [*adapters._cache.entries()]
    )


@pytest.mark.parametrize("slots", [1, 2])
def test_steady_traffic_for_other_adapters_starves_nobody(slots):
    engine = Tenants(max_loras=slots)
    for step in range(80):
        for busy in range(1, slots + 2):
            engine.ask(busy, 6)
        if step == 20:
            rare = engine.ask(9)
        engine.step()
    assert engine.ending(rare).reason == "length"


def test_a_stuck_read_holds_up_neither_the_base_model_nor_a_loaded_adapter():
    engine = Tenants()
    engine.ask(1)
    engine.drain()
    engine.device.speed = 0
    stuck, others = engine.ask(2), [engine.ask(0), engine.ask(1)]
    engine.step(10)
    assert all(map(engine.ending, others)) and not engine.ending(stuck)


def test_the_least_recently_used_adapter_that_is_not_pinned_gives_way():
    engine = Tenants(max_loras=3, max_cpu_loras=4)
    for number in (1, 2, 3, 2, 4, 5):
        engine.ask(number)
        engine.drain()
        engine.call(lora.PinLoRA(1))
    assert sorted(engine.device.filled.values()) == ["content 1", "content 4", "content 5"]
    assert sorted(engine.device.host.values()) == [f"content {n}" for n in (1, 2, 4, 5)]


def test_an_urgent_request_goes_first_and_passes_a_draining_slot():
    engine = Tenants(scheduling_policy="priority")
    engine.ask(1, 12, priority=5)
    engine.step(4)
    late, sooner = engine.ask(2, priority=5), engine.ask(3, priority=3)
    engine.step(3)
    urgent = engine.ask(1, priority=0)
    engine.drain()
    order = [id_ for _, id_ in engine.finished]
    assert order.index(urgent) < order.index(sooner) < order.index(late)


def test_reading_the_same_files_again_takes_no_second_slot():
    engine = Tenants()
    long = engine.ask(1, 50, load_inplace=True)
    engine.step(4)
    short = engine.ask(1, load_inplace=True)
    engine.step(10)
    assert engine.ending(short) and not engine.ending(long)


def test_the_work_of_a_step_does_not_grow_with_the_queue():
    def calls_made(waiting):
        engine = Tenants(max_loras=2, max_num_seqs=4)
        for i in range(waiting):
            engine.ask(1 + i // 4)
        count = itertools.count()
        sys.setprofile(lambda *event: next(count))
        try:
            engine.step(40)
        finally:
            sys.setprofile(None)
        assert len(engine.finished) > 20
        return next(count)

    assert calls_made(6000) < 1.1 * calls_made(300)
