"""The queue of requests that wait for a row."""

import heapq

from hotloop.core.request import Rank, Request


class WaitingQueue:
    """A heap by rank. No operation visits every request, however many are waiting."""

    def __init__(self) -> None:
        self._heap: list[Rank] = []
        self._requests: dict[Rank, Request] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def push(self, request: Request) -> None:
        self._requests[request.rank] = request
        heapq.heappush(self._heap, request.rank)

    def first(self) -> Request | None:
        while self._heap and self._heap[0] not in self._requests:
            heapq.heappop(self._heap)
        return self._requests[self._heap[0]] if self._heap else None

    def remove(self, request: Request) -> None:
        """The rank stays in the heap until it surfaces, or until most of the heap is stale."""
        self._requests.pop(request.rank, None)
        if len(self._heap) > 2 * len(self._requests):
            self._requests = dict(self._requests)  # a dict keeps emptied slots, and walks them
            self._heap = list(self._requests)
            heapq.heapify(self._heap)
