"""Finds live requests by the ids that callers gave them, which need not be unique."""

import reprlib
from collections.abc import Iterable
from typing import Any

from hotloop.client.request import Request
from hotloop.protocol.errors import InvalidRequestError


class Labels:
    def __init__(self) -> None:
        self._requests: dict[str, set[Request]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request) -> None:
        self._requests.setdefault(request.request_id, set()).add(request)
        self._count += 1

    def remove(self, request: Request) -> None:
        namesakes = self._requests[request.request_id]
        namesakes.remove(request)
        self._count -= 1
        if not namesakes:
            del self._requests[request.request_id]

    def find(self, request_ids: str | Iterable[str]) -> list[Request]:
        labels = as_ids(request_ids)
        return [request for label in labels for request in self._requests.get(label, ())]


def as_ids(request_ids: str | Iterable[str]) -> set[str]:
    is_one = isinstance(request_ids, str) or not isinstance(request_ids, Iterable)
    ids: list[Any] = [request_ids] if is_one else list(request_ids)
    if wrong := [id_ for id_ in ids if not isinstance(id_, str)]:
        raise InvalidRequestError("request_id", f"must be text, got {reprlib.repr(wrong[0])}")
    return set(ids)
