"""The adapters in the host's memory. The core decides which, and threads read them."""

import queue
import threading

from hotloop.protocol import lora
from hotloop.protocol.errors import CheckpointError, ErrorInfo
from hotloop.worker.lora.reading import Adapter, read_adapter
from hotloop.worker.lora.slots import Slots
from hotloop.worker.models.base import CausalLM


class Store:
    def __init__(self, slots: Slots, model: CausalLM, max_rank: int) -> None:
        self._slots, self._model, self._max_rank = slots, model, max_rank
        self._adapters: dict[int, Adapter] = {}
        self._fitting: set[int] = set()
        self._done: queue.SimpleQueue[tuple[int, Adapter | ErrorInfo]] = queue.SimpleQueue()

    def call(self, operation: lora.WorkerOperation) -> lora.Reads | None:
        match operation:
            case lora.ReadAdapter(key, path):
                # A daemon, so that a stuck download cannot keep the process from exiting.
                threading.Thread(target=self._read, args=(key, path), daemon=True).start()
            case lora.CollectReads(wait, awake):
                return lora.Reads(self._collect(wait, awake))
            case lora.FillSlot(slot, key):
                self._check(key, self._adapters[key])  # if it was read during sleep
                self._slots.fill(slot, self._adapters[key].packed)
            case lora.DropAdapter(key):
                del self._adapters[key]
        return None

    def _check(self, key: int, adapter: Adapter) -> None:
        """Once for each key, or an adapter would fail if it was evicted after an update."""
        if adapter.base_copies and key not in self._fitting:
            adapter.check_base_copies()
            self._fitting.add(key)

    def _read(self, key: int, path: str) -> None:
        try:
            self._done.put((key, read_adapter(path, self._slots, self._model, self._max_rank)))
        except Exception as error:  # whatever the files hold, their requests get an answer
            self._done.put((key, ErrorInfo.of(error)))

    def _collect(self, wait: float, awake: bool) -> list[lora.Read]:
        reads: list[lora.Read] = []
        while True:
            try:
                key, outcome = self._done.get(not reads, wait)
            except queue.Empty:
                return reads
            if awake and isinstance(outcome, Adapter):
                try:
                    self._check(key, outcome)
                except CheckpointError as error:
                    outcome = ErrorInfo.of(error)
            if isinstance(outcome, Adapter):
                self._adapters[key] = outcome
                reads.append(lora.Read(key, outcome.digest))
            else:
                reads.append(lora.Read(key, error=outcome))
