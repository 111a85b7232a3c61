"""The drafter that runs a network: over the step's tokens once, and then once for each draft."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from hotloop.protocol.config import EngineConfig, KVGroup
from hotloop.protocol.plan import StepPlan
from hotloop.worker.arena import Arenas
from hotloop.worker.graphs import Graphs
from hotloop.worker.kv_cache import KVCache
from hotloop.worker.logprobs import download
from hotloop.worker.models.base import Shape
from hotloop.worker.passes import BatchSize, Pass, head_layouts
from hotloop.worker.sampler import SLICE
from hotloop.worker.speculation.drafter import Drafter, Verified
from hotloop.worker.speculation.models.base import DraftModel

_MOST_IN_A_GRAPH = 256
"""Requests. More than this seldom gain from drafts."""


def _own_groups(shape: Shape | None, block_size: int) -> tuple[KVGroup, ...]:
    """One for each of the drafter's windows. All follow the target's first block table."""
    windows = (shape.windows or (0,) * shape.num_layers)[: shape.num_layers] if shape else (0,)
    return tuple(
        KVGroup("full", tuple(n for n, own in enumerate(windows) if own == size), block_size, size)
        for size in sorted(set(windows))
    )


class NetworkDrafter(Drafter):
    """A network with a KV cache mirrors every batch, so cached prefixes hold its KV too.

    One that reads the target's states lags by a position: it pairs each with the next token.
    One that does not has to read the new token as well, so its batch is a token longer.
    """

    def __init__(
        self, config: EngineConfig, model: DraftModel, step: Verified, arenas: Arenas
    ) -> None:
        config = replace(config, kv_groups=_own_groups(model.attention, config.block_size))
        self._config, self._model, self._step, self._arenas = config, model, step, arenas
        self._lag = int(model.reads_target)
        self._layouts = head_layouts(config, model.attention) if model.attention else []
        state, requests = step.inputs.rows.state, config.max_num_seqs
        state = state._replace(
            block_tables=state.block_tables[:1].expand(len(config.kv_groups), -1, -1)
        )
        most = step.inputs.graph_size(requests) or requests
        shapes: dict[str, tuple[int, ...]] = {"rows": (most,), "lasts": (most,)}
        shared = (self._layouts, arenas.device, shapes)
        sizes = tuple(x for x in config.graph_sizes if x <= min(most, _MOST_IN_A_GRAPH))
        rounds = replace(config, max_num_batched_tokens=most, graph_sizes=sizes)
        self._rounds = self._first = Pass(rounds, *shared, 1, state.block_tables)
        if model.attention:
            longer = 1 - self._lag
            tokens = config.max_num_batched_tokens + longer * requests
            mirror = replace(config, max_num_batched_tokens=tokens)
            self._first = Pass(mirror, *shared, 1 + config.most_drafts + longer, state.block_tables)
        self._rows, self._lasts = self._first.tables["rows"], self._first.tables["lasts"]
        """Of each proposing request: its row, and its last token in the first pass."""
        self._cursor = torch.zeros_like(state.computed)
        self._state = state._replace(computed=self._cursor)
        self._states = step.sampler.hidden.new_zeros(most, model.state_size)
        self._drawn = torch.zeros_like(self._rows)

    def allocate_caches(self, num_blocks: int, target: KVCache) -> list[KVCache]:
        if not self._model.attention:
            self._cache = target  # a batch needs one, but nothing reads it
            return []
        groups = self._config.kv_groups
        self._cache = KVCache(groups, self._layouts, num_blocks, self._arenas, one_table=True)
        return [self._cache]

    def graph_functions(self) -> dict[Hashable, Callable[[], object]]:
        functions: dict[Hashable, Callable[[], object]] = {}
        for size in self._first.graph_batches() if self._model.attention else ():
            functions["read", size] = partial(self._read, size)
        decodes = {size.tokens: size for size in self._rounds.graph_batches()}
        for size in decodes.values():
            for depth in self._distinct_depths():
                functions["draft", depth, size] = partial(self._draft, depth, size)
        return functions

    def exercise(self, sizes: list[int]) -> None:
        for each in (self._first, self._rounds):
            each.tables.clear()  # torch's own kernels take their indices from there
            each.lay_out(*np.array([[0], [0], [1]], np.int32))
            each.tables.flush()
            each.build(self._state, self._lag)
        longest = [] if self._lag else [sizes[-1] + self._config.max_num_seqs]
        for tokens in [*sizes, *longest] if self._model.attention else ():
            self._read(self._first.least_size(tokens))
        for tokens in {min(tokens, len(self._rows)) for tokens in sizes}:
            for depth in self._distinct_depths():
                self._draft(depth, self._rounds.least_size(tokens))

    def propose(self, plan: StepPlan, graphs: Graphs) -> list[Tensor]:
        rows, starts, counts = np.array((plan.rows, plan.starts, plan.counts), dtype=np.int32)
        chosen, mirrors = np.array(plan.proposing, dtype=np.intp), bool(self._model.attention)
        counts[chosen] += 1 - self._lag
        picks = (rows[chosen], counts.cumsum()[chosen] - 1)
        if mirrors:
            self._mirror(self._first.lay_out(rows, starts, counts), picks, graphs)
        if not len(chosen):
            return []

        ends = (starts + counts)[chosen] + plan.depth
        size = self._rounds.lay_out(rows[chosen], ends, np.ones_like(ends))
        if not mirrors:
            self._pick(size, *picks)
            self._cursor.copy_(self._step.inputs.rows.state.computed)
        self._rounds.tables.flush()
        drafts = []
        for depth in range(plan.depth):
            if depth or not mirrors:
                self._rounds.build(self._state, self._lag)
            if not graphs.replay(("draft", depth if self._model.by_depth else min(depth, 1), size)):
                self._draft(depth, size)
            drafts.append(download(self._drawn[: len(chosen)]))
        return drafts

    def _distinct_depths(self) -> range:
        most = self._config.most_drafts
        return range(most if self._model.by_depth else min(most, 2))

    def _pick(self, size: BatchSize, rows: np.ndarray, lasts: np.ndarray) -> None:
        padded = np.zeros((2, min(size.tokens, len(self._rows))), np.int32)
        padded[0] = self._step.inputs.rows.spare
        padded[:, : len(rows)] = rows, lasts
        self._first.tables.write(self._rows, (), padded[0])
        self._first.tables.write(self._lasts, (), padded[1])

    def _mirror(self, size: BatchSize, picks: tuple[np.ndarray, ...], graphs: Graphs) -> None:
        self._pick(size, *picks)
        self._first.tables.flush()
        target = self._step.inputs
        rows, firsts, _ = target.entries[:-1].T
        self._cursor[rows] = target.tokens.positions[firsts] + self._lag
        self._first.build(self._state, self._lag)
        if not graphs.replay(("read", size)):
            self._read(size)

    def _last_accepted(self, count: int) -> Tensor:
        return self._lasts[:count] - self._step.rejected.index_select(0, self._rows[:count])

    def _read(self, size: BatchSize) -> None:
        """Leave each proposing request's state, and its cursor at the place of its first draft."""
        step = self._step
        given = (x if x is None else x[: size.tokens] for x in (step.hidden, step.auxiliary))
        states = self._model.read(self._first.batch(size, self._cache), *given)
        lasts = self._last_accepted(size.tokens)
        torch.index_select(states, 0, lasts, out=self._states[: len(lasts)])
        torch.add(step.inputs.rows.state.computed, 1, out=self._cursor)

    def _draft(self, depth: int, size: BatchSize) -> None:
        model, step, states = self._model, self._step, self._states[: size.tokens]
        if depth:
            states.copy_(model.extend(depth, self._rounds.batch(size, self._cache), states))
        elif not model.attention:
            lasts = self._last_accepted(size.tokens)
            given = (x if x is None else x[lasts] for x in (step.hidden, step.auxiliary))
            states.copy_(model.read(self._rounds.batch(size, self._cache), *given))
        for start in range(0, size.tokens, SLICE):
            part = slice(start, min(start + SLICE, size.tokens))
            logits = model.logits(depth, states[part])
            step.sampler.guess(logits, self._rows[part], self._state, self._drawn[part])
