"""How far FP8 weights and an FP8 KV cache move a real model's predictions.

Run `python -m bench.fp8_error`. The text is the start of the licence that Python ships.
"""

import argparse
import math
import sysconfig
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from bench.report import table
from hotloop import LLM, SamplingParams

TEXT = Path(sysconfig.get_path("stdlib"), "LICENSE.txt")
VARIANTS: dict[str, dict[str, Any]] = {
    "Unquantized": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 KV cache": {"kv_cache_dtype": "fp8"},
    "Both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


class Prediction(NamedTuple):
    logprob: float
    """Of the token that the text has there."""
    likeliest: int


def predict(model: str, tokens: int, **arguments: Any) -> list[Prediction]:
    with LLM(model, max_model_len=tokens + 1, **arguments) as llm:
        ids = llm.get_tokenizer().encode(TEXT.read_text())[:tokens]
        if len(ids) < tokens:
            raise SystemExit(f"{TEXT} has only {len(ids)} tokens; lower --tokens")
        params = SamplingParams(max_tokens=1, prompt_logprobs=1, detokenize=False)
        (output,) = llm.generate([ids], params, use_tqdm=False)
    positions = [position for position in output.prompt_logprobs or () if position]
    return [
        Prediction(position[token].logprob, max(position, key=lambda t: position[t].logprob))
        for position, token in zip(positions, ids[1:], strict=True)
    ]


def compare(run: list[Prediction], baseline: list[Prediction]) -> list[str]:
    pairs = list(zip(run, baseline, strict=True))
    return [
        f"{math.exp(-fmean(prediction.logprob for prediction in run)):.3f}",
        f"{fmean(abs(a.logprob - b.logprob) for a, b in pairs):.4f}",
        f"{fmean(a.likeliest == b.likeliest for a, b in pairs):.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = vars(parser.parse_args())
    runs = {name: predict(**options, **variant) for name, variant in VARIANTS.items()}
    header = ["Run", "Perplexity", "Mean absolute logprob difference", "Top-1 agreement"]
    rows = [[name, *compare(run, runs["Unquantized"])] for name, run in runs.items()]
    print(table(header, rows))


if __name__ == "__main__":
    main()
