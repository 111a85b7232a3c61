"""The executor for one device, whose worker lives in the core's own process."""

from hotloop.core.executor.base import Executor
from hotloop.worker.worker import Worker


class LocalExecutor(Worker, Executor):
    """A single worker needs no forwarding: its methods are the executor's."""
