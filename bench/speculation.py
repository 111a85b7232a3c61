"""What verifying drafts costs at batch 1: `python -m bench.speculation SHAPE`.

Random weights sampled at temperature 1 never repeat themselves, so n-gram's drafts are proposed at
every step and all rejected. A token is then a step, with and without speculation.
"""

import argparse
import random
import statistics
import time
from typing import Any, NamedTuple

from bench.shape import Shape
from hotloop import LLM, Counter, SamplingParams

DRAFTS, PROMPT = 4, 128
_NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFTS}
CASES: dict[str, tuple[dict[str, Any] | None, float | None]] = {
    "no speculation": (None, None),
    f"{DRAFTS} drafts verified at every step": (_NGRAM | {"adaptive": False}, 1.15),
    "rejected drafts, once adapted": (_NGRAM, 1.05),
}
"""Each with the most plain steps that its step may cost."""


class Cost(NamedTuple):
    step_ms: list[float]
    verified: float
    """Drafts a step."""
    accepted: float


def measure(shape: Shape, speculation: dict[str, Any] | None, output: int, repeats: int) -> Cost:
    rng = random.Random(0)
    options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
    with LLM(str(shape.folder), speculative_config=speculation, **options) as llm:

        def seconds(tokens: int) -> float:
            prompt = rng.choices(range(shape.vocab), k=PROMPT)
            params = SamplingParams(max_tokens=tokens, ignore_eos=True, seed=rng.getrandbits(32))
            began = time.perf_counter()
            llm.generate([prompt], params, use_tqdm=False)
            return time.perf_counter() - began

        def counts() -> list[int]:
            found = {m.name: m.value for m in llm.get_metrics("") if isinstance(m, Counter)}
            return [int(found.get(f"spec_decode_num_{x}_tokens", 0)) for x in ("draft", "accepted")]

        seconds(output)
        before = counts()
        steps = [1000 * (seconds(output) - seconds(1)) / (output - 1) for _ in range(repeats)]
        gains = (new - old for old, new in zip(before, counts(), strict=True))
        return Cost(steps, *(gain / (repeats * (output - 1)) for gain in gains))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.load)
    parser.add_argument("--output", type=int, default=256, help="tokens in each run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    plain = None
    for name, (speculation, target) in CASES.items():
        cost = measure(options.shape, speculation, options.output, options.repeats)
        median = statistics.median(cost.step_ms)
        plain = plain or median
        line = f"{name}: {median:.3f} ms ({min(cost.step_ms):.3f} to {max(cost.step_ms):.3f})"
        if target:
            line += (
                f", {median / plain:.3f} plain steps (target {target}); "
                f"{cost.verified:.2f} drafts verified and {cost.accepted:.3f} accepted a step"
            )
        print(line, flush=True)


if __name__ == "__main__":
    main()
