"""A model's text, however broken, is read the same in any parts, and only syntax is dropped."""

import itertools

import pytest

from hotloop.client.server.assistant.thinking import REASONING_PARSERS
from tests.assistant.support import DAYS, FORMATS, MARKERS, parse, template, vocabulary
from tests.fuzz.mutator import Mutator

CALLS = [("get_weather", {"city": '§ }"\\ {🦩 </tool_call>', "§": [{}]}), DAYS, ("time.now", {})]
FRAGMENTS = [*MARKERS, *'{}[],;"\\ \n<§', "get", '{"name": "get", "arguments": {', "}}", "\n\n"]
THINKING = {kind: name for name, kind in REASONING_PARSERS.items()}


@pytest.fixture(scope="module")
def confined():
    """No input here names a place, and the tokenizer comes from the Hub."""


def broken_reply(mutator, write, thinking):
    rng = mutator.rng
    if rng.random() < 0.3:
        return "".join(rng.choices(FRAGMENTS, k=rng.randrange(14)))
    text = rng.choice(["", "§ "]) + write(rng.choices(CALLS, k=rng.randint(1, 3)))
    if thinking and rng.random() < 0.7:
        text = f"{rng.choice([thinking.opener, ''])}§{thinking.closer}{thinking.gap}{text}"
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(FRAGMENTS) + text[at:]
    return mutator.damage(text.encode()).decode(errors="replace") if rng.random() < 0.5 else text


@pytest.mark.parametrize("form", FORMATS)
def test_any_chunking_gives_the_same_result(form, campaign):
    mutator, (sign, write) = Mutator(campaign.seed), FORMATS[form]
    for thinking, is_opened in itertools.product(THINKING, (False, True)):
        opening = thinking.opener if thinking and is_opened else ""
        plan = vocabulary("text").plan(template(sign, opening), flags=(None, THINKING[thinking]))
        for _ in range(campaign.size(30, 1000)):
            text = broken_reply(mutator, write, thinking)
            reason = mutator.rng.choice(["stop", "length"])
            with campaign.trying((opening, text)):
                whole = reasoning, content, calls, _ = parse(plan, [text], reason)
                assert parse(plan, mutator.split(text), reason) == whole
                assert parse(plan, text, reason) == whole
                kept = reasoning + content + "".join(arguments for _, arguments in calls)
                assert kept.count("§") == text.count("§")
    campaign.check()
