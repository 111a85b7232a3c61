"""One job's progress on one rank."""

import threading
from dataclasses import dataclass, field

from hotloop.protocol.transfer import Job
from hotloop.worker.connectors.lane import Mark


@dataclass(slots=True, eq=False)
class Task:
    job: Job
    after: list[Mark]
    """The steps and copies that came before it, which may yet read or write its blocks."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held to launch a copy, and to end the job. So no copy is launched once it has ended."""
    is_ended: bool = False
    touched: Mark = None
    """The end of its last use of the blocks."""
    count: int | None = None
    """The leading blocks that it has moved, once it has launched its last copy."""
    error: str = ""

    @property
    def is_done(self) -> bool:
        return self.count is not None and (self.touched is None or self.touched.query())
