"""Keeps the load that the layers count on the device, and says what it was over a window."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from hotloop.protocol.experts import EPLBConfig, ExpertLoad, LayerLoad
from hotloop.worker.experts.layer import SpreadLayer, Team


class LoadMeter:
    """Every rank sees every replica's tokens, so reading the load needs no collective."""

    def __init__(self, layers: dict[int, SpreadLayer], settings: EPLBConfig) -> None:
        self._layers, self._settings = layers, settings
        self._counts = [each.counts for each in layers.values() if each.counts is not None]
        self._earlier = torch.zeros_like(torch.stack(self._counts).sum(2))
        """[layers, experts]: the load up to the last rebalance."""
        self._marks = deque([(0, self._earlier.clone())])
        """Steps at which a window starts, and the total load by then."""
        self.steps = self.rebalances = 0

    def forget(self) -> None:
        for counts in self._counts:
            counts.zero_()

    def step(self) -> bool:
        """Call it before each step. Returns whether a rebalance is due first."""
        done, window, interval = (
            self.steps,
            self._settings.window_size,
            self._settings.step_interval,
        )
        self.steps += 1
        if done and (done + window) % interval == 0:
            self._marks.append((done, self._total()))
        while len(self._marks) > 1 and self._marks[1][0] <= done - window:
            self._marks.popleft()
        return done > 0 and done % interval == 0

    def close_period(self, team: Team) -> np.ndarray:
        """Before experts change places. Returns the window's load, as the first rank saw it."""
        self._earlier.copy_(self._total())
        self.forget()
        window = self._earlier - self._marks[0][1]
        steps = window.new_tensor([self.steps, self.rebalances])
        for tensor in (self._earlier, window, steps):  # a newcomer has seen nothing
            team.broadcast(tensor, 0)
        self.steps, self.rebalances = steps.tolist()
        return window.cpu().numpy()

    def read(self) -> ExpertLoad:
        counts, totals = torch.stack(self._counts).cpu().numpy(), self._total().tolist()
        layers = []
        for (index, layer), cells, total in zip(self._layers.items(), counts, totals, strict=True):
            ranks = np.bincount(layer.owners.ravel(), cells.ravel(), len(layer.placement))
            placement = layer.placement.tolist()
            layers.append(LayerLoad(index, total, ranks.astype(int).tolist(), placement))
        return ExpertLoad(layers, self.rebalances)

    def _total(self) -> Tensor:
        return self._earlier + torch.stack(self._counts).sum(2)
