"""The masks after drafts are those that the drafts would have met as confirmed tokens."""

import math
import random
from array import array
from collections import defaultdict

import numpy as np
import pytest

from hotloop import EngineArgs
from hotloop.core.grammar.compiler import Compiler
from hotloop.core.grammar.constraint import Constraint
from hotloop.core.request import Request
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.params import TokenParams
from tests.support.checkpoints import VOCAB
from tests.support.structured import END

LISTS = '{"type": "array", "items": {"anyOf": [{"enum": ["ab", "abc", 12]}, {"$ref": "#"}]}}'
GRAMMARS = [
    f"start: %json {LISTS}",
    'start: (/[ab]{1,3}/ "c" | /a+/ "é" | "12")+',
    'start: ("a" <|call|> /[12]+/)+ "."',
    'start: (/[ab]+/ <[50-52]> "c")+',
    'start: (<[50]> /[12]{2}/ | "a" <[^0-100]>)+',
    'start: (head /[12]/)+\nhead[lazy]: /[abc]*/ "ca"',
    'start: (head "1")+\nhead[suffix="ca"]: /[abc]*/',
    'start: ("a" /[12]+/)+\n%ignore " "',
    'start: "ab" | "abc" | "abc12"',
    'start: (word "1")+\nword[max_tokens=2]: /[abc]+/',  # llguidance cannot roll this one back
]


@pytest.fixture(scope="module")
def compiler(tiny_writer):
    compiler = Compiler(EngineArgs(tiny_writer), VOCAB)
    yield compiler
    compiler.shutdown()


def mask_after(constraint, tokens):
    mask = np.frombuffer(constraint.advance(tokens).compute_bitmask(), np.int32).copy()
    constraint.complete(mask := mask[: VOCAB // 32])
    return mask


def walk(compiler, compiled, rng):
    """Draft at every step, and confirm a random share of the drafts. Yields each step's masks."""
    source = NewRequest(0, np.ones(1, np.int32), TokenParams(), eos_token_ids=[END])
    request = Request(b"", source, defaultdict(list), (0, 0.0, 0), 512)
    constraint, tokens = Constraint(request, compiled, compiler.vocabulary), request.tokens
    while len(tokens) < 30:
        drafted, expected = tokens[:], []
        while len(expected) < 4 and drafted[-1] != END:
            expected.append(mask_after(Constraint(request, compiled, compiler.vocabulary), drafted))
            allowed = np.unpackbits(expected[-1].view(np.uint8), bitorder="little")
            drafted.append(rng.choice(np.flatnonzero(allowed)))
        masks = np.zeros_like(expected)
        masks[0] = mask_after(constraint, tokens)
        constraint.look_ahead(drafted[len(tokens) : -1].tolist(), masks, math.inf)
        yield masks, expected
        tokens = drafted[: len(tokens) + rng.randint(1, len(expected))]
        if tokens[-1] == END:
            return


@pytest.mark.parametrize("lark", GRAMMARS)
def test_drafts_leave_no_trace_in_later_masks(compiler, lark):
    compiled = compiler.start(lark, shared=True).result()
    for seed in range(5):
        for masks, expected in walk(compiler, compiled, random.Random(seed)):
            np.testing.assert_array_equal(masks, expected)


@pytest.mark.parametrize("head", ["", "{"])  # the drafts may begin with fixed text
def test_a_rejected_draft_lends_no_mask_to_another_branch(compiler, head):
    """llguidance keeps its last mask by lexer state and row number, even through a rollback."""
    lark = f'start: "{head}" ("a" WORD "1" | "b" WORD "2")\nWORD: /[x-z]+/'
    compiled, encode = compiler.start(lark, shared=True).result(), compiler.vocabulary.tokenize_str
    source = NewRequest(0, np.ones(1, np.int32), TokenParams(), eos_token_ids=[END])
    request = Request(b"", source, defaultdict(list), (0, 0.0, 0), 512)
    constraint, tokens = Constraint(request, compiled, compiler.vocabulary), request.tokens
    for confirmed, drafts in (("", f"{head}ax"), (f"{head}b", "x")):
        tokens = tokens + array("i", encode(confirmed))
        masks = np.zeros((1 + len(drafts), VOCAB // 32), np.int32)
        masks[0] = mask_after(constraint, tokens)
        constraint.look_ahead(encode(drafts), masks, math.inf)
    fresh = Constraint(request, compiled, compiler.vocabulary)
    np.testing.assert_array_equal(masks[1], mask_after(fresh, tokens + array("i", encode("x"))))


def test_a_request_copies_its_matcher_once_however_long_it_runs(compiler, monkeypatch):
    compiled = compiler.start('start: ("a" /[12]/)~100', shared=True).result()
    scouts, find = set(), Constraint._sound_scout
    monkeypatch.setattr(Constraint, "_sound_scout", lambda c: scouts.add(s := find(c)) or s)
    assert len(list(walk(compiler, compiled, random.Random(0)))) > 5
    assert len(scouts) == 1
