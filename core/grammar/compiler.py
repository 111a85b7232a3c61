"""Compiles grammars on other threads, and keeps the ones used most recently."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from hotloop.core.grammar.vocabulary import load_vocabulary
from hotloop.protocol import grammar_check
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.grammar import complaint

T = TypeVar("T")

DEADLINE_SECONDS = 5.0
"""Of processor time, so that a busy machine refuses nothing that an idle one accepts."""
CACHED_GRAMMARS = 64
CACHED_CHARACTERS = 4 * 2**20
SHARED_LEXER_STATES = 50_000
"""Each takes a kilobyte or two. A request that needs more gets a lexer to itself."""

_THREADS = 4
_MOST_LANES, _USES_PER_LANE, _LANE_SECONDS = 8, 4, 0.1
# Otherwise fixed text must be spelled with the tokenizer's usual tokens, which allowed_token_ids
# or bad_words may rule out, and a long stretch of it is expanded all at once.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'


class Compiled:
    """A grammar's lanes: matchers at its start, for requests to copy.

    The copies of one matcher share its lexer, which is built as it is used. So they spare each
    other work, but they take turns at it, and they all fail once it outgrows its limit.
    """

    def __init__(self, text: str, matcher: LLMatcher, seconds: float, shared: bool) -> None:
        self.text, self.seconds, self.shared = text, seconds, shared
        self.lanes = {0: matcher}
        self.building: set[int] = set()
        self.uses = 0
        self._turns = itertools.count()

    def copy(self) -> tuple[int, LLMatcher]:
        lanes = list(self.lanes.items())  # at once, since another thread may add one
        lane, matcher = lanes[next(self._turns) % len(lanes)]
        return lane, matcher.deep_copy()


class Compiler:
    """Its methods are for the core's thread. Nothing is loaded before the first grammar."""

    vocabulary: LLTokenizer
    mask_threads: LLExecutor
    """These two exist once a grammar has compiled."""

    def __init__(self, args: EngineArgs, vocab_size: int) -> None:
        self._args, self._vocab_size = args, vocab_size
        self._threads = ThreadPoolExecutor(_THREADS, "hotloop-grammar")
        self._loading = threading.Lock()
        self._cache: OrderedDict[str, Compiled] = OrderedDict()

    def cached(self, text: str) -> Compiled | None:
        if text in self._cache:
            self._cache.move_to_end(text)
        return self._cache.get(text)

    def keep(self, compiled: Compiled) -> None:
        cache = self._cache
        cache[compiled.text] = compiled
        while len(cache) > CACHED_GRAMMARS or sum(map(len, cache)) > CACHED_CHARACTERS:
            cache.popitem(last=False)

    def start(self, text: str, shared: bool) -> Future[Compiled]:
        return self._submit(lambda: self._compile(text, shared))

    def count_use(self, compiled: Compiled) -> None:
        """A popular grammar gets more lanes, so that its masks can be built in parallel."""
        compiled.uses += 1
        lane, rest = divmod(compiled.uses, _USES_PER_LANE)
        if not rest and lane < _MOST_LANES and compiled.seconds < _LANE_SECONDS:
            self.build_lane(compiled, lane)

    def build_lane(self, compiled: Compiled, lane: int) -> None:
        """Add a lane, or replace one."""

        def build() -> None:
            compiled.lanes[lane] = self._matcher(compiled.text, shared=True)
            compiled.building.discard(lane)

        if lane not in compiled.building:
            compiled.building.add(lane)
            self._submit(build)

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        vars(self).pop("mask_threads", None)

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        usual = threading.stack_size(4 * grammar_check.STACK_BYTES)
        try:
            return self._threads.submit(work)  # this may start a thread
        finally:
            threading.stack_size(usual)

    def _compile(self, text: str, shared: bool) -> Compiled:
        self._load()
        try:
            mistake = grammar_check.mistake_in(text + _ANY_SPELLING, DEADLINE_SECONDS)
        except TimeoutError as error:
            mistake = str(error)
        if not mistake:
            began = time.thread_time()
            if not (matcher := self._matcher(text, shared)).is_error():
                return Compiled(text, matcher, time.thread_time() - began, shared)
            mistake = failure_of(matcher)
        raise InvalidRequestError("structured_outputs", f"the grammar cannot be used: {mistake}")

    def _matcher(self, text: str, shared: bool) -> LLMatcher:
        states = SHARED_LEXER_STATES if shared else None
        limits = LLParserLimits(max_lexer_states=states, verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, text + _ANY_SPELLING, log_level=0, limits=limits)
        matcher.compute_bitmask()  # shows a grammar that cannot even begin
        return matcher

    def _load(self) -> None:
        with self._loading:
            if hasattr(self, "vocabulary"):
                return
            try:
                vocabulary = load_vocabulary(self._args, self._vocab_size)
            except Exception as error:
                problem = f"cannot be enforced with this tokenizer: {complaint(str(error))}"
                raise InvalidRequestError("structured_outputs", problem) from None
            self.mask_threads = LLExecutor()
            self.vocabulary = vocabulary


def failure_of(matcher: LLMatcher) -> str:
    error = complaint(matcher.get_error())
    return "no text satisfies it from here" if error.startswith("NoExtension") else error
