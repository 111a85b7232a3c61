"""Sweeps one product's tiles at a time within a chain of whole layers, since kernels overlap."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

from bench.shape import Shape
from bench.sweep_timing import brief, microseconds, ranking
from hotloop.kernels import linear_tiles, runtime
from hotloop.kernels.linear import linear_triton
from hotloop.kernels.linear_tiles import Tiles
from hotloop.kernels.matmul_few import FewTiles
from hotloop.kernels.matmul_many import ManyTiles
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import FP8, Norm, Stream, Weight

_TOKENS = (1, 16, 64, 128, 256, 384, 512, 1024, 8192)
_CHAIN_BYTES = 2**30
_INTO_STREAM = ("out", "down")


class LinearSweep:
    def __init__(self, name: str, options: list[str], compiling: bool) -> None:
        shape = Shape.load(name)
        self.fp8 = "fp8" in options
        counts = [int(n) for option in options if option != "fp8" for n in option.split(",")]
        self.tokens = counts or _TOKENS
        hidden, inner = shape.config["hidden_size"], shape.config["intermediate_size"]
        queries, keys = shape.query_width, shape.kv_width
        sizes = {
            "qkv": (queries + 2 * keys, hidden),
            "out": (hidden, queries),
            "gate_up": (2 * inner, hidden),
            "down": (hidden, inner),
        }
        depth = 1 if compiling else -(-_CHAIN_BYTES // sum(2 * n * k for n, k in sizes.values()))
        self.layers = [
            {op: self._weight(*size, op == "gate_up") for op, size in sizes.items()}
            for _ in range(depth)
        ]
        self.norm = Norm(_normal(hidden).abs(), 1e-5)
        self.hidden, self.heads = (
            _normal(max(self.tokens), hidden),
            _normal(max(self.tokens), queries),
        )
        self.inner = _normal(max(self.tokens), inner)

    def launches(self) -> list[Callable[[], object]]:
        return [
            partial(self._product, op, weight, tiles, Stream(self.hidden[:tokens]))
            for tokens in self.tokens
            for op, weight in self.layers[0].items()
            for tiles in self._candidates(op, tokens)
        ]

    def run(self) -> None:
        for tokens in self.tokens:
            chosen = {op: self._candidates(op, tokens)[0] for op in self.layers[0]}
            print(f"{tokens} tokens: {self._time(chosen, tokens):.1f} us a layer by the rules")
            for op, ruled in list(chosen.items()):
                times = {
                    t: self._time(chosen | {op: t}, tokens) for t in self._candidates(op, tokens)
                }
                chosen[op] = min(times, key=times.__getitem__)
                library = f" cuBLAS={times[None]:.1f}" if None in times else ""
                print(f"  {op}: {ranking(times, 6)} | {brief(ruled)}={times[ruled]:.1f}{library}")

    def _time(self, chosen: dict[str, Tiles], tokens: int) -> float:
        def chain() -> None:
            stream = Stream(self.hidden[:tokens].clone())
            for layer in self.layers:
                for op, weight in layer.items():
                    self._product(op, weight, chosen[op], stream)
            add_norm(stream, self.norm)

        return microseconds(chain) / len(self.layers)

    def _product(self, op: str, weight: Weight, tiles: Tiles, stream: Stream) -> None:
        if op in _INTO_STREAM:
            x = (self.heads if op == "out" else self.inner)[: len(stream.values)]
            stream.pending = None
            linear_triton(Stream(x), weight, None, stream, torch.bfloat16, tiles)
        else:
            linear_triton(stream, weight, self.norm, None, torch.bfloat16, tiles)

    def _weight(self, outputs: int, inputs: int, gated: bool) -> Weight:
        values = _normal(outputs, inputs)
        if not self.fp8:
            return Weight(values.mul_(inputs**-0.5), gated=gated)
        scales = torch.full((1, outputs), inputs**-0.5, device="cuda")
        return Weight(values.to(FP8), scales=scales, gated=gated)

    def _candidates(self, op: str, tokens: int) -> list[Tiles]:
        """The rules' own choice comes first."""
        weight = self.layers[0][op]
        target, size = runtime.gpu_of(weight.values), weight.values.element_size()
        found = [linear_tiles.choose(tokens, weight, torch.bfloat16, op in _INTO_STREAM, target)]
        if tokens == 1:
            shapes = [(1, 1024, 2), (2, 1024, 4), (4, 1024, 4), (8, 1024, 4), (8, 512, 4)]
            shapes += [(8, 1024, 8), (2, 2048, 4), (4, 2048, 4), (4, 2048, 8), (2, 4096, 8)]
            found += [MatvecTiles(*s) for s in shapes if s[1] <= weight.values.shape[1]]
        elif tokens <= 256:
            found += _few(
                weight, min(runtime.power_of_two(tokens), 128), tokens, op in _INTO_STREAM
            )
        if tokens >= 128:
            k = 128 // size
            found += [ManyTiles(128, 256, k, stages, 8) for stages in (3, 4)]
            found += [ManyTiles(128, 128, k, 5, 8), ManyTiles(128, 128, k, 5, 4)]
            found += [ManyTiles(64, 128, k, 8, 4), ManyTiles(64, 128, 2 * k, 4, 4)]
            found += [ManyTiles(64, 256, k, 5, 4)]
        if tokens > 1 and not self.fp8:
            found.append(None)
        return list(dict.fromkeys(found))


def _few(weight: Weight, tile: int, tokens: int, may_split: bool) -> list[Tiles]:
    found: list[Tiles] = []
    size = weight.values.element_size()
    shapes = [(32, 256), (64, 128), (64, 256)] if tile < 128 else [(64, 128), (128, 128)]
    for (outputs, depth), parts in itertools.product(shapes, (1, 2, 4, 8) if may_split else (1,)):
        programs = weight.width // outputs * parts * -(-tokens // tile)
        if may_split and not 100 < programs < 300:
            continue
        stage = (outputs * (1 + weight.gated) + tile) * depth
        for budget, prefetch in ((72, 0), (108, 0), (108, 1024), (216, 1024)):
            if (stages := min(budget * 1024 // stage, 8)) >= 3:
                warps = 8 if outputs == 128 else 4
                found.append(FewTiles(tile, outputs, depth // size, stages, parts, prefetch, warps))
    return found


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
