"""`control` makes a method that blocks on `LLM` and `LLMEngine`, and is awaited on `AsyncLLM`."""

import functools
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from hotloop.protocol.messages import Operation

P = ParamSpec("P")
R = TypeVar("R")

Steps = Generator[Operation, list[Any], R]
"""Yields operations, is sent every replica's result of each or thrown its error, and returns."""


class Blocking:
    def _results(self, operation: Operation) -> list[Any]:
        raise NotImplementedError

    def _drive(self, steps: Steps[R]) -> R:
        try:
            operation = next(steps)
            while True:
                try:
                    results = self._results(operation)
                except BaseException as error:
                    operation = steps.throw(error)
                else:
                    operation = steps.send(results)
        except StopIteration as end:
            return end.value


class Awaiting:
    async def _results(self, operation: Operation) -> list[Any]:
        raise NotImplementedError

    async def _drive(self, steps: Steps[R]) -> R:
        try:
            operation = next(steps)
            while True:
                try:
                    results = await self._results(operation)
                except BaseException as error:
                    operation = steps.throw(error)
                else:
                    operation = steps.send(results)
        except StopIteration as end:
            return end.value


class control(Generic[P, R]):
    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[R]]) -> None:
        @functools.wraps(steps)
        def blocking(client: Any, *args: Any, **kwargs: Any) -> Any:
            return client._drive(steps(client, *args, **kwargs))

        # Frameworks such as Ray ask `inspect` whether a method is to be awaited.
        @functools.wraps(steps)
        async def awaited(client: Any, *args: Any, **kwargs: Any) -> Any:
            return await blocking(client, *args, **kwargs)

        self._blocking, self._awaited = blocking, awaited

    @overload
    def __get__(self, client: Blocking, owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, client: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        method = self._awaited if issubclass(owner, Awaiting) else self._blocking
        return method.__get__(client, owner)
