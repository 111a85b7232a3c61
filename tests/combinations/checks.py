"""Holds a case's results to plain decoding, or to transformers and peft on the same tokens."""

import json
import math
import re

import pytest
import torch

from hotloop import RequestOutputKind
from hotloop.kernels.gumbel import noise_torch

ROUNDING = 1e-4
"""How far another order of float32 sums may move a logit or a logprob."""
_UNEDITED = {"max_tokens", "temperature", "seed", "ignore_eos", "output_kind", "n", "stop"}
_UNEDITED |= {"include_stop_str_in_output", "logprobs", "prompt_logprobs", "allowed_token_ids"}


def assert_plain(results, llm, models, exact=False):
    """Each result is what `llm` gives that request alone, or its beginning if it was cut short."""

    def alone(result, **changes):
        params = result.request.params(output_kind=RequestOutputKind.FINAL_ONLY, **changes)
        adapter = models.adapter(result.request.adapter)
        return llm.generate([result.prompt], params, lora_request=adapter, use_tqdm=False)[0]

    for number, result in enumerate(results):
        expected, where = alone(result), f"request {number}"
        assert result.is_complete or result.may_be_cut, where
        if result.is_complete:
            assert len(result.samples) == len(expected.outputs), where
        if result.is_complete or result.prompt_logprobs:
            _assert_logprobs(result.prompt_logprobs, expected.prompt_logprobs, exact, where)
        for index, ours in result.samples.items():
            theirs, where = expected.outputs[index], f"request {number}, sample {index}"
            if not exact and _parts_at_a_tie(result, ours, theirs, alone):
                continue
            _assert_sample(ours, theirs, exact, where)
            assert ours.finish_reason or not result.is_complete, where


def _parts_at_a_tie(result, ours, theirs, alone):
    """Whether plain decoding draws our token too, given a nudge the size of a rounding error."""
    pairs = enumerate(zip(ours.token_ids, theirs.token_ids, strict=False))
    if (at := next((at for at, (a, b) in pairs if a != b), None)) is None:
        return False
    bias = dict(result.request.options.get("logit_bias", {}))
    for sample, nudge in ((ours, ROUNDING), (theirs, -ROUNDING)):
        bias[sample.token_ids[at]] = bias.get(sample.token_ids[at], 0) + nudge
    nudged = alone(result, logit_bias=bias).outputs[ours.index]
    return nudged.token_ids[: at + 1] == ours.token_ids[: at + 1]


def _assert_sample(ours, theirs, exact, where):
    count = len(ours.token_ids)
    assert ours.token_ids == theirs.token_ids[:count], where
    _assert_logprobs(ours.logprobs, theirs.logprobs and theirs.logprobs[:count], exact, where)
    if ours.finish_reason in ("stop", "length"):
        for name in ("token_ids", "text", "finish_reason", "stop_reason"):
            assert getattr(ours, name) == getattr(theirs, name), f"{where}: {name}"
        total = pytest.approx(theirs.cumulative_logprob, abs=0 if exact else count * ROUNDING)
        assert ours.cumulative_logprob == total, where
    else:
        # A sample that is cut off releases the start of a stop string, which it had held back.
        stop = theirs.stop_reason if isinstance(theirs.stop_reason, str) else ""
        assert (theirs.text + stop[:-1]).startswith(ours.text), where


def _assert_logprobs(ours, theirs, exact, where):
    if exact or theirs is None:
        assert ours == theirs, where
        return
    assert ours is not None and len(ours) == len(theirs), where
    for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert (a is None) == (b is None), f"{where}, position {at}"
        if a is not None:
            assert _are_close(a, b), f"{where}, position {at}: {a} != {b}"


def _are_close(ours, theirs):
    """Two tokens that tie for the last of the likeliest may take each other's place."""
    for a, b in ((ours, theirs), (theirs, ours)):
        for token, entry in a.items():
            rivals = [b[token]] if token in b else b.values()
            if not any(_is_close(entry, rival) for rival in rivals):
                return False
            if token in b and entry.decoded_token != b[token].decoded_token:
                return False
    return True


def _is_close(a, b):
    return math.isclose(a.logprob, b.logprob, abs_tol=ROUNDING) and abs(a.rank - b.rank) <= 1


def assert_grammars_hold(results):
    for result in results:
        grammar = result.request.options.get("grammar", {})
        for sample in result.samples.values() if grammar else ():
            if sample.finish_reason != "stop" or sample.stop_reason is not None:
                continue
            if "json" in grammar:
                assert len(items := json.loads(sample.text)) >= grammar["json"]["minItems"]
                assert set(items) <= set(grammar["json"]["items"]["enum"])
            else:
                assert re.fullmatch(
                    grammar.get("regex") or "|".join(grammar["choice"]), sample.text
                )


@torch.no_grad()
def errors_against_transformers(results, layout, models, device="cpu"):
    """Distances from transformers in float32, on the tokens of `results`, with raw logprobs.

    Returns those of the reported logprobs, those of transformers in bfloat16 on every token, and
    by how much each token falls short of winning its draw, where no option edits the logits.
    """
    ours, theirs, shortfalls = [], [], []
    for result in results:
        assert result.is_complete or result.may_be_cut
        start, adapter = len(result.prompt), result.request.adapter
        for sample in result.samples.values():
            ids = torch.tensor([result.prompt + sample.token_ids])
            exact, rounded = (
                models.reference(layout, adapter, dtype, device)(ids.to(device))
                .logits[0, :-1]
                .float()
                .log_softmax(1)
                .cpu()
                for dtype in (torch.float32, torch.bfloat16)
            )
            theirs += (exact - rounded).gather(1, ids[0, 1:, None]).abs().flatten().tolist()
            prompt = enumerate((result.prompt_logprobs or [])[1:] if sample.index == 0 else [])
            for at, reported in (*prompt, *enumerate(sample.logprobs or [], start - 1)):
                assert int(ids[0, at + 1]) in reported
                ours += [abs(each.logprob - float(exact[at, t])) for t, each in reported.items()]
            if (
                sample.index == 0
                and sample.token_ids
                and result.request.options.keys() <= _UNEDITED
            ):
                shortfalls += _shortfalls(result, sample.token_ids, exact[start - 1 :])
    return ours, theirs, shortfalls


def _shortfalls(result, tokens, scores):
    """In logits. A draw is the largest of these plus the seed's noise times the temperature."""
    options, (count, vocab) = result.request.options, scores.shape
    if options["temperature"]:
        words = (options["seed"], options["seed"] >> 32)
        seed = (torch.full((count,), word).int() for word in words)
        positions = torch.arange(count).int() + len(result.prompt)
        scores = scores + options["temperature"] * noise_torch(
            *seed, positions=positions, vocab=vocab
        )
    best = scores[:, options.get("allowed_token_ids", slice(None))].amax(1)
    assert set(tokens) <= set(options.get("allowed_token_ids", tokens))
    return (best - scores[range(count), tokens]).tolist()
