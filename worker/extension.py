"""Runs a caller's code on a worker, and saves its weights."""

from typing import TYPE_CHECKING

from hotloop.protocol import extend
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.messages import CallResult

if TYPE_CHECKING:
    from hotloop.worker.worker import Worker


class Extension:
    def __init__(self, worker: "Worker", config: EngineConfig) -> None:
        self._worker = worker

    def call(self, operation: extend.Operation) -> CallResult:
        raise NotImplementedError
