"""The kernels that verify and look up drafts, against plain Python."""

import random

import pytest
import torch

from hotloop.kernels import accept, ngram
from hotloop.kernels.row_state import RowState
from hotloop.protocol.plan import NO_TOKEN, REJECTED
from tests.support.triton_device import ints


@pytest.mark.parametrize("version", [accept.accept_triton, accept.accept_torch])
def test_draws_are_kept_up_to_the_first_wrong_draft(version):
    rng, columns, ids, expected, lost = random.Random(0), [], [7, 7], [], []
    for row in range(60):
        drafts = rng.choices([0, 1], [6, 1], k=rng.randint(0, 4))
        drawn = rng.choices([0, 1, NO_TOKEN], [12, 2, 1], k=len(drafts) + 1)
        columns += [(t, row, len(drafts) - i, len(ids) + i) for i, t in enumerate(drawn)]
        ids += [9, *drafts, 8]
        kept = 1
        while kept < len(drawn) and drawn[kept - 1] == drafts[kept - 1] and drawn[kept] >= 0:
            kept += 1
        lost.append(len(drawn) - kept)
        expected += drawn[:kept] + [REJECTED] * lost[-1]
    draws = accept.Draws(*map(ints, zip(*columns, strict=True)))
    computed, rejected = ints([100] * 60), ints([9] * 60)
    version(draws, ints(ids), computed, rejected, 4)
    assert draws.tokens.tolist() == expected and set(lost) == {0, 1, 2, 3, 4}
    assert rejected.tolist() == (100 - computed).tolist() == lost


def continuation(tokens, shortest, longest, count):
    end = len(tokens) - 1
    for size in range(longest, shortest - 1, -1):
        if found := [i for i in range(size, len(tokens)) if tokens[i - size : i] == tokens[-size:]]:
            end = found[-1]
            break
    return (tokens[end:] * count)[:count]


@pytest.mark.parametrize("version", [ngram.look_up_triton, ngram.look_up_torch])
@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 5), (3, 4)])
def test_lookup_continues_the_longest_and_then_latest_match(version, shortest, longest):
    rng = random.Random(longest)
    texts = [rng.choices(range(kinds), k=n) for n in (2, 3, 9, 70, 5000) for kinds in (2, 9)]
    table = ints([text + [1] * (5008 - len(text)) for text in texts])
    state = RowState(table, ints([len(text) - 1 for text in texts]), *[None] * 5)
    rows = ints(range(len(texts))).flip(0)
    out = torch.empty_like(rows).repeat(3, 1).T.contiguous()
    version(rows, state, out, shortest, longest)
    for row, drafts in zip(rows.tolist(), out.tolist(), strict=True):
        text = texts[row]
        assert drafts == continuation(text, shortest, longest, 3)
        assert table[row, : len(text) + 4].tolist() == [*text, *drafts, 1]
