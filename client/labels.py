"""Finds live requests by the ids that callers gave them, which need not be unique."""

from collections.abc import Iterable

from hotloop.client.request import Request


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
        labels = [request_ids] if isinstance(request_ids, str) else set(request_ids)
        return [request for label in labels for request in self._requests.get(label, ())]
