"""Sweeps the tiles of the experts' two products, within a chain of whole expert layers."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.shape import Shape
from bench.sweep_timing import brief, microseconds, ranking
from hotloop.kernels import runtime
from hotloop.kernels.linear import linear
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.moe import ExpertWeights, run_experts_triton, tiles_for
from hotloop.kernels.moe_grouped import GroupedTiles
from hotloop.kernels.moe_route import Routes, route
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import FP8, SCALE_BLOCK, Norm, Stream, Weight

_TOKENS = (1, 4, 8, 64, 128, 256, 512, 1024, 2048, 8192)
_LAYERS = 4
"""Enough that no weight is still in L2 when its turn comes again."""
_MATVEC, _PRODUCTS = 0, ("gate_up", "down")


class MoeSweep:
    """Options: `fp8` or `blocks` for FP8 with scales by channel or by block, and token counts."""

    def __init__(
        self, name: str, options: list[str], compiling: bool, device: str = "cuda"
    ) -> None:
        shape = Shape.load(name)
        if not shape.experts:
            raise SystemExit(f"{name} has no experts")
        self.blocks, self.top_k = "blocks" in options, shape.top_k
        self.fp8 = self.blocks or "fp8" in options
        counts = [option for option in options if option not in ("fp8", "blocks")]
        self.tokens = [int(n) for option in counts for n in option.split(",")] or _TOKENS
        self._normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
        hidden, inner = shape.config["hidden_size"], shape.expert_width
        self.layers = []
        for _ in range(1 if compiling else _LAYERS):
            # Every core compiles at once, and compiling reads no weights.
            stack = partial(self._stack, shape.experts, 1 if compiling else shape.experts)
            (gate_up, first), (down, second) = stack(2 * inner, hidden), stack(hidden, inner)
            router = Weight(self._normal(shape.experts, hidden) * hidden**-0.5)
            self.layers.append((router, ExpertWeights(gate_up, down, first, second, shape.experts)))
        self.hidden = self._normal(max(self.tokens), hidden)
        self.norm = Norm(torch.ones_like(self.hidden[0]), 1e-6)

    def launches(self) -> list[Callable[[], object]]:
        """Each has a new candidate for both products."""
        found: list[Callable[[], object]] = []
        for tokens in self.tokens:
            pairs = [self._ruled(tokens)]
            for height in self._heights(tokens):
                firsts, seconds = (self._candidates(height, op) for op in _PRODUCTS)
                longest = max(len(firsts), len(seconds))
                both = zip(itertools.cycle(firsts), itertools.cycle(seconds))
                pairs += itertools.islice(both, longest)
            found += [partial(self._chain, tiles, tokens) for tiles in pairs]
        return found

    def run(self) -> None:
        for tokens in self.tokens:
            ruled = self._ruled(tokens)
            time = self._time(ruled, tokens)
            print(f"{tokens} tokens: {time:.1f} us a layer by the rules,", *map(brief, ruled))
            for height in self._heights(tokens):
                chosen = [self._candidates(height, op)[0] for op in _PRODUCTS]
                for index, op in enumerate(_PRODUCTS):
                    times = {}
                    for chosen[index] in self._candidates(height, op):
                        times[chosen[index]] = self._time(tuple(chosen), tokens)
                    chosen[index] = min(times, key=times.__getitem__)
                    print(f"  {op}: {ranking(times, 4)}")

    def _time(self, tiles: Any, tokens: int) -> float:
        return microseconds(partial(self._chain, tiles, tokens)) / len(self.layers)

    def _chain(self, tiles: Any, tokens: int) -> None:
        stream = Stream(self.hidden[:tokens].clone())
        for router, experts in self.layers:
            x = add_norm(stream, self.norm).values
            routes = route(linear(Stream(x), router, dtype=torch.float32), self.top_k, True)
            run_experts_triton(x, routes, experts, stream, tiles)
        add_norm(stream, self.norm)

    def _ruled(self, tokens: int) -> Any:
        like = torch.empty(tokens, self.top_k, device="meta")
        return tiles_for(Routes(like, like), self.layers[0][1], runtime.gpu_of(self.hidden))

    def _heights(self, tokens: int) -> list[int]:
        """The rules' own and its neighbours."""
        ruled = getattr(self._ruled(tokens)[0], "tokens", 8)
        near = [height for height in (16, 32, 64, 128) if ruled // 2 <= height <= 2 * ruled]
        return [_MATVEC, 16] if tokens <= 8 else near

    def _candidates(self, height: int, op: str) -> list[Any]:
        gated, size = op == "gate_up", 1 if self.fp8 else 2
        if height == _MATVEC:
            rows = 2 if gated else runtime.power_of_two(self.top_k)
            depths = [SCALE_BLOCK] if self.blocks else [256, 1024, 2048]
            sizes = ((2048, 4), (4096, 4), (8192, 4), (16384, 4), (16384, 8))
            return [
                MatvecTiles(weights // rows // depth, depth, warps)
                for depth, (weights, warps) in itertools.product(depths, sizes)
                if weights >= rows * depth
            ]
        found = []
        depths = [SCALE_BLOCK] if self.blocks else [128 // size, 256 // size]
        budgets = (54, 74, 112, 224)
        for outputs, depth, kilobytes in itertools.product((64, 128, 256), depths, budgets):
            sums = outputs * (1 + gated) * height
            stage = (outputs * (1 + gated) + height) * depth * size
            if (stages := min(kilobytes * 1024 // stage, 6)) >= 3 and sums <= 32768:
                warps = 8 if sums == 32768 or outputs == 256 else 4
                found += [GroupedTiles(height, outputs, depth, stages, warps, b) for b in (1, 8)]
        return list(dict.fromkeys(found))

    def _stack(self, slots: int, drawn: int, outputs: int, inputs: int) -> tuple[Any, Any]:
        values, scales = self._normal(drawn, outputs, inputs), None
        if self.fp8:
            rows = runtime.ceil_div(inputs, SCALE_BLOCK) if self.blocks else 1
            scales = torch.full((slots, rows, outputs), inputs**-0.5, device=values.device)
        values = values.to(FP8) if self.fp8 else values.mul_(inputs**-0.5)
        return values.expand(slots, -1, -1), scales
