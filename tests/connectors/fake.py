"""The fake device, with copies that happen as late, as slowly and as badly as they are allowed."""

from types import SimpleNamespace

from hotloop.protocol import transfer
from hotloop.protocol.messages import Call, ResetPrefixCache
from tests.core.support import FakeDevice, Harness

STORE = {"kv_connector": "Unused", "kv_connector_module_path": "by.the.fake"}
_OFFSETS = range(8)


class CopyingDevice(FakeDevice):
    """A job scribbles on, or reads, its blocks at any time until it is ended."""

    def __init__(self, rng, speed=0.5, failures=0.0):
        super().__init__(max_positions=56)
        self.rng, self.speed, self.failures = rng, speed, failures
        self.host, self.cold, self.store, self.jobs = {}, {}, {}, {}
        self.lender = None
        """The prefill engine's device, if this is a decode engine's."""

    def forward(self, plan):
        if plan.transfer:
            self._apply(plan.transfer)
        self._work()
        super().forward(plan)

    def call(self, operation):
        if isinstance(operation, transfer.HashWeights):
            return transfer.Hashes([str(self.weights)], [1])
        if isinstance(operation, transfer.ResetConnector):
            return self.store.clear()
        self._apply(operation)
        self._work()
        done = {number: each for number, each in self.jobs.items() if each.is_done}
        errors = {number: each.error for number, each in done.items() if each.error}
        return transfer.Transferred({number: each.count for number, each in done.items()}, errors)

    def lent(self, key):
        for job in (each.job for each in self.jobs.values()):
            if job.kind == "lend" and key in job.keys:
                return self._read(job.blocks[job.keys.index(key)])
        return None

    def _apply(self, order):
        for number in order.ended:
            del self.jobs[number]
        if order.evicted:
            self._finish_cold(list(self.cold))
            pairs = zip(order.evicted.slots, order.evicted.blocks, strict=True)
            self.host.update((slot, self._read(block)) for slot, block in pairs)
        for job in order.jobs:
            self._finish_cold(job.slots)
            self.jobs[job.id] = SimpleNamespace(job=job, count=0, is_done=False, error="")
        if order.cold:
            self.cold.update(zip(order.cold.slots, order.cold.blocks, strict=True))

    def _finish_cold(self, slots):
        for slot in set(slots) & self.cold.keys():
            self.host[slot] = self._read(self.cold.pop(slot))

    def _work(self):
        for each in self.jobs.values():
            job = each.job
            while job.kind != "lend" and not each.is_done and self.rng.random() < self.speed:
                if self.rng.random() < self.failures:
                    each.error = "bad luck"
                is_moved = not each.error and self._move(job, each.count)
                each.count += is_moved
                each.is_done = not is_moved or each.count == len(job.blocks)
            for block in job.blocks[each.count :] if job.kind in ("load", "restore") else ():
                self._write(block, ["half written"] * len(_OFFSETS))

    def _move(self, job, index):
        if job.kind == "save":
            self.store[job.keys[index]] = self._read(job.blocks[index])
            return True
        if job.kind == "restore":
            content = self.host[job.slots[index]]
        else:
            content = (self.lender.lent if self.lender else self.store.get)(job.keys[index])
        if content:
            self._write(job.blocks[index], content)
        return bool(content)

    def _read(self, block):
        return [self.slots.get((block, offset)) for offset in _OFFSETS]

    def _write(self, block, content):
        self.slots.update(((block, offset), each) for offset, each in enumerate(content))


class Connected(Harness):
    def __init__(self, device, host_blocks=None, **arguments):
        size = host_blocks and host_blocks * arguments.get("pipeline_parallel_size", 1) / 2**30
        super().__init__(device, kv_offloading_size=size, **arguments)

    def reset(self, running=False, connector=False):
        """With `connector`, any block that outlives it is caught when it is read."""
        self.core.handle(b"", Call(0, ResetPrefixCache(running, connector)))
        self._collect()
        done = self.replies.pop().result
        self.device.weights += done and connector
        return done

    def drain(self):
        super().drain()
        assert not self.device.jobs, "a job was never ended"

    def counter(self, name):
        return self.core.scheduler.metrics.read(self.core.stats(), True).counters[name]
