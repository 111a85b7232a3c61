"""One request's place in its grammar, and the part of its mask that llguidance cannot know."""

import time
from array import array

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from hotloop.core.grammar.compiler import DEADLINE_SECONDS, Compiled, failure_of
from hotloop.core.request import Request
from hotloop.protocol.plan import token_bits

_REPLAYED_AT_ONCE = 16


class Constraint:
    """It follows confirmed tokens only, so preemption leaves it nothing to undo."""

    def __init__(self, request: Request, compiled: Compiled, vocabulary: LLTokenizer) -> None:
        self.failure: str | None = None
        """Why the grammar cannot go on."""
        self.may_be_innocent = False
        """Whether the failure may be due to another request that used the same lexer."""
        self.compiled, self.lane, self._vocabulary = compiled, 0, vocabulary
        self._matcher: LLMatcher | None = None
        self._scout: LLMatcher | None = None
        """A twin that tries drafts and takes them back. A copy takes longer with every token."""
        self._seen = request.prompt_len
        self._allowed_ids = request.params.allowed_token_ids
        self._allowed: np.ndarray | None = None
        self._stops = request.stop_ids
        wanted = (request.params.stop_token_ids or ()) if request.params.ignore_eos else self._stops
        self._wanted_stops = frozenset(wanted).intersection(self._allowed_ids or wanted)

    def advance(self, tokens: array) -> LLMatcher:
        """Catch up with the request's tokens: one as a rule, or all that another engine made."""
        if (matcher := self._matcher) is None:  # not before, since many requests may be waiting
            self.lane, matcher = self.compiled.copy()
            self._matcher = matcher
            self._replay(matcher, tokens)
        else:
            matcher.consume_tokens(new := tokens[self._seen :].tolist())
            if self._scout is not None:
                self._scout.consume_tokens(new)
        self._seen = len(tokens)
        return matcher

    def complete(self, mask: np.ndarray) -> None:
        """Edit llguidance's mask, int32 [words], so that only complete output can be ended."""
        matcher = self._matcher
        assert matcher is not None
        if matcher.is_error() and not self.failure:
            self.failure, self.may_be_innocent = failure_of(matcher), self.compiled.shared
        if self.failure:
            mask[:] = 0
        else:
            self._edit(matcher, mask)

    def look_ahead(self, drafts: list[int], masks: np.ndarray, deadline: float) -> None:
        """masks: [1 + drafts, words], the first complete and the others zero. Fill those in.

        A mask that stays zero rejects the drafts from there on, which loses nothing but speed.
        """
        scout, taken = None, 0
        for token, before, mask in zip(drafts, masks, masks[1:], strict=False):
            allowed = int(before[token >> 5]) >> (token & 31) & 1
            if not allowed or token in self._stops or time.monotonic() > deadline:
                break
            scout, taken = scout or self._sound_scout(), taken + 1
            scout.consume_token(token)
            bits = scout.compute_bitmask()
            if scout.is_error():
                return
            mask[:] = np.frombuffer(bits, np.int32, len(mask))
            self._edit(scout, mask)
        if scout is not None:
            scout.rollback(taken)
            # llguidance caches its last mask by lexer state and row number, even through a
            # rollback, and would give it to another branch of the grammar. This replaces it.
            scout.compute_bitmask()

    def _sound_scout(self) -> LLMatcher:
        """One is spoilt by a draft that fails, and by a grammar that cannot take tokens back."""
        if self._scout is None or self._scout.is_error():
            assert self._matcher is not None
            self._scout = self._matcher.deep_copy()
        return self._scout

    def _edit(self, matcher: LLMatcher, mask: np.ndarray) -> None:
        if self._allowed_ids:
            if self._allowed is None:
                self._allowed = token_bits(self._allowed_ids, len(mask))
            mask &= self._allowed

        octets = mask.data.cast("B")
        if not matcher.is_accepting():
            for token in self._stops:
                if octets[token >> 3] >> (token & 7) & 1 and not self._closes(matcher, token):
                    octets[token >> 3] ^= 1 << (token & 7)
            return
        for token in self._stops:
            octets[token >> 3] &= ~(1 << (token & 7))
        # When nothing can follow, the output ends whatever ignore_eos and allowed_token_ids say.
        for token in self._wanted_stops or (() if mask.any() else self._stops):
            octets[token >> 3] |= 1 << (token & 7)

    def _closes(self, matcher: LLMatcher, token: int) -> bool:
        """Whether this is a special token with which the grammar itself ends."""
        vocabulary = self._vocabulary
        ending = [token, vocabulary.eos_token]
        return vocabulary.is_special_token(token) and matcher.validate_tokens(ending) == 2

    def _replay(self, matcher: LLMatcher, tokens: array) -> None:
        deadline = time.thread_time() + DEADLINE_SECONDS
        for start in range(self._seen, len(tokens), _REPLAYED_AT_ONCE):
            matcher.consume_tokens(tokens[start : start + _REPLAYED_AT_ONCE].tolist())
            if time.thread_time() > deadline:
                self.failure = f"reading the resumed tokens takes more than {DEADLINE_SECONDS:g} s"
                return
