"""Makes one outcome of a control call from those of a replica's ranks."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from msgspec.structs import replace

from hotloop.protocol import experts, extend, live, lora, transfer
from hotloop.protocol.errors import CheckpointError, ErrorInfo
from hotloop.protocol.messages import CallResult, StartProfile, StopProfile, WorkerOperation
from hotloop.protocol.ranks import Done

Ask = Callable[[dict[int, WorkerOperation]], list[Done]]
"""Gives some ranks an operation each, and waits for their answers."""
Rule = Callable[[list[Any]], CallResult]
"""Takes every rank's result, in order."""


class Tally:
    """Things that finish at different times on different ranks, and count once all have them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: dict[Any, list[Any]] = {}

    def add(self, reported: Iterable[tuple[Hashable, Any]]) -> dict[Any, list[Any]]:
        """Each rank reports a key once. Returns the values of the keys that are now complete."""
        for key, value in reported:
            self._values.setdefault(key, []).append(value)
        complete = [key for key, values in self._values.items() if len(values) == self._size]
        return {key: self._values.pop(key) for key in complete}


class Merger:
    def __init__(self, size: int, ask: Ask) -> None:
        self._size, self._ask, self._reads = size, ask, Tally(size)
        self._rules: dict[type, Rule] = {
            StopProfile: _paths,
            experts.GetExpertLoad: experts.ExpertLoad.of_stages,
            experts.Regroup: _joined,
            extend.CallWorkers: _returned,
            live.CheckWeights: _targets,
            live.EndUpdate: _outcome,
            live.OpenSource: _stamp,
            lora.CollectReads: self._collect_reads,
            transfer.HashWeights: transfer.merge,
            transfer.Transfer: transfer.merge,
        }
        """By the type of the operation. Without a rule, the result is the first rank's."""

    def call(self, operation: WorkerOperation) -> CallResult:
        """If any rank fails, the others go back to where it is, and its error is raised."""
        answers = self._ask({rank: _for_rank(operation, rank) for rank in range(self._size)})
        if errors := [answer.error for answer in answers if answer.error]:
            if undo := _undoing(operation):
                self._ask({answer.rank: undo for answer in answers if not answer.error})
            raise errors[0].to_exception()
        results = [answer.result for answer in answers]
        rule = self._rules.get(type(operation))
        return rule(results) if rule else results[0]

    def _collect_reads(self, results: list[lora.Reads]) -> lora.Reads:
        reported = ((r.key, (rank, r)) for rank, each in enumerate(results) for r in each.finished)
        finished = []
        for key, pairs in self._reads.add(reported).items():
            reads: dict[int, lora.Read] = dict(pairs)
            read = next((each for each in reads.values() if each.error), reads[0])
            if not read.error and len({each.digest for each in reads.values()}) > 1:
                problem = CheckpointError("its files were not the same for every rank")
                read = lora.Read(key, error=ErrorInfo.of(problem))
            if read.error:
                self._ask({rank: lora.DropAdapter(key) for rank in reads if not reads[rank].error})
            finished.append(read)
        return lora.Reads(finished)


def _for_rank(operation: WorkerOperation, rank: int) -> WorkerOperation:
    if isinstance(operation, live.JoinGroup):
        return replace(operation, rank_offset=operation.rank_offset + rank)
    return operation


def _undoing(operation: WorkerOperation) -> WorkerOperation | None:
    match operation:
        case live.BeginUpdate():
            return live.EndUpdate(operation.id)
        case live.JoinGroup() | live.ReceiveWeights():
            return live.LeaveGroup()
        case StartProfile():
            return StopProfile()
    return None


def _paths(results: list[str | None]) -> CallResult:
    paths = [path for path in results if path]
    return paths if len(paths) > 1 else results[0]


def _joined(results: list[experts.Joined]) -> experts.Joined:
    """A stage whose layers are all dense would do with any number of replicas."""
    return max(results, key=lambda each: each.fewest_replicas)


def _returned(results: list[extend.Returned]) -> extend.Returned:
    return extend.Returned(
        [value for each in results for value in each.values],
        next((each.error for each in results if each.error), None),
        any(each.changed_weights for each in results),
        _union(each.loaded for each in results),
    )


def _targets(results: list[live.Targets]) -> live.Targets:
    """A handle is of use only if it opens on every rank's GPU."""
    gpus = {each.gpu for each in results}
    return live.Targets(results[0].names, gpus.pop() if len(gpus) == 1 else None)


def _outcome(results: list[live.Outcome]) -> live.Outcome:
    """A tensor is written only if every part of it is."""
    unwritten = _union(each.unwritten for each in results)
    written = {name for each in results for name in each.written}.difference(unwritten)
    return live.Outcome(sorted(written), unwritten, any(each.touched for each in results))


def _stamp(stamps: list[str]) -> str:
    """Ranks may read different files, or different machines' copies."""
    return hashlib.sha256(" ".join(stamps).encode()).hexdigest()


def _union(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))
