"""Holds requests back until their grammars have compiled, and builds each step's masks."""

import queue
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from hotloop.core.batch import Batch
from hotloop.core.grammar.compiler import Compiler
from hotloop.core.grammar.constraint import Constraint
from hotloop.core.request import Request
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import Masks

_NAP_SECONDS = 0.005
"""The longest that a message waits while the core has only compiles to wait for."""


class _Job(NamedTuple):
    future: Future[LLMatcher]
    requests: set[Request]


class Grammars:
    def __init__(self, args: EngineArgs, config: EngineConfig) -> None:
        self._compiler = Compiler(args, config.model.vocab_size)
        self._words = -(-config.model.vocab_size // 32)
        self._jobs: dict[str, _Job] = {}
        self._done: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._constraints: WeakSet[Constraint] = WeakSet()
        """Empty unless some request has a grammar, which spares other steps a search."""

    def prepare(self, request: Request) -> bool:
        """Whether the request can run now. If not, `compiled` will yield it."""
        if request.grammar is None:
            return True
        text = request.grammar.text
        if (start := self._compiler.cached(text)) is not None:
            self._constrain(request, start)
            return True
        if text not in self._jobs:
            future = self._compiler.start(text)
            self._jobs[text] = _Job(future, set())
            done = self._done
            future.add_done_callback(lambda _: done.put(text))
        self._jobs[text].requests.add(request)
        return False

    def forget(self, request: Request) -> None:
        """Stop waiting on behalf of an aborted request."""
        if request.grammar and (job := self._jobs.get(request.grammar.text)):
            job.requests.discard(request)
            if not job.requests and job.future.cancel():
                del self._jobs[request.grammar.text]

    def compiled(self, idle: bool) -> Iterator[tuple[Request, BaseException | None]]:
        """The requests whose wait is over, each with its error if it has one.

        idle: whether the core has nothing else to do, and so should wait a moment for one.
        """
        while self._jobs:
            try:
                text = self._done.get(idle, _NAP_SECONDS)
            except queue.Empty:
                return
            if text not in self._jobs or not self._jobs[text].future.done():
                continue  # it was cancelled
            future, requests = self._jobs.pop(text)
            if (error := future.exception()) is None:
                self._compiler.keep(text, future.result())
            for request in requests:
                if error is None:
                    self._constrain(request, future.result())
                yield request, error
            idle = False

    def need_tokens(self, batch: Batch) -> bool:
        """Whether one of the batch's masks depends on a token that is still in flight."""
        return bool(self._constraints) and any(
            run.request.constraint and not run.ended and len(run.request.tokens) < run.length - 1
            for run in batch.sampled
        )

    def masks(self, batch: Batch) -> Masks | None:
        if not self._constraints:
            return None
        runs = [
            (run, c) for run in batch.sampled if (c := run.request.constraint) and not run.ended
        ]
        if not runs:
            return None
        matchers = [(c.advance(run.request.tokens), i) for i, (run, c) in enumerate(runs)]
        bits = np.empty((len(runs), -(-self._compiler.vocabulary.vocab_size // 32)), np.int32)
        fill_next_token_bitmask_par(self._compiler.mask_threads, matchers, bits)
        bits = bits[:, : self._words]
        for (_, constraint), mask in zip(runs, bits, strict=True):
            constraint.complete(mask)
        return Masks([run.row for run, _ in runs], bits)

    def shutdown(self) -> None:
        self._compiler.shutdown()

    def _constrain(self, request: Request, start: LLMatcher) -> None:
        request.constraint = Constraint(request, start, self._compiler.vocabulary)
        self._constraints.add(request.constraint)
