"""What a workload works with: a started engine, prompts that never repeat, and the limits."""

import random
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, cast

from bench.engines import Batch, BatchingEngine, Engine
from bench.limits import Lengths, Limits


class Trial:
    def __init__(self, engine: Engine, vocab: int, limits: Limits) -> None:
        self.engine = engine
        self.limits = limits
        # Clear of the special tokens at either end of real vocabularies.
        self._token_ids = range(min(1000, vocab // 2), min(100_000, vocab))
        self._rng = random.Random(1)

    def prompt(self, length: int) -> list[int]:
        return self._rng.choices(self._token_ids, k=length)

    def submit(self, lengths: Lengths, shared: int = 0, **sampling: Any) -> Batch:
        """Run all the requests at once. Their first `shared` tokens are the same, and new."""
        prefix = self.prompt(shared)
        prompts = [prefix + self.prompt(inp - shared) for inp, _ in lengths]
        wanted = [out for _, out in lengths]
        batch = self.engine.generate(prompts, wanted, **sampling)
        _check_lengths(batch.output_lengths, wanted)
        if batch.cached_tokens > shared * (len(lengths) - 1):
            raise RuntimeError(f"the prefix cache served {batch.cached_tokens} tokens: too many")
        return batch

    def seconds(self, lengths: Lengths, shared: int = 0, **sampling: Any) -> float:
        return self.submit(lengths, shared, **sampling).seconds

    def stream(self, arrivals: Sequence[float], lengths: Lengths) -> list[list[float]]:
        """Add each request when it is due; return the seconds from then to each of its tokens.

        A request that falls due during a step is added after it, and that wait is counted.
        """
        engine = cast(BatchingEngine, self.engine)
        pending = deque(enumerate([self.prompt(inp) for inp, _ in lengths]))
        times: list[list[float]] = [[] for _ in lengths]
        start = time.perf_counter()
        while pending or not engine.idle():
            wait = start + arrivals[pending[0][0]] - time.perf_counter() if pending else None
            if wait is not None and wait <= 0:
                index, prompt = pending.popleft()
                engine.add_stream(f"stream-{index}", prompt, lengths[index][1])
            elif not engine.idle():
                outputs, now = engine.step(), time.perf_counter() - start
                for request_id, count in outputs:
                    index = int(request_id.removeprefix("stream-"))
                    times[index] += [now - arrivals[index]] * count
            elif wait is not None:
                time.sleep(wait)
        _check_lengths([len(tokens) for tokens in times], [out for _, out in lengths])
        return times


def _check_lengths(produced: list[int], wanted: list[int]) -> None:
    for got, asked in zip(produced, wanted, strict=True):
        if got != asked:
            raise RuntimeError(f"a request for {asked} tokens produced {got}")
