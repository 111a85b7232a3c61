"""Holds requests back until their LoRA adapters have slots on the device."""

from collections.abc import Callable, Iterator

from hotloop.core.executor.base import Executor
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.protocol import lora
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.messages import CallResult, NewRequest


class Adapters:
    def __init__(
        self, scheduler: Scheduler, executor: Executor, release: Callable[[Request], None]
    ) -> None:
        self._release = release
        self.pending = False
        """Whether `collect` has anything to do."""
        self.frozen = False
        """While it is, the device's memory may be gone, so no slot may be written."""

    def check(self, request: NewRequest) -> None:
        if request.adapter:
            raise InvalidRequestError("lora_request", "needs an engine with enable_lora=True")

    def queue(self, request: Request) -> None:
        """Release a new request: now, or once its adapter has a slot."""
        self._release(request)

    def collect(self, idle: bool) -> Iterator[tuple[Request, BaseException]]:
        """Release the requests whose adapters are ready, and yield those that have failed."""
        yield from ()

    def call(
        self, operation: lora.Operation, reply: Callable[[CallResult | Exception], None]
    ) -> None:
        """`reply` is called once, now or from a later `collect`."""
        raise ConfigError("adapters need an engine with enable_lora=True")
