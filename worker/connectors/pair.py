"""The ranks of a prefill and decode pair: one lends its part of the blocks, one fetches it."""

import contextlib
import itertools
import threading
import time
from collections.abc import Sequence

import numpy as np
import zmq

from hotloop.protocol import pair
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.endpoint import has_message
from hotloop.protocol.errors import ConfigError, ProtocolError
from hotloop.protocol.transfer import KVConnector, KVShard
from hotloop.worker.connectors.hosted import Porter
from hotloop.worker.connectors.task import Task
from hotloop.worker.kv_cache import KVCache

_CONNECT_SECONDS = 1.0
"""A rank may notice that the prefill engine is back a little later than its core."""
_REQUEST_BYTES = 2**23
"""A batch is asked for in parts, so that reading, sending and copying them overlap."""


class Lender:
    """Answers fetches on a thread, straight from the cache."""

    def __init__(self, settings: pair.Settings, shard: KVShard, caches: Sequence[KVCache]) -> None:
        if shard.replica >= len(settings.addresses):
            raise ConfigError(f"kv_transfer_config has no address for replica {shard.replica}")
        address = pair.rank_address(settings.addresses[shard.replica], shard.rank)
        self._lent: dict[bytes, tuple[Task, int]] = {}
        self._context = zmq.Context()
        self._socket = pair.serve(self._context, address, settings.key())
        self._porter = Porter(caches)
        self._porter.submit(self._serve)

    def start(self, task: Task) -> None:
        job = task.job
        self._lent.update((k, (task, block)) for k, block in zip(job.keys, job.blocks, strict=True))

    def end(self, task: Task) -> None:
        for key in task.job.keys:
            self._lent.pop(key, None)

    def close(self) -> None:
        self._context.term()  # the thread then closes the socket
        self._porter.close()

    def _serve(self) -> None:
        decoder: Decoder[pair.Fetch] = Decoder(pair.Fetch)
        with self._socket as socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                peer, *frames = socket.recv_multipart()
                try:
                    keys = decoder.decode(frames).keys
                except ProtocolError:
                    keys = [b""]
                socket.send_multipart([peer, keys[0], self._read(keys).data], copy=False)

    def _read(self, keys: list[bytes]) -> np.ndarray:
        """The leading blocks that one job lends. A copy, since ZeroMQ sends it later."""
        rows, found = self._porter.rows, [self._lent.get(key) for key in keys[: self._porter.size]]
        if found[0] is None:
            return rows[:0].ravel()
        task = found[0][0]
        same = itertools.takewhile(lambda each: each is not None and each[0] is task, found)
        blocks = [each[1] for each in same if each]
        return rows[: len(blocks) * self._porter.carry(task, blocks, False)].flatten()


class Fetcher(KVConnector):
    """A decode rank's connector. Its keys are `lent_keys`."""

    def __init__(self, settings: pair.Settings, shard: KVShard) -> None:
        super().__init__({}, shard)
        self._timeout, self._encoder = settings.timeout, Encoder()
        self._context, key = zmq.Context(), settings.key()
        addresses = [pair.rank_address(address, shard.rank) for address in settings.addresses]
        self._links = [pair.Link(self._context, address, key) for address in addresses]
        self._is_closing = False
        self._in_use = threading.Lock()

    def load(self, keys: list[bytes], out: np.ndarray) -> int:
        with self._in_use:
            return 0 if self._is_closing else self._fetch(self._links[keys[0][0]], keys, out)

    def close(self) -> None:
        self._is_closing = True
        with self._in_use:
            for link in self._links:
                link.close()
            self._context.term()

    def _fetch(self, link: pair.Link, keys: list[bytes], out: np.ndarray) -> int:
        link.refresh()
        patience = time.monotonic() + _CONNECT_SECONDS
        while not link.is_up and time.monotonic() < patience:
            link.refresh(0.05)
        breaks, size, count = link.breaks, max(_REQUEST_BYTES // out.shape[1], 1), 0
        parts = [keys[start : start + size] for start in range(0, len(keys), size)]
        if not all(link.send(self._encoder.encode(pair.Fetch(part))) for part in parts):
            raise ConnectionError(f"no prefill rank answers at {link.address}")
        for part in parts:
            data = np.frombuffer(self._reply(link, breaks, part[0]), np.uint8)
            if len(data) != len(part) * out.shape[1]:
                raise ConnectionError(f"the prefill rank at {link.address} took its blocks back")
            out[count : count + len(part)] = data.reshape(len(part), -1)
            count += len(part)
        return count

    def _reply(self, link: pair.Link, breaks: int, first: bytes) -> memoryview:
        """Replies to fetches that were given up are passed over."""
        deadline = time.monotonic() + self._timeout
        while link.breaks == breaks and time.monotonic() < deadline and not self._is_closing:
            while has_message(link.socket):
                frames = link.socket.recv_multipart(copy=False)
                if len(frames) == 2 and frames[0].bytes == first:
                    return frames[1].buffer
            link.refresh(0.05)
        raise ConnectionError(f"the prefill rank at {link.address} has stopped answering")
