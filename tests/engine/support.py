"""Engines on the CPU that take token ids, and what transformers says of the same tokens."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from hotloop import LLM, SamplingParams
from tests.support.checkpoints import VOCAB


def start(model, **arguments):
    defaults = {"device": "cpu", "multiprocess": False, "skip_tokenizer_init": True}
    return LLM(model, **defaults | arguments)


def load_reference(model, **options):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options).eval()


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB), k=length)


def generate(llm, prompts, max_tokens=8, **options):
    """Greedy and to the full length, unless the options say otherwise."""
    options = {"temperature": 0, "ignore_eos": True} | options
    return llm.generate(prompts, SamplingParams(max_tokens=max_tokens, **options), use_tqdm=False)


@torch.no_grad()
def logits_of(reference, ids):
    """[len(ids), vocabulary]: row i is for the token after ids[i]."""
    return reference(torch.tensor([ids])).logits[0]


def assert_logprobs(reported, tokens, expected, top, tolerance=1e-3):
    """Each position holds its token and the `top` likeliest, with the values of `expected`."""
    for position, token, row in zip(reported, tokens, expected, strict=True):
        assert token in position and top <= len(position) <= top + 1
        values = [entry.logprob for entry in position.values()]
        assert values == pytest.approx(row[list(position)].tolist(), abs=tolerance)
        likeliest = row.topk(top).values.tolist()
        assert sorted(values, reverse=True)[:top] == pytest.approx(likeliest, abs=tolerance)
        if (value := row[token]).isfinite():
            ahead = (row > value + tolerance).sum(), (row >= value - tolerance).sum()
            assert ahead[0] < position[token].rank <= ahead[1]


def assert_greedy(reference, outputs, top=3):
    """Results of `generate(..., logprobs=top)` are those of the transformers model."""
    for output in outputs:
        prompt, tokens = output.prompt_token_ids, output.outputs[0].token_ids
        expected = logits_of(reference, prompt + tokens[:-1]).log_softmax(1)
        before, after = expected[: len(prompt) - 1], expected[len(prompt) - 1 :]
        assert tokens == after.argmax(1).tolist()
        assert_logprobs(output.outputs[0].logprobs, tokens, after, top)
        if output.prompt_logprobs is not None:
            assert output.prompt_logprobs[0] is None
            assert_logprobs(output.prompt_logprobs[1:], prompt[1:], before, top)


def assert_runs_like(reference, model, **arguments):
    with start(model, **arguments) as llm:
        assert_greedy(reference, generate(llm, [random_ids(90)], 4, logprobs=3, prompt_logprobs=3))
