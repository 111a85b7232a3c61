"""Compiles grammars on other threads, and keeps the ones used most recently."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from hotloop.core.grammar.vocabulary import load_vocabulary
from hotloop.protocol import grammar_check
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.grammar import complaint

DEADLINE_SECONDS = 5.0
"""Of processor time, so that a busy machine refuses nothing that an idle one accepts."""
CACHED_GRAMMARS = 128
CACHED_CHARACTERS = 4 * 2**20

_COMPILE_THREADS = 4
# Otherwise fixed text must be spelled with the tokenizer's usual tokens, which allowed_token_ids
# or bad_words may rule out, and a long stretch of it is expanded all at once.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'


class Compiler:
    """Its methods are for the core's thread. Nothing is loaded before the first grammar."""

    vocabulary: LLTokenizer
    mask_threads: LLExecutor
    """These two exist once a grammar has compiled."""

    def __init__(self, args: EngineArgs, vocab_size: int) -> None:
        self._args, self._vocab_size = args, vocab_size
        self._threads = ThreadPoolExecutor(_COMPILE_THREADS, "hotloop-grammar")
        self._loading = threading.Lock()
        self._cache: OrderedDict[str, LLMatcher] = OrderedDict()

    def cached(self, text: str) -> LLMatcher | None:
        """A matcher at the grammar's start. It is shared, so advance only copies of it."""
        if text in self._cache:
            self._cache.move_to_end(text)
        return self._cache.get(text)

    def keep(self, text: str, matcher: LLMatcher) -> None:
        cache = self._cache
        cache[text] = matcher
        while len(cache) > CACHED_GRAMMARS or sum(map(len, cache)) > CACHED_CHARACTERS:
            cache.popitem(last=False)

    def start(self, text: str) -> Future[LLMatcher]:
        usual = threading.stack_size(4 * grammar_check.STACK_BYTES)
        try:
            return self._threads.submit(self._compile, text)  # this may start a thread
        finally:
            threading.stack_size(usual)

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        vars(self).pop("mask_threads", None)

    def _compile(self, text: str) -> LLMatcher:
        self._load()
        text += _ANY_SPELLING
        try:
            mistake = grammar_check.mistake_in(text, DEADLINE_SECONDS)
        except TimeoutError as error:
            mistake = str(error)
        if not mistake:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self.vocabulary, text, log_level=0, limits=limits)
            matcher.compute_bitmask()  # shows a grammar that cannot even begin
            if not matcher.is_error():
                return matcher
            mistake = failure_of(matcher)
        raise InvalidRequestError("structured_outputs", f"the grammar cannot be used: {mistake}")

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
