"""Grammars as the core meets them: compiling, waiting, resuming, and hostile ones."""

import itertools
import threading
import time
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from hotloop import EngineArgs
from hotloop.core.engine import EngineCore
from hotloop.core.grammar import compiler, grammars
from hotloop.core.grammar.constraint import Constraint
from hotloop.protocol import grammar_check
from hotloop.protocol.grammar import Grammar
from hotloop.protocol.messages import Abort, NewRequest, Submit
from hotloop.protocol.params import TokenParams
from tests.support.structured import CALL, END


class Driver:
    """Plays a client that checks nothing."""

    def __init__(self, model, **arguments):
        self.core = EngineCore(EngineArgs(model, device="cpu", **arguments), lambda text: None)
        self.tokens, self.finished = defaultdict(list), {}
        self._ids = itertools.count()

    def submit(self, lark=None, resumed=(), **params):
        request = NewRequest(
            next(self._ids),
            np.array([50, 60, *resumed], dtype=np.int32),
            TokenParams(**{"seed": 1, "max_tokens": 60} | params),
            eos_token_ids=[END],
            grammar=None if lark is None else Grammar(lark),
            resumed=len(resumed),
        )
        self.core.handle(b"", Submit([request]))
        return request.id

    def wait(self, key):
        """Step until this request ends, and return its error's message, if any."""
        while key not in self.finished:
            self.core.step()
            for _, message in self.core.take_messages():
                for delta in message.deltas:
                    self.tokens[delta.id] += delta.token_ids
                    if delta.finished:
                        self.finished[delta.id] = delta.finished
        return (error := self.finished[key].error) and error.message


@pytest.fixture
def driver(tiny_writer):
    driver = Driver(tiny_writer)
    yield driver
    while driver.core.in_flight:
        driver.core.step()
    stats = driver.core.stats()
    driver.core.shutdown()
    assert not driver.core.has_work and stats.num_free_blocks == stats.num_blocks


@pytest.fixture
def compiles(monkeypatch):
    """The grammars compiled so far. One that holds "held" waits for `compiles.release`."""

    class Compiles(list):
        release = threading.Event()

    def check(lark, seconds, real=grammar_check.mistake_in):
        seen.append(lark.splitlines()[0])
        if "held" in lark:
            seen.release.wait()
        return real(lark, seconds)

    seen = Compiles()
    monkeypatch.setattr(grammar_check, "mistake_in", check)
    yield seen
    seen.release.set()


def test_a_compile_holds_up_nobody_and_does_not_spin_the_core(driver, compiles):
    held, aborted = driver.submit('start: "held"'), driver.submit('start: "held"')
    assert driver.wait(driver.submit()) is None
    assert driver.wait(driver.submit('start: "other"')) is None
    assert driver.core.stats().num_waiting == 2

    steps, end = 0, time.monotonic() + 0.2
    while time.monotonic() < end:
        driver.core.step()
        steps += 1
    assert steps < 100

    driver.core.handle(b"", Abort([aborted]))
    compiles.release.set()
    assert driver.wait(held) is None and len(driver.tokens[held]) == 5
    assert aborted not in driver.tokens and compiles.count('start: "held"') == 1


def test_an_aborted_grammar_that_has_not_begun_is_never_compiled(driver, compiles):
    keys = [driver.submit(f'start: "held {i}"') for i in range(20)]
    driver.core.handle(b"", Abort(keys))
    assert not driver.core.has_work
    compiles.release.set()
    assert driver.wait(driver.submit('start: "held 19"')) is None
    assert len(compiles) <= 5


def test_the_cache_keeps_the_grammars_used_most_recently(driver, compiles, monkeypatch):
    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 2)
    for letter in "abacab":
        assert driver.wait(driver.submit(f'start: "{letter}"')) is None
    assert compiles == [f'start: "{letter}"' for letter in "abcb"]


def test_hostile_grammars_fail_alone(driver, monkeypatch):
    monkeypatch.setattr(compiler, "DEADLINE_SECONDS", 0.3)
    hostile = {
        "too deeply": "start: r0\n" + "\n".join(f"r{i}: r{i + 1}" for i in range(9000)),
        "more than 0.3 s": "start: /(?i)" + r"[^a]\p{Any}" * 5000 + "/",
        "the limit is": "a" * 2**21,
        "no text satisfies": "start: start",
        "no start rule": "",
        "Expected": "start: (",
    }
    keys = {cause: driver.submit(lark) for cause, lark in hostile.items()}
    endless = driver.submit("start: /((z{1000}){1000}){1000}/")
    for cause, key in keys.items():
        assert cause in driver.wait(key)
    assert driver.wait(endless) is None and len(driver.tokens[endless]) == 60


@pytest.mark.parametrize("special", ["", "| <|call|> | <[300]>"])
def test_the_deadline_covers_building_the_first_state(driver, monkeypatch, special):
    monkeypatch.setattr(compiler, "DEADLINE_SECONDS", 0.15)
    assert "more than 0.15 s" in driver.wait(driver.submit(f"start: /{'a?b?' * 8000}/ {special}"))


