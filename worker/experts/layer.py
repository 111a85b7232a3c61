"""One layer's experts, spread over ranks: how tokens reach them, and how they change places."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.expert_slots import LANES, find_slots
from hotloop.kernels.moe_route import ABSENT, Routes
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.worker.models.layers import Normalization
from hotloop.worker.models.moe import Experts
from hotloop.worker.parallel.group import Group

_STACKED = ("gate_up", "down", "gate_up_scales", "down_scales")


@dataclass
class Team:
    """The ranks of one stage in every replica. They are numbered replica by replica."""

    tensor: Group
    """This replica's, which all have the same tokens."""
    replica: int
    most_tokens: int
    """That the experts run at once, however many replicas there are."""
    across: Group = field(default_factory=Group)
    """This rank's counterpart in each replica."""
    tokens: int = 0
    """The most that any replica has in this step."""

    @property
    def rank(self) -> int:
        return self.replica * self.tensor.size + self.tensor.rank

    def broadcast(self, tensor: Tensor, source: int) -> None:
        replica, place = divmod(source, self.tensor.size)
        if self.tensor.rank == place:
            self.across.broadcast(tensor, replica)
        self.tensor.broadcast(tensor, place)


class SpreadLayer:
    """Takes over the layer's `forward`. Its tables change in place, so graphs stay valid."""

    def __init__(self, experts: Experts, team: Team, placement: np.ndarray, counts: bool) -> None:
        self.experts, self._team = experts, team
        shape, device = (experts.mixture.experts, LANES), experts.router.device
        self._table = torch.empty(shape, dtype=torch.int32, device=device)
        self.counts = torch.zeros(shape, dtype=torch.int64, device=device) if counts else None
        """Tokens of all replicas, for each cell of `owners`."""
        self.place(placement)
        vars(experts)["forward"] = self.forward

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Each is [slots, ...]."""
        every = {name: getattr(self.experts, name) for name in _STACKED}
        return {name: tensor for name, tensor in every.items() if tensor is not None}

    def forward(self, stream: Stream, norm: Normalization) -> None:
        x = add_norm(stream, norm.operand).values
        routes, team = self.experts.route(x, stream.marks), self._team
        y = self._run(x, routes) if team.across.size == 1 else self._run_for_all(x, routes)
        team.tensor.all_reduce(y)
        stream.pending = y[None]

    def place(self, placement: np.ndarray) -> None:
        """Record where the experts are: int [ranks, slots]."""
        self.placement, (ranks, slots), count = placement, placement.shape, len(self._table)
        copies = np.bincount(placement.ravel(), minlength=count)[:, None]
        by_expert = placement.ravel().argsort(kind="stable")
        # Shifted by the expert, or a small batch would use only the first copy of each.
        copy = (np.arange(LANES) + np.arange(count)[:, None]) % copies
        self.owners, slot = np.divmod(by_expert[copies.cumsum()[:, None] - copies + copy], slots)
        """[experts, LANES]: the rank that runs each cell's tokens."""
        self._table.copy_(torch.from_numpy(np.where(self.owners == self._team.rank, slot, ABSENT)))
        if self._team.rank < ranks:
            self.experts.held = placement[self._team.rank].tolist()

    def move(self, placement: np.ndarray) -> None:
        """Every rank calls this. `placement` leaves out the last ranks if they are leaving.

        What arrives waits in scratch memory until its slot's old expert has been sent.
        """
        is_new, arrived = placement != self.placement[: len(placement)], {}
        for expert in np.unique(placement[is_new]):
            parts = self._fetch(expert)
            for rank, slot in np.argwhere(is_new & (placement == expert)).tolist():
                if rank == self._team.rank:
                    arrived[slot] = parts
        for slot, parts in arrived.items():
            for name, tensor in self.tensors.items():
                tensor[slot].copy_(parts[name])
        self.place(placement)

    @contextlib.contextmanager
    def showing(self, wanted: list[int]) -> Iterator[None]:
        """Every rank enters this. Within it, the layer seems to hold `wanted`, on the host."""
        copies = {
            name: tensor.new_empty((len(wanted), *tensor.shape[1:]), device="cpu")
            for name, tensor in self.tensors.items()
        }
        for expert in range(len(self._table)):
            for name, part in self._fetch(expert).items():
                if expert in wanted:
                    copies[name][wanted.index(expert)].copy_(part)
        held, self.experts.held = self.experts.held, wanted
        vars(self.experts).update(copies)  # found before the parameters of the same names
        try:
            yield
        finally:
            self.experts.held = held
            for name in copies:
                del vars(self.experts)[name]

    def _fetch(self, expert: int) -> dict[str, Tensor]:
        """Every rank gets a copy of the expert's tensors."""
        source, slot = np.argwhere(self.placement == expert)[0].tolist()
        parts = {name: _packed(tensor[slot]) for name, tensor in self.tensors.items()}
        for part in parts.values():
            self._team.broadcast(part, source)
        return parts

    def _run(self, x: Tensor, routes: Routes) -> Tensor:
        slots = find_slots(routes.ids, self._table, self.counts)
        return self.experts.run(x, Routes(routes.weights, slots))

    def _run_for_all(self, x: Tensor, routes: Routes) -> Tensor:
        """Gather every replica's tokens, run the experts that are here, and send the sums back."""
        team, group, fields = self._team, self._team.across, (x, *routes)
        words = [each.view(torch.int32) for each in fields]
        rows = torch.cat(words, dim=1)  # so that one collective carries all three
        if team.tokens > len(x):  # only in an eager step: a graph's batch comes padded
            rows = F.pad(rows, (0, 0, 0, team.tokens - len(x)), value=ABSENT)
        sums = []
        for part in rows.split(max(team.most_tokens // group.size, 1)):
            columns = group.all_gather(part).flatten(0, 1).split([w.shape[1] for w in words], 1)
            all_x, *all_routes = (
                _packed(column).view(like.dtype)
                for column, like in zip(columns, fields, strict=True)
            )
            y = self._run(all_x, Routes(*all_routes))
            sums.append(group.reduce_scatter(y.unflatten(0, (group.size, -1))))
        return (torch.cat(sums) if len(sums) > 1 else sums[0])[: len(x)]


def _packed(tensor: Tensor) -> Tensor:
    """A copy, so also aligned as kernels were compiled for."""
    return tensor.clone(memory_format=torch.contiguous_format)
