"""Finds live requests by the ids that callers gave them, which need not be unique."""

import reprlib
from collections.abc import Iterable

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

    def find(self, request_ids: set[str]) -> list[Request]:
        return [request for label in request_ids for request in self._requests.get(label, ())]


def checked_id(request_id: object) -> str:
    if not isinstance(request_id, str):
        raise InvalidRequestError("request_id", f"must be text, got {reprlib.repr(request_id)}")
    return request_id


def as_ids(given: str | Iterable[str]) -> set[str]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    return set(map(checked_id, [given] if is_one else given))
