"""Sweeps the attention kernel's tiles, and how finely long contexts are split."""

import itertools
import random
from collections.abc import Callable

import numpy as np
import torch

from bench.shape import Shape
from bench.sweep_timing import microseconds, ranking
from hotloop.kernels import runtime
from hotloop.kernels.attention import AttentionTiles, attend_triton
from hotloop.kernels.attention_work import Entries, HeadLayout, WorkPlanner
from hotloop.kernels.operands import FP8

_LAYERS = 4
_RNG = random.Random(0)
# Each request is (tokens cached, new tokens).
_DECODES = {
    "1 x 300": [(300, 1)],
    "1 x 32,000": [(32_000, 1)],
    "16 x 1,000": [(1000, 1)] * 16,
    "64 x 1,150": [(1150, 1)] * 64,
    "100 mixed": [(_RNG.randint(800, 1800), 1) for _ in range(100)],
    "400 mixed": [(_RNG.randint(300, 1300), 1) for _ in range(400)],
}
_PREFILLS = {"8 x 2,048": [(0, 2048)] * 8, "28 x 570": [(0, 570)] * 28, "deep": [(16_384, 4096)]}
_NARROW = [
    *(AttentionTiles(16, 64, 4, stages) for stages in (2, 3, 5, 7)),
    *(AttentionTiles(16, 32, warps, stages) for warps in (2, 4) for stages in (3, 5, 7)),
    *(AttentionTiles(rows, 64, 4, stages, True, True) for rows in (16, 64) for stages in (3, 5)),
    AttentionTiles(16, 64, 2, 3),
    AttentionTiles(64, 64, 4, 3),
    AttentionTiles(64, 64, 4, 5),
]
_WIDE = [
    AttentionTiles(rows, keys, warps, stages, True, True)
    for rows, warps in ((64, 4), (128, 4), (128, 8))
    for keys in (64, 128)
    for stages in (3, 5)
]
_WIDE += [
    AttentionTiles(128, 64, 8, 3, True, True, 128),
    AttentionTiles(128, 64, 8, 1, True, True, 128),
    AttentionTiles(128, 32, 8, 5, True, True, 128),
    AttentionTiles(128, 32, 4, 5, True, True),
    AttentionTiles(64, 64, 4, 1, True, True, 128),
    AttentionTiles(256, 64, 16, 5, True, True),
    AttentionTiles(128, 64, 8, 3, False, False, 128),
]


class AttentionSweep:
    def __init__(self, name: str, options: list[str], compiling: bool) -> None:
        shape, dtype = Shape.load(name), torch.bfloat16
        cached = FP8 if "fp8" in options else dtype
        heads = (shape.query_width // shape.head_dim, shape.kv_width // shape.head_dim)
        self.layout = HeadLayout(*heads, shape.head_dim, 64, dtype, cached)
        size = (_LAYERS, (1024 if compiling else 400_000) * 2 * shape.kv_width)
        self.memory = torch.randn(size, device="cuda", dtype=dtype).to(cached)

    def launches(self) -> list[Callable[[], object]]:
        narrow = [self._step([(1, 1)], tiles, False) for tiles in _NARROW]
        return [*narrow, *(self._step([(0, 300)], tiles, True) for tiles in _WIDE)]

    def run(self) -> None:
        for name, requests in _DECODES.items():
            times = {tiles: self._time(requests, tiles, False) for tiles in _NARROW}
            floor = sum(n for n, _ in requests) * self.memory[0].nbytes / 400_000 / 3e6
            print(f"decode {name} (floor {floor:.1f} us): {ranking(times, 17)}")
            for tiles in sorted(times, key=times.__getitem__)[:2]:
                splits = itertools.product((1, 2, 3, 4, 8), (64, 128, 512))
                by_split = {s: self._time(requests, tiles, False, *s) for s in splits}
                print(f"  (programs a multiprocessor, least part): {ranking(by_split, 15)}")
        for name, requests in _PREFILLS.items():
            pairs = sum(new * (cached + new / 2) for cached, new in requests)
            floor = 4 * pairs * self.layout.heads * self.layout.size / 784e6
            times = {tiles: self._time(requests, tiles, True) for tiles in _WIDE}
            print(f"prefill {name} (floor {floor:.1f} us): {ranking(times, 18)}")

    def _time(
        self, requests: list[tuple[int, int]], tiles: AttentionTiles, wide: bool, *split: int
    ) -> float:
        return microseconds(self._step(requests, tiles, wide, *split)) / _LAYERS

    def _step(
        self, requests: list[tuple[int, int]], tiles: AttentionTiles, wide: bool, *split: int
    ) -> Callable[[], object]:
        layout = self.layout._replace(block_size=max(tiles.keys, 64))
        target = runtime.gpu_of(self.memory)
        planner = WorkPlanner(layout, target)
        planner.narrow, planner.wide = (planner.narrow, tiles) if wide else (tiles, planner.wide)
        if split:
            planner.fill = split[0] * target.multiprocessors // layout.kv_heads
            planner.least_part = split[1]
        starts, counts = np.array(requests, dtype=np.int32).T
        entries = Entries(np.arange(len(starts)), starts, counts, counts.cumsum() - counts)
        items = torch.from_numpy(planner.plan(entries)[wide]).cuda()
        page = (2, layout.kv_heads, layout.block_size, layout.size)
        caches = self.memory.view(_LAYERS, -1, *page)
        blocks = -(-(starts + counts) // layout.block_size)
        table = torch.zeros(len(starts), 512, dtype=torch.int32)
        owned = torch.arange(512) < torch.from_numpy(blocks)[:, None]
        table[owned] = torch.randperm(caches.shape[1])[: blocks.sum()].int()
        positions = torch.cat([torch.arange(s, s + c) for s, c in requests]).int().cuda()
        q = torch.randn(
            len(positions), layout.heads, layout.size, device="cuda", dtype=layout.dtype
        )
        scratch = None if wide else planner.scratch(q.device)
        rest = (torch.empty_like(q), table.cuda(), positions, items, 0.1, tiles, scratch)

        def step() -> None:
            for cache in caches:
                attend_triton(q, cache, *rest)

        return step
