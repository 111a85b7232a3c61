"""Holds requests back until their grammars have compiled, and builds each step's masks."""

import queue
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par

from hotloop.core.batch import Batch
from hotloop.core.grammar.compiler import Compiled, Compiler
from hotloop.core.grammar.constraint import Constraint
from hotloop.core.request import Request, Run
from hotloop.core.scheduler import Scheduler
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.plan import Masks

MASK_SECONDS = 0.1
"""The processor time that one mask may take. Every request in the step waits for it."""

_COSTLY_SHARE, _COSTLY_BUDGET = 0.25, 10
"""In units of that: a costly mask, and what one grammar's costly masks may take in one step."""
_WAVE = 16
"""Masks built at once. Nothing can interrupt a wave, so this bounds what slow ones cost others."""
_DRAFT_SECONDS = 0.02
"""What a step may spend on the masks of draws that follow drafts."""
_NAP_SECONDS = 0.005
"""The longest that a message waits while the core has only compiles to wait for."""


class _Job(NamedTuple):
    future: Future[Compiled]
    requests: set[Request]


class Grammars:
    def __init__(self, args: EngineArgs, scheduler: Scheduler) -> None:
        vocab_size = scheduler.config.model.vocab_size
        self._scheduler, self._compiler = scheduler, Compiler(args, vocab_size)
        self._words = -(-vocab_size // 32)
        self._jobs: dict[str | Request, _Job] = {}
        """By the grammar's text, or by the one request that it is compiled for."""
        self._done: queue.SimpleQueue[str | Request] = queue.SimpleQueue()
        self._constraints: WeakSet[Constraint] = WeakSet()
        """Empty unless some request has a grammar, which spares other steps a search."""
        self._was_slow = False

    @property
    def compiling(self) -> bool:
        return bool(self._jobs)

    def queue(self, request: Request) -> None:
        """Let a new request wait for a row: now, or once its grammar has compiled."""
        if request.grammar is None:
            self._scheduler.waiting.push(request)
        elif compiled := self._compiler.cached(request.grammar.text):
            self._release(request, compiled)
        else:
            self._hold(request, request.grammar.text, shared=True)

    def forget(self, request: Request) -> None:
        """Stop waiting on behalf of an aborted request."""
        for key in (request.grammar.text, request) if request.grammar else ():
            if job := self._jobs.get(key):
                job.requests.discard(request)
                if not job.requests and job.future.cancel():
                    del self._jobs[key]

    def collect(self, idle: bool) -> Iterator[tuple[Request, BaseException]]:
        """Queue the requests whose grammars have compiled, and yield those that have failed.

        idle: whether the core has nothing else to do, and so should wait a moment for one.
        """
        while self._jobs:
            try:
                key = self._done.get(idle, _NAP_SECONDS)
            except queue.Empty:
                return
            if key not in self._jobs or not self._jobs[key].future.done():
                continue  # it was cancelled
            (future, requests), idle = self._jobs.pop(key), False
            if error := future.exception():
                yield from ((request, error) for request in requests)
                continue
            if (compiled := future.result()).shared:
                self._compiler.keep(compiled)
            for request in requests:
                self._release(request, compiled)

    def need_tokens(self, batch: Batch) -> bool:
        """Whether one of the batch's masks depends on a token that is still in flight."""
        runs, drafts = self._constrained(batch), batch.drafts
        return bool(runs) and any(
            len(run.request.tokens) < run.length - 1 - drafts.get(run, 0) for run, _ in runs
        )

    def masks(self, batch: Batch) -> Masks | None:
        if not (runs := self._constrained(batch)):
            return None
        bits = np.empty((len(runs), -(-self._compiler.vocabulary.vocab_size // 32)), np.int32)
        self._fill(runs, bits)
        bits = bits[:, : self._words]
        for (run, constraint), mask in zip(runs, bits, strict=True):
            constraint.complete(mask)
            if constraint.failure and constraint.may_be_innocent:
                self._retry_alone(run, constraint)
        if any(batch.drafts.values()):
            return _with_drafts(runs, bits, batch.drafts)
        return Masks([run.row for run, _ in runs], bits)

    def shutdown(self) -> None:
        self._compiler.shutdown()

    def _constrained(self, batch: Batch) -> list[tuple[Run, Constraint]]:
        if not self._constraints:
            return []
        runs = batch.drafts or batch.sampled
        return [(run, c) for run in runs if (c := run.request.constraint) and not run.ended]

    def _fill(self, runs: list[tuple[Run, Constraint]], bits: np.ndarray) -> None:
        """In parallel waves. After a slow one, the rest of this step and the next are audited."""
        done, audit, self._was_slow = 0, self._was_slow, False
        while done < len(runs) and not (audit or self._was_slow):
            began, wave = time.monotonic(), enumerate(runs[done : done + _WAVE], done)
            matchers = [(c.advance(run.request.tokens), i) for i, (run, c) in wave]
            matchers.sort(key=lambda pair: runs[pair[1]][1].lane)  # a thread takes neighbours
            fill_next_token_bitmask_par(self._compiler.mask_threads, matchers, bits)
            self._was_slow = time.monotonic() - began > MASK_SECONDS
            done += len(matchers)
        if done < len(runs):
            self._audit(runs, bits, done)

    def _audit(self, runs: list[tuple[Run, Constraint]], bits: np.ndarray, start: int) -> None:
        """Build the masks from `start` on one at a time, to find out whose are too slow."""
        spent: dict[Compiled, float] = defaultdict(float)
        budget = _COSTLY_BUDGET * MASK_SECONDS
        for (run, constraint), mask in zip(runs[start:], bits[start:], strict=True):
            matcher = constraint.advance(run.request.tokens)
            if spent[constraint.compiled] > budget:
                continue
            began = time.thread_time()
            mask[:] = np.frombuffer(matcher.compute_bitmask(), np.int32, len(mask))
            if (seconds := time.thread_time() - began) > _COSTLY_SHARE * MASK_SECONDS:
                spent[constraint.compiled] += seconds
            if seconds > MASK_SECONDS:
                constraint.failure = f"finding its next tokens takes more than {MASK_SECONDS:g} s"
            self._scheduler.totals.progress += 1
        for _, constraint in runs:
            if spent[constraint.compiled] > budget:
                constraint.failure = f"the requests that use it take more than {budget:g} s a step"

    def _retry_alone(self, run: Run, constraint: Constraint) -> None:
        """Like preemption, but the request comes back with a lexer that no other has used."""
        self._compiler.build_lane(constraint.compiled, constraint.lane)
        self._scheduler.end(run)
        self._hold(run.request, constraint.compiled.text, shared=False)

    def _hold(self, request: Request, text: str, shared: bool) -> None:
        key, done = text if shared else request, self._done
        if key not in self._jobs:
            self._jobs[key] = _Job(self._compiler.start(text, shared), set())
            self._jobs[key].future.add_done_callback(lambda _: done.put(key))
        self._jobs[key].requests.add(request)

    def _release(self, request: Request, compiled: Compiled) -> None:
        self._compiler.count_use(compiled)
        request.constraint = Constraint(request, compiled, self._compiler.vocabulary)
        self._constraints.add(request.constraint)
        self._scheduler.waiting.push(request)


def _with_drafts(
    runs: list[tuple[Run, Constraint]], bits: np.ndarray, drafts: dict[Run, int]
) -> Masks:
    """bits: each run's mask for its first draw."""
    total = sum(drafts[run] + 1 for run, _ in runs)
    masks = Masks([], np.zeros((total, bits.shape[1]), np.int32), [])
    deadline = time.monotonic() + _DRAFT_SECONDS
    for (run, constraint), first in zip(runs, bits, strict=True):
        assert run.outlook
        count, start = drafts[run], len(masks.rows)
        masks.rows += [run.row] * (count + 1)
        masks.behind += range(count, -1, -1)
        masks.bits[start] = first
        constraint.look_ahead(run.outlook.guesses, masks.bits[start : start + count + 1], deadline)
    return masks
