"""The supervisor's side of replicas that share experts: they form a group, and fall together."""

import os
import shutil

from hotloop.client.fleet.agreement import Agreement, Job
from hotloop.client.fleet.baseline import Baseline
from hotloop.client.fleet.errands import Errand, Errands
from hotloop.client.fleet.replica import Replica
from hotloop.protocol.experts import Hold, RebalanceExperts, Regroup, ServeStore
from hotloop.protocol.messages import Operation


class ExpertGroup:
    """Each core loads alone. Once all have, they are joined, then restored, then released."""

    def __init__(
        self, replicas: list[Replica], baseline: Baseline, folder: str, key: bytes, errands: Errands
    ) -> None:
        self.replicas, self.baseline = replicas, baseline
        self.agreement = Agreement(replicas, baseline, errands)
        self.fewest_replicas = 1
        self._folder, self._key, self._errands = folder, key, errands
        self._cores: dict[Replica, int] = {}
        """The generation of each core that has been told to join."""
        self._meetings = 0
        self._has_met = self._is_held = False

    @property
    def members(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.is_spare]

    @property
    def is_formed(self) -> bool:
        return bool(self._cores) and self._has_met

    @property
    def can_form(self) -> bool:
        return all(replica.has_loaded for replica in self.members)

    def watch(self) -> None:
        """If a core has gone, end the others, which may be waiting for it in a collective."""
        gone = [each for each, core in self._cores.items() if each.status.generation != core]
        if gone:
            cause = f"replica {gone[0].index}, which shares experts, ended: {gone[0].status.crash}"
            for replica in self._cores.keys() - gone:
                replica.restart(cause if gone[0].status.crash else "")
            self.disband()

    def disband(self) -> None:
        self._cores = {}

    def form(self, replicas: list[Replica]) -> Job[None]:
        shutil.rmtree(f"{self._folder}/g{self._meetings}", ignore_errors=True)
        self._meetings += 1
        os.mkdir(folder := f"{self._folder}/g{self._meetings}")
        self._cores = {replica: replica.status.generation for replica in replicas}
        self._has_met, self._is_held = False, True
        store = f"{folder}/store"
        if self.baseline.args.backend == "ray":
            store = (yield from self._ask_all(ServeStore(self._key), most=1))[0].result
        errands = yield from self._ask_all(Regroup(len(replicas), folder, store, self._key))
        if self._cores:
            self._has_met, self.fewest_replicas = True, errands[0].result.fewest_replicas

    def hold(self) -> Job[None]:
        self._is_held = True
        yield from self._ask_all(Hold(True, self._key))

    def release(self) -> None:
        for replica in self._cores if self._is_held else ():
            self._errands.send(replica, Hold(False, self._key))
        self._is_held = False

    def rebalance(self, replicas: int | None = None) -> Job[None]:
        yield from self._ask_all(RebalanceExperts(replicas, self._key))

    def spares(self, size: int) -> list[Replica]:
        """Start the cores that the group lacks to have this size."""
        for index in range(len(self.replicas), size):
            self.replicas.append(Replica(index, self._folder, self.baseline, self._key))
            self.replicas[-1].is_spare = True
        spares = self.replicas[len(self.members) : size]
        for replica in spares:
            replica.error = None
            replica.restart()
        return spares

    def _ask_all(self, operation: Operation, most: int | None = None) -> Job[list[Errand]]:
        """A failure is a crash, since the others may be waiting for the one that failed."""
        errands = [self._errands.send(replica, operation) for replica in list(self._cores)[:most]]
        while self._cores and not all(each.succeeded for each in errands):
            if failed := next((each for each in errands if each.error), None):
                assert failed.error is not None
                problem = f"{type(operation).__name__} failed: {failed.error.message}"
                failed.replica.crashed(problem)
                self.watch()
            else:
                yield
        return errands
