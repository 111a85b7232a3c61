"""Runs a step's encodes, outside the graphs, and keeps their outputs at a fixed address."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hotloop.protocol.media import Encode, MediaItem
from hotloop.protocol.plan import StepPlan
from hotloop.worker.batch import Batch

if TYPE_CHECKING:
    from hotloop.worker.runner import Runner


class Encoder:
    """A model makes one for its runner. A subclass says how the outputs reach the decoder."""

    rows_at_once = 1
    """Items of one shape are encoded together, up to this many rows."""

    def __init__(self, runner: "Runner") -> None:
        config = runner.config
        assert config.model.media
        self.spec, self.device = config.model.media, runner.device
        self._alone = config.batch_invariant
        self._encodes = runner.ranks.is_first
        shape = (config.encoder_rows if self._encodes else 0, runner.model.shape.hidden_size)
        like = torch.empty(shape, dtype=runner.sampler.hidden.dtype, device="meta")
        (self.outputs,) = runner.arenas.carve([like], "the encoder's cache", "kv_cache")
        self.seconds: Callable[[], float] | None = None
        """What the last step spent encoding, if anything. Call it once the step is done."""

    def encode(self, data: Tensor) -> Tensor:
        """[items, *an item's shape], scaled and in the model's type, to [rows, hidden_size]."""
        raise NotImplementedError

    def attach(self, batch: Batch) -> None:
        """Give a batch what the model reads. This is captured in graphs."""
        raise NotImplementedError

    def stage(self, plan: StepPlan, tokens: int) -> None:
        """After the step's inputs are staged, and before it runs. tokens: with padding."""
        self.seconds = None
        if plan.encodes and self._encodes:
            began = self._now()
            self._run(plan.encodes)
            ended = self._now()
            self.seconds = lambda: _between(began, ended)

    def compile(self) -> None:
        """Launch every variant of the Triton kernels that it uses."""

    def exercise(self) -> None:
        """Encode the most that is encoded at once, to measure its memory."""
        spec = self.spec
        free = spec.shape.count(0)
        side = int(spec.most_rows ** (1 / free)) if free else 0
        sides = [side] * (free - 1) + [spec.most_rows // side ** (free - 1)] if free else []
        data = np.zeros([n or sides.pop() * spec.cell for n in spec.shape], spec.dtype)
        item = MediaItem(b"", data, (1.0,) * spec.channels, (0.0,) * spec.channels)
        rows = np.arange(spec.rows_of(item), dtype=np.int32)
        if self._encodes:
            self._run([Encode(item, rows)] * max(self.rows_at_once // len(rows), 1))

    def upload(self, arrays: list[np.ndarray]) -> Tensor:
        """Stack arrays on the device, without waiting for it."""
        dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
        shape, pinned = (len(arrays), *arrays[0].shape), self.device.type == "cuda"
        staged = torch.empty(shape, dtype=dtype, pin_memory=pinned)
        np.stack(arrays, out=staged.numpy())
        return staged.to(self.device, non_blocking=True)

    def _run(self, encodes: list[Encode]) -> None:
        alike: dict[object, list[Encode]] = {}
        for each in encodes:
            item = each.item
            alike.setdefault((item.data.shape, item.scale, item.shift), []).append(each)
        for group in alike.values():
            most = 1 if self._alone else max(self.rows_at_once // len(group[0].rows), 1)
            for start in range(0, len(group), most):
                self._run_together(group[start : start + most])

    def _run_together(self, encodes: list[Encode]) -> None:
        data, first = self.upload([each.item.data for each in encodes]), encodes[0].item
        if first.scale:
            scale, shift = self.upload(
                [np.array(x, np.float32) for x in (first.scale, first.shift)]
            )
            data = torch.addcmul(shift, data.float(), scale)
        rows = self.upload([each.rows for each in encodes]).flatten().long()
        self.outputs.index_copy_(0, rows, self.encode(data.to(self.outputs.dtype)))

    def _now(self) -> float | torch.cuda.Event:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _between(began: float | torch.cuda.Event, ended: float | torch.cuda.Event) -> float:
    if isinstance(began, float) and isinstance(ended, float):
        return ended - began
    assert isinstance(began, torch.cuda.Event) and isinstance(ended, torch.cuda.Event)
    return began.elapsed_time(ended) / 1000
