"""The rows of one call to `LLM`: the arguments of each, and what a bad one does to the others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from hotloop.client.request import Request
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.lora import LoRARequest

OnError = Literal["raise", "return"]
BatchAdapters = LoRARequest | Sequence[LoRARequest | None] | None
BatchPriority = int | Sequence[int] | None


class Rows:
    def __init__(
        self, count: int, priority: BatchPriority, lora_request: BatchAdapters, on_error: OnError
    ) -> None:
        if on_error not in ("raise", "return"):
            raise InvalidRequestError("on_error", f"must be 'raise' or 'return', got {on_error!r}")
        self._count, self._on_error = count, on_error
        self._priorities = self.one_each("priority", 0 if priority is None else priority)
        self._adapters = self.one_each("lora_request", lora_request)
        self.requests: dict[Request, int] = {}
        """Those that are to run, each with its row."""
        self.results: list[Any] = []
        """In the order of the rows, with None for one that has yet to finish."""

    def one_each(self, field: str, value: Any) -> list[Any]:
        """A value for each row, from one for all or from a list."""
        if hasattr(value, "tolist"):
            value = value.tolist()
        if not isinstance(value, list | tuple | range):
            return [value] * self._count
        if len(value) != self._count:
            raise InvalidRequestError(field, f"has {len(value)} entries for {self._count} prompts")
        return list(value)

    def add(
        self, build: Callable[..., Request], *args: Any, refuse: Callable[[Exception], Any]
    ) -> None:
        """Build the next row's request. If it is bad, `refuse` makes its result instead."""
        row = len(self.results)
        build = partial(build, priority=self._priorities[row], adapter=self._adapters[row])
        if isinstance(built := attempt(build, *args), Request):
            self.requests[built] = row
            self.results.append(None)
        else:
            self._raise_if_asked(built, row)
            self.results.append(refuse(built))

    def finish(self, request: Request) -> None:
        row = self.requests[request]
        if request.error is not None:
            self._raise_if_asked(request.error, row)
        self.results[row] = request.take_output()

    def _raise_if_asked(self, error: Exception, row: int) -> None:
        if self._on_error == "raise":
            if self._count > 1:
                error.add_note(f"This is about prompt {row} of {self._count}, counting from 0.")
            raise error


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, or the error that it raises or that one of its arguments is."""
    for arg in args:
        if isinstance(arg, InvalidRequestError):
            return arg
    try:
        return function(*args)
    except InvalidRequestError as error:
        return error
