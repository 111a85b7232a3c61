"""Runs the model with each row's own adapter."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.lora import lora_embedding, lora_linear
from hotloop.kernels.lora_groups import BASE, Groups, group
from hotloop.kernels.operands import Stream
from hotloop.protocol import lora
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.messages import CallResult
from hotloop.protocol.plan import StepPlan
from hotloop.worker.arena import Arenas
from hotloop.worker.batch import Batch
from hotloop.worker.device import model_dtype
from hotloop.worker.lora.slots import Slots
from hotloop.worker.lora.store import Store
from hotloop.worker.models.base import CausalLM, DecoderLayer
from hotloop.worker.models.layers import Embedding, Linear, Normalization
from hotloop.worker.overlay import Overlay
from hotloop.worker.tables import Tables

_ADAPTED = "lora"


class LoRAOverlay(Overlay):
    """It wraps the model's products. Outside `forward` and `logits` they are the base model's."""

    operations = lora.WorkerOperation

    def __init__(self, model: CausalLM, config: EngineConfig, arenas: Arenas) -> None:
        super().__init__(model)
        assert config.lora is not None
        # The fused products round differently, which would make a base row depend on its batch.
        self.variants = (_ADAPTED,) if config.batch_invariant else (_ADAPTED, None)
        self._slots = Slots(model, config.lora, model_dtype(config), arenas)
        self._store = Store(self._slots, model, config.lora.max_lora_rank)
        self._group = partial(
            group, num_slots=config.lora.max_loras, fixed_order=config.batch_invariant
        )
        self._groups: Groups | None = None
        self._wanted_groups: Groups | None = None

        # Which slot each row and each token has, here and on the device.
        self._rows = np.full(config.max_num_seqs + 1, BASE, np.int32)
        self._tokens = np.empty(0, np.int32)
        tokens = max((config.max_num_batched_tokens, *config.graph_sizes))
        self._tables = Tables({"rows": self._rows.shape, "tokens": (tokens,)}, arenas.device)
        for name in ("rows", "tokens"):
            self._tables[name].fill_(BASE)

        for part in self._slots.deltas:
            if isinstance(part, Linear):
                vars(part)["product"] = partial(self._linear, part)
            else:
                vars(part)["look_up"] = partial(self._embed, part)
        last = model.layers[-1]
        if isinstance(last, DecoderLayer):  # transformers' layers compute every token to the end
            vars(last)["finish"] = partial(self._finish_last, last.finish)

    def call(self, operation: lora.WorkerOperation) -> CallResult:
        return self._store.call(operation)

    def stage(self, plan: StepPlan, tokens: int) -> Hashable:
        """A steady decode uploads nothing."""
        tables, changed = self._tables, False
        for join in plan.joins:
            slot = BASE if join.adapter_slot is None else join.adapter_slot
            changed |= slot != self._rows[join.row]
            self._rows[join.row] = slot
        if changed:
            tables.write(tables["rows"], (), self._rows)
        slots = self._rows[plan.rows]
        adapted = plan.pace.adapted if plan.pace else slots.max() > BASE
        adapted |= None not in self.variants
        if adapted:
            spread = np.full(tokens, BASE, np.int32)
            spread[: sum(plan.counts)] = slots.repeat(plan.counts)
            if not np.array_equal(spread, self._tokens):
                tables.write(tables["tokens"], (), spread)
                self._tokens, changed = spread, True
        if changed:
            tables.flush()
        return _ADAPTED if adapted else None

    def forward(self, batch: Batch, variant: Hashable) -> Tensor:
        if variant is None:
            return self.model(batch)
        slots = self._tables["tokens"][: len(batch.ids)]
        wanted = None if batch.wanted is None else self._group(slots, batch.wanted)
        with self._adapting(self._group(slots, None), wanted):
            return self.model(batch)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Sampling has no variants, so the kernels find out whether a row adapts the head."""
        with self._adapting(self._group(self._tables["rows"], rows), None):
            return self.model.logits(hidden)

    @contextlib.contextmanager
    def _adapting(self, groups: Groups, wanted: Groups | None) -> Iterator[None]:
        self._groups, self._wanted_groups = groups, wanted
        try:
            yield
        finally:
            self._groups = self._wanted_groups = None

    def _finish_last(self, finish: Callable[..., None], *args: Any) -> None:
        """From here on, the model computes only `batch.wanted`."""
        self._groups = self._wanted_groups or self._groups
        finish(*args)

    def _linear(
        self,
        part: Linear,
        x: Stream,
        norm: Normalization | None = None,
        into: Stream | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if self._groups is None:
            return Linear.product(part, x, norm, into, dtype)
        deltas, gain = self._slots.deltas[part], norm.operand if norm else None
        return lora_linear(x, part.operand, deltas, self._groups, gain, into, dtype)

    def _embed(self, part: Embedding, ids: Tensor) -> Tensor:
        y = Embedding.look_up(part, ids)
        if self._groups is None:
            return y
        return lora_embedding(ids, y, self._slots.deltas[part], self._groups)
