"""Turns a step's sampled tokens into confirmed tokens, finished requests and client deltas."""

import time

from hotloop.core.batch import Batch
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.protocol.errors import ErrorInfo, RequestFailedError
from hotloop.protocol.messages import Delta, Finished, Started
from hotloop.protocol.plan import NO_TOKEN, REJECTED, StepResult

_NOTHING_TO_SAMPLE = (
    "no token could be sampled: allowed_token_ids, bad_words, min_tokens and structured_outputs "
    "together mask every token, or the model's logits are not numbers (as when float16 overflows)"
)


def settle(scheduler: Scheduler, batch: Batch, result: StepResult) -> None:
    """What a step drew for a run that has ended since it was planned is dropped."""
    for run, logprobs in zip(batch.scored, result.prompt_logprobs, strict=True):
        if not run.ended:
            run.request.prompt_logprobs += logprobs
    for addon in scheduler.addons:
        addon.settle(batch, result)

    kv, metrics, now = scheduler.kv, scheduler.metrics, time.monotonic()
    previous_times = []  # for each token, when its request got the one before
    for index, (run, token) in enumerate(zip(batch.sampled, result.tokens, strict=True)):
        if run.ended or token == REJECTED:
            continue
        request = run.request
        delta = Delta(request.id, [], weights_version=kv.weights_version)
        request.outbox[request.client].append(delta)
        if len(request.tokens) == request.prompt_len:
            delta.started = started(request)
            metrics.first_token(request, now)
        if token == NO_TOKEN:
            error = result.failures.get(run.row) or ErrorInfo.of(_why_no_token(request))
            delta.finished = Finished("error", error=error)
            scheduler.remove(request, "error")
            continue

        previous_times.append(request.last_token_at)
        request.last_token_at = now
        request.tokens.append(token)
        delta.token_ids.append(token)
        if index in result.logprobs:
            delta.logprobs = [result.logprobs[index]]
        if len(request.tokens) >= run.published + kv.stride:  # a block may have become full
            kv.publish(run)
        if token in request.stop_ids or len(request.tokens) == request.max_len:
            delta.finished = _finished(request, token)
            scheduler.remove(request, delta.finished.reason)
    metrics.next_tokens(previous_times, now)
    scheduler.totals.generated_tokens += len(previous_times)


def started(request: Request) -> Started:
    assert request.admitted_at is not None
    wanted = request.params.prompt_logprobs is not None
    return Started(
        num_cached_tokens=request.num_cached_tokens,
        queue_seconds=request.admitted_at - request.queued_at,
        prompt_logprobs=request.prompt_logprobs if wanted else None,
        adapter_digest=request.adapter_digest.decode(),
    )


def _why_no_token(request: Request) -> RequestFailedError:
    if request.constraint and request.constraint.failure:
        return RequestFailedError(f"the grammar cannot go on: {request.constraint.failure}")
    return RequestFailedError(_NOTHING_TO_SAMPLE)


def _finished(request: Request, token: int) -> Finished:
    if token not in request.stop_ids:
        return Finished("length")
    return Finished("stop", token if token in (request.params.stop_token_ids or ()) else None)
