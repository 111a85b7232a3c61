"""A mixture of experts: a router picks a few of many MLPs for each token."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels.linear import linear
from hotloop.kernels.moe import ExpertWeights, run_experts
from hotloop.kernels.moe_route import ABSENT, Routes, route
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import FP8, SCALE_BLOCK, Stream, Weight
from hotloop.kernels.runtime import ceil_div
from hotloop.worker.models.aliases import Alias, Aliased, Index
from hotloop.worker.models.layers import Normalization, placeholder
from hotloop.worker.models.slots import Slot


class Mixture(NamedTuple):
    experts: int
    top_k: int
    inner: int
    """The width of an expert."""
    renormalize: bool
    """The chosen experts' weights are scaled to sum to one."""


class Names(NamedTuple):
    """What a family calls the tensors of a layer. The slots have the first of each list."""

    router: tuple[str, ...]
    expert: tuple[str, str, str]
    """The gate, up and down matrices, with {} for the expert's number."""
    gate_up: tuple[str, ...]
    """All experts in one tensor, [experts, 2 * inner, hidden]."""
    down: tuple[str, ...]


class Experts(Aliased):
    """`route` speaks of the model's experts and `run` of slots. At first slot n holds expert n.

    The router is no `Linear`, so that it is never quantized, adapted or split.
    """

    gate_up_scales: Tensor | None
    down_scales: Tensor | None

    def __init__(self, at: str, names: Names, hidden: int, mixture: Mixture) -> None:
        super().__init__()
        self.at, self.names, self.mixture = at, names, mixture
        self.fixed_order = False
        self.router = placeholder(mixture.experts, hidden)
        self.register_buffer("gate_up_scales", None)
        self.register_buffer("down_scales", None)
        self.hold(list(range(mixture.experts)), mixture.inner)

    def hold(self, experts: list[int], inner: int) -> None:
        """Make room for `inner` channels of these experts. It is called before there is memory."""
        self.held = experts
        """The expert in each slot, or `ABSENT`. Whoever moves weights keeps it up to date."""
        hidden = self.router.shape[1]
        self.gate_up = placeholder(len(experts), 2 * inner, hidden)
        self.down = placeholder(len(experts), hidden, inner)

    def use_fp8(self, blocks: bool) -> None:
        """It is called after `hold`, and before there is memory."""
        for name in ("gate_up", "down"):
            slots, outputs, inputs = getattr(self, name).shape
            shape = (slots, ceil_div(inputs, SCALE_BLOCK) if blocks else 1, outputs)
            setattr(self, name, placeholder(slots, outputs, inputs, dtype=FP8))
            setattr(self, f"{name}_scales", torch.empty(shape, dtype=torch.float32, device="meta"))

    def names_of(self, expert: int) -> list[str]:
        """Those of its gate, up and down matrices."""
        return [f"{self.at}.{name.format(expert)}.weight" for name in self.names.expert]

    def slots(self) -> Iterator[Slot]:
        yield Slot(f"{self.at}.{self.names.router[0]}", self.router)
        for slot, expert in enumerate(self.held):
            if expert != ABSENT:
                yield from self._matrices(slot, expert)

    def _matrices(self, slot: int, expert: int) -> Iterator[Slot]:
        inner = self.down.shape[2]
        places = (
            (self.gate_up, self.gate_up_scales, slice(inner)),
            (self.gate_up, self.gate_up_scales, slice(inner, None)),
            (self.down, self.down_scales, slice(None)),
        )
        for name, (values, scales, rows) in zip(self.names_of(expert), places, strict=True):
            yield Slot(name, values[slot, rows], None if scales is None else scales[slot, :, rows])

    def aliases(self) -> Iterator[tuple[str, Alias]]:
        (count, hidden), inner = self.router.shape, self.mixture.inner
        gates_ups: dict[str, Index] = {}
        downs: dict[str, Index] = {}
        for expert in range(count):
            gate, up, down = self.names_of(expert)
            gates_ups |= {gate: (expert, slice(inner)), up: (expert, slice(inner, None))}
            downs[down] = (expert,)
        router, *others = self.names.router
        for names, alias in (
            (others, Alias((count, hidden), {f"{self.at}.{router}": ()})),
            (self.names.gate_up, Alias((count, 2 * inner, hidden), gates_ups)),
            (self.names.down, Alias((count, hidden, inner), downs)),
        ):
            yield from ((f"{self.at}.{name}", alias) for name in names)

    @property
    def token_bytes(self) -> int:
        """The weights that one token's pass reads."""
        expert = self.gate_up[0].nbytes + self.down[0].nbytes
        return self.router.nbytes + self.mixture.top_k * expert

    @cached_property
    def operand(self) -> ExpertWeights:
        scales, choices = (self.gate_up_scales, self.down_scales), self.mixture.experts
        return ExpertWeights(self.gate_up, self.down, *scales, choices, self.fixed_order)

    def route(self, x: Tensor, marks: Tensor | None = None) -> Routes:
        """x: [tokens, hidden], normalized. marks: as `Stream.marks`."""
        router = Weight(self.router, fixed_order=self.fixed_order)
        logits = linear(Stream(x), router, dtype=torch.float32)
        return route(logits, self.mixture.top_k, self.mixture.renormalize, marks)

    def run(self, x: Tensor, routes: Routes, into: Stream | None = None) -> Tensor:
        """As `run_experts`."""
        return run_experts(x, routes, self.operand, into)

    def forward(self, stream: Stream, norm: Normalization) -> None:
        x = add_norm(stream, norm.operand).values
        self.run(x, self.route(x, stream.marks), into=stream)
