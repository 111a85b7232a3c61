"""Both versions of the transcript rules allow exactly the tokens that transformers' do."""

import random

import pytest
import torch

from hotloop.kernels import row_state as col
from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState
from hotloop.kernels.transcript import rules_torch, rules_triton
from hotloop.protocol.speech import SpeechInfo
from hotloop.worker.media.speech import bans_of, marks_of
from tests.speech import support as tiny
from tests.support.triton_device import DEVICE, INTERPRETED, ON_GPU, ints

pytestmark = pytest.mark.parametrize("version", [rules_torch, rules_triton])
KNOWN = {k: v for k, v in tiny.GENERATION.items() if k in SpeechInfo.__struct_fields__}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(runtime, "target_of", lambda device: INTERPRETED)


def applied(version, prompt, said, logits, drafts=0, **changes):
    speech = SpeechInfo(**KNOWN | changes, max_source_positions=tiny.POSITIONS)
    tokens = [*prompt, *said, *[tiny.VOCAB - 1] * 48][:48]
    params = torch.zeros(1, col.NUM_PARAMS.value, dtype=torch.int32, device=DEVICE)
    params[0, col.PROMPT_LEN.value] = len(prompt)
    state = RowState(*[None] * len(RowState._fields))._replace(
        tokens=ints([tokens]), computed=ints([len(prompt) + len(said) + drafts]), params=params
    )
    logits, bans = logits.clone().to(DEVICE), bans_of(speech, tiny.VOCAB).to(DEVICE)
    version(logits, ints([0]), state, ints([drafts]) if drafts else None, bans, marks_of(speech))
    return logits.cpu()


def test_random_transcripts_are_held_as_in_transformers(version):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    timed = tiny.HEADER[:3]
    for prompt in (tiny.HEADER, timed, timed, [tiny.PREVIOUS, 5, tiny.UNTIMED + 30, 7, *timed]):
        said, rules = [], tiny.their_rules(prompt)
        for _ in range(12):
            logits = torch.randn(1, tiny.VOCAB, generator=generator)
            logits[:, tiny.UNTIMED :] -= rng.uniform(1, 3) + torch.arange(tiny.POSITIONS + 2) / 30
            expected = rules(torch.tensor([prompt + said]), logits)
            assert applied(version, prompt, said, logits, rng.choice([0, 2])).equal(expected)
            said.append(int(expected.argmax()))


def test_an_unfinished_header_is_completed(version):
    def allowed(prompt, said, **changes):
        logits = applied(version, prompt, said, torch.zeros(1, tiny.VOCAB), **changes)
        return logits[0].isfinite().nonzero().flatten().tolist()

    assert allowed([tiny.START], []) == [*range(tiny.ENGLISH, tiny.TRANSLATE)]
    for given in (1, 2):
        prompt = tiny.HEADER[:given]
        assert allowed(prompt, tiny.HEADER[given:2]) == [tiny.TRANSCRIBE]
        assert allowed(prompt, tiny.HEADER[given:3]) == [tiny.UNTIMED]
        assert allowed(prompt, tiny.HEADER[given:]) == allowed(tiny.HEADER, [])
        assert allowed(prompt, [*tiny.HEADER[given:], 2]) == allowed(tiny.HEADER, [2])
    assert allowed([tiny.START], [], is_multilingual=False) == allowed(tiny.HEADER[:3], [])
