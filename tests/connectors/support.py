"""A prefill engine on a thread, connectors that misbehave, and an engine's counters."""

import queue
import threading

import zmq

from examples.disk_connector import DiskConnector
from hotloop import EngineArgs, KVTransferConfig
from hotloop.core.engine import EngineCore
from hotloop.protocol.messages import Call

HITS, FAILURES = "external_prefix_cache_hits", "kv_load_failures"


class Faulty(DiskConnector):
    """One rank writes nonsense, and then does what the option `fault` says."""

    release = threading.Event()

    def __init__(self, options, shard):
        super().__init__(options, shard)
        self.fault = options.get("fault") if shard.rank == shard.ranks - 1 else None

    def load(self, keys, out):
        count = super().load(keys, out)
        if not (self.fault and count):
            return count
        out[2:] = 0xFF
        if self.fault == "raise":
            raise OSError("the disk is on fire")
        if self.fault == "hang":
            self.release.wait(30)
        return {"short": 2, "hang": count, "overcount": count + 1}[self.fault]


def on_disk(folder, role="kv_both", **options):
    return {
        "kv_connector": "Faulty",
        "kv_connector_module_path": __name__,
        "kv_role": role,
        "kv_connector_extra_config": {"folder": str(folder), **options},
    }


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"hotloop:{name}")


class Prefilling:
    """A real core with real sockets, but without the seconds that a process takes to start."""

    def __init__(self, model, address, options=None, **arguments):
        config = KVTransferConfig.prefill(address, **options or {})
        arguments = {"device": "cpu", "skip_tokenizer_init": True} | arguments
        args = EngineArgs(model, kv_transfer_config=config, **arguments)
        self.core = EngineCore(args, lambda text: None)
        self._calls, self._replies = queue.SimpleQueue(), queue.SimpleQueue()
        self._is_over = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._is_over = True
        self._thread.join()
        self.core.shutdown()

    def call(self, operation):
        self._calls.put(operation)
        assert self._replies.get(timeout=30).error is None

    def _run(self):
        core = self.core
        while not self._is_over:
            if not self._calls.empty():
                core.handle(b"test", Call(0, self._calls.get()))
                self._replies.put(core.take_messages()[-1][1])
            elif core.has_work:
                core.step()
                core.take_messages()  # as the busy loop does
            else:
                zmq.select(core.transfers.sockets, [], [], 0.02)
