"""KV offloading on a shape with random weights: restoring a prefix against recomputing it.

Run `python -m bench.offload`. Both times are to the first token, with a cache so full that every
new block evicts another. It also times decoding in such a cache, with and without offloading.
"""

import argparse
import itertools
import random
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from bench.report import spread, table
from bench.shape import Shape, shape_names
from hotloop import LLM, RequestOutput, SamplingParams

_CACHED_PROMPTS = 4
"""The size of the device's cache."""


@dataclass
class Figures:
    """Times are in milliseconds, and those in a dict are by whether the engine offloads."""

    prefill: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    decode: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    restore: list[float] = field(default_factory=list)
    same_output: bool = True

    @property
    def speedup(self) -> float:
        return statistics.median(self.prefill[False]) / statistics.median(self.restore)


class _Trial:
    def __init__(self, llm: LLM, tokens: int) -> None:
        self._llm, self._tokens, self._seeds = llm, tokens, itertools.count()

    def prompt(self, length: int) -> list[int]:
        ids = range(self._llm.config.model.vocab_size)
        return random.Random(next(self._seeds)).choices(ids, k=length)

    def run(
        self, prompts: list[list[int]], max_tokens: int = 1, logprobs: int | None = None
    ) -> tuple[float, RequestOutput]:
        params = SamplingParams(
            max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=logprobs
        )
        start = time.perf_counter()
        outputs = self._llm.generate(prompts, params, use_tqdm=False)
        return 1000 * (time.perf_counter() - start), outputs[0]

    def evict(self) -> None:
        config = self._llm.config
        for _ in range(config.num_blocks // (self._tokens // config.block_size) + 1):
            self.run([self.prompt(self._tokens)])

    def restore(
        self, prompt: list[int], logprobs: int | None = None
    ) -> tuple[float, RequestOutput]:
        self.evict()
        before = self._loaded()
        result = self.run([prompt], logprobs=logprobs)
        if self._loaded() - before < len(prompt) - self._llm.config.block_size:
            raise RuntimeError("the prefix did not come from the host")
        return result

    def decode(self) -> float:
        """The time of a step, for a batch that fills half of the cache."""
        size = self._llm.config.block_size
        steps = min(4 * size, self._tokens // 2)
        count = max(min(_CACHED_PROMPTS * self._tokens // 2 // (steps + size), 64), 1)
        return self.run([self.prompt(1 + i % size) for i in range(count)], steps)[0] / steps

    def _loaded(self) -> int:
        metrics: list[Any] = self._llm.get_metrics()
        return sum(each.value for each in metrics if "external_prefix_cache_hits" in each.name)


def measure(shape: Shape, device: str, tokens: int, repeats: int, **options: Any) -> Figures:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    prompt_bytes = 2 * shape.layers * shape.kv_width * dtype.itemsize * (tokens + 64)
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": tokens + 64}
    options |= {"dtype": str(dtype)[6:], "kv_cache_memory_bytes": _CACHED_PROMPTS * prompt_bytes}
    figures = Figures()
    for offloads in (False, True):
        size = 8 * prompt_bytes / 2**30 if offloads else None
        with LLM(str(shape.folder), device=device, kv_offloading_size=size, **options) as llm:
            trial = _Trial(llm, tokens)
            for _ in range(3):  # by now every slot on the host has been used, and so is pinned
                trial.evict()
            for _ in range(repeats):
                figures.prefill[offloads].append(trial.run([prompt := trial.prompt(tokens)])[0])
                if offloads:
                    # Random weights may give one token whatever the KV is, but not one logprob.
                    hit = trial.run([prompt], logprobs=2)[1]
                    figures.restore.append(trial.restore(prompt)[0])
                    figures.same_output &= trial.restore(prompt, 2)[1].outputs == hit.outputs
                figures.decode[offloads].append(trial.decode())
    return figures


def markdown(figures: Figures) -> str:
    rows = [
        ["Recompute the prefix, ms", spread(figures.prefill[False]), ""],
        ["Restore it, ms", spread(figures.restore), ""],
        ["Restoring is faster by", f"{figures.speedup:.1f}x", "at least 3x"],
        ["Output as from the device's cache", str(figures.same_output), "True"],
        ["Compute it while offloading, ms", spread(figures.prefill[True]), "as without"],
        ["Decode, ms a step", spread(figures.decode[False]), ""],
        ["Decode while offloading, ms a step", spread(figures.decode[True]), "as without"],
    ]
    return table(["Measure", "Result", "Target on a GPU"], rows)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    default, tokens = ("llama-3.1-8b", 8000) if device == "cuda" else ("smollm2-135m", 256)
    parser.add_argument("--shape", default=default, help=f"a folder, or one of {shape_names()}")
    parser.add_argument("--tokens", type=int, default=tokens, help="the length of the prefix")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    shape = Shape.load(options.shape)
    figures = measure(shape, device, options.tokens, options.repeats)
    title = f"Offloading {options.tokens:,} tokens: {shape.name} on {device}"
    print(f"### {title}\n\n{markdown(figures)}")


if __name__ == "__main__":
    main()