def test_text_that_looks_like_a_long_special_token_passes_the_check():
    assert grammar_check.mistake_in(f'start: "<{"a" * 5000}>" "<é>" <end>', 5) is None


def test_a_grammar_whose_masks_grow_slow_fails_alone(driver, monkeypatch):
    monkeypatch.setattr(grammars, "MASK_SECONDS", 0.01)
    options = {"max_tokens": 500, "ignore_eos": True}
    ambiguous = driver.submit("start: s\ns: s s | s s s | s s s s | /./", **options)
    plain = driver.submit("start: /z+/", **options)
    assert "takes more than 0.01 s" in driver.wait(ambiguous)
    assert driver.wait(plain) is None and len(driver.tokens[plain]) == 500


def test_a_crowd_with_slow_masks_is_ended_without_building_them_all(driver, monkeypatch):
    """On the clocks that the masks are timed by, each of the crowd's takes 0.4 s."""
    slow, crowd = [], "start: <|call|>+"

    def clock():
        return 0.4 * len(slow)

    class Timed:
        def __init__(self, matcher):
            self.matcher = matcher

        def compute_bitmask(self):
            slow.extend([self] * self.matcher.validate_tokens([CALL]))
            return self.matcher.compute_bitmask()

    def fill(threads, matchers, bits):
        for matcher, index in matchers:
            bits[index] = np.frombuffer(matcher.compute_bitmask(), np.int32, bits.shape[1])

    for lark in (crowd, "start: /z+/"):
        driver.wait(driver.submit(lark, max_tokens=1))
    advance = Constraint.advance
    monkeypatch.setattr(Constraint, "advance", lambda *args: Timed(advance(*args)))
    monkeypatch.setattr(grammars, "fill_next_token_bitmask_par", fill)
    monkeypatch.setattr(grammars, "time", SimpleNamespace(monotonic=clock, thread_time=clock))
    keys = [driver.submit(crowd, ignore_eos=True) for _ in range(100)]
    plain = driver.submit("start: /z+/", ignore_eos=True)
    assert all("more than" in driver.wait(key) for key in keys)
    assert driver.wait(plain) is None and len(driver.tokens[plain]) == 60
    assert len(slow) < 25


def test_requests_that_wear_out_a_shared_lexer_lose_nothing(driver, monkeypatch, compiles):
    def outputs(lark):
        keys = [driver.submit(lark, seed=seed, ignore_eos=True) for seed in range(12)]
        assert [driver.wait(key) for key in keys] == [None] * 12
        return [driver.tokens[key] for key in keys]

    lark = "start: /[01]*1[01]{18}/"
    undisturbed = outputs(lark)
    assert len(compiles) == 1
    monkeypatch.setattr(compiler, "SHARED_LEXER_STATES", 200)
    assert outputs(lark + " ") == outputs(lark + " ") == undisturbed
    assert len(compiles) > 12


def test_a_resumed_request_continues_exactly(driver):
    lark = r'start: <|call|> /[a-zé]{8}/ %json {"type": "array", "minItems": 2, "maxItems": 2}'
    whole = driver.submit(lark, presence_penalty=1.0)
    driver.wait(whole)
    tokens = driver.tokens[whole]
    keys = [driver.submit(lark, tokens[:cut], presence_penalty=1.0) for cut in range(len(tokens))]
    for cut, key in enumerate(keys):
        assert driver.wait(key) is None and driver.tokens[key] == tokens[cut:]
    assert "doesn't satisfy the grammar" in driver.wait(driver.submit(lark, tokens[1:3]))


def test_steps_stay_ahead_unless_a_mask_needs_their_tokens(driver, monkeypatch):
    ahead, sample = [], driver.core.executor.sample

    def record(masks):
        ahead.append((masks is not None, len(driver.core.in_flight)))
        return sample(masks)

    monkeypatch.setattr(driver.core.executor, "sample", record)
    driver.wait(driver.submit("start: /z{5}/"))
    driver.wait(driver.submit(max_tokens=5, ignore_eos=True))
    assert ahead[:6] == [(True, 0)] * 6 and ahead[-4:] == [(False, 1)] * 4


@pytest.mark.parametrize(("cause", "skip"), [("skip_tokenizer", True), ("this tokenizer", False)])
def test_an_engine_without_a_tokenizer_refuses_grammars(tiny_writer, tmp_path, cause, skip):
    (tmp_path / "tokenizer.json").write_text("{ damaged")
    options = {"skip_tokenizer_init": True} if skip else {"tokenizer": str(tmp_path)}
    driver = Driver(tiny_writer, **options)
    assert cause in driver.wait(driver.submit('start: "a"'))
    assert driver.wait(driver.submit()) is None
    driver.core.shutdown()
