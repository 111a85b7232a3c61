"""Sends requests on a schedule that does not wait for replies."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import uvloop

from hotloop.client.host import allow_descriptors
from hotloop.client.loadgen.connection import Pool, Target
from hotloop.client.loadgen.timing import Recorder, Timing
from hotloop.protocol.errors import ConfigError

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

_SPARE_DESCRIPTORS = 128


def arrival_times(
    count: int, rate: float = math.inf, burstiness: float = 1.0, seed: int | None = None
) -> list[float]:
    """`rate` a second on average. The gaps are gamma-distributed: Poisson at a burstiness of 1."""
    if not (rate > 0 and burstiness > 0):
        raise ConfigError(f"the rate and burstiness must be above 0, got {rate} and {burstiness}")
    gaps = np.ones(count)
    if burstiness < math.inf:
        gaps = np.random.default_rng(seed).gamma(burstiness, 1 / burstiness, count)
    gaps[:1] = 0
    return (np.cumsum(gaps) / rate).tolist()


def send_requests(
    target: Target | str, bodies: Sequence[Mapping[str, Any]], **options: Any
) -> list[Timing]:
    """`drive`, on an event loop of its own. `target` may be a base URL."""
    return uvloop.run(
        drive(Target(target) if isinstance(target, str) else target, bodies, **options)
    )


async def drive(
    target: Target,
    bodies: Sequence[Mapping[str, Any]],
    *,
    endpoint: str | None = None,
    arrivals: Sequence[float] | None = None,
    max_concurrency: int | None = None,
    timeout: float | None = None,
    on_end: Callable[[Timing], object] | None = None,
) -> list[Timing]:
    """A timing for each body, in order. A request that fails has an `error`, and raises nothing.

    Bodies are streamed with usage unless they say otherwise, and by default all at once.
    endpoint: by default, chat for a body with `messages`, and completions for any other.
    """
    if max_concurrency is not None and max_concurrency < 1:
        raise ConfigError(f"max_concurrency must be at least 1, got {max_concurrency}")
    if arrivals is not None and len(arrivals) != len(bodies):
        raise ConfigError(f"there are {len(arrivals)} arrival times for {len(bodies)} requests")
    timings = [Timing(due) for due in ([0.0] * len(bodies) if arrivals is None else arrivals)]
    messages = [_message(target, endpoint, body) for body in bodies]
    slots = asyncio.Semaphore(max_concurrency or len(bodies))
    allow_descriptors((max_concurrency or len(bodies)) + _SPARE_DESCRIPTORS)
    pool = Pool(target)

    async def send(message: bytes, timing: Timing) -> None:
        recorder = Recorder(timing, origin)
        timing.start = time.perf_counter() - origin
        try:
            async with asyncio.timeout(timeout) as deadline:
                await pool.exchange(message, recorder)
            recorder.finish(time.perf_counter())
        except OSError as error:
            late = deadline.expired()
            recorder.fail(f"not done after {timeout} s" if late else str(error) or repr(error))
        timing.end = time.perf_counter() - origin
        slots.release()
        if on_end is not None:
            on_end(timing)

    origin = time.perf_counter()
    with contextlib.closing(pool):
        async with asyncio.TaskGroup() as group:
            for message, timing in sorted(zip(messages, timings, strict=True), key=_due):
                while (wait := origin + timing.due - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                await slots.acquire()
                group.create_task(send(message, timing))
    return timings


def _due(request: tuple[bytes, Timing]) -> float:
    return request[1].due


def _message(target: Target, endpoint: str | None, body: Mapping[str, Any]) -> bytes:
    fields = {"stream": True, **body}
    if fields["stream"]:
        fields["stream_options"] = {"include_usage": True, **(body.get("stream_options") or {})}
    path = endpoint or (CHAT if "messages" in body else COMPLETIONS)
    return target.message(path, msgspec.json.encode(fields))
