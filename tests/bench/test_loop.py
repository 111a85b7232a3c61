"""The loop benchmark keeps the real core under the load that it names."""

from bench.loop import OUTPUTS, Loop


def test_the_batch_stays_full_and_the_queue_long_as_requests_end():
    loop, steps = Loop(running=8, waiting=100), 2 * OUTPUTS[1]
    for _ in range(steps):
        loop.step()
    stats = loop.core.stats()
    assert stats.steps == steps
    assert stats.generated_tokens > 0.98 * 8 * steps
    assert stats.prefill_tokens >= 2 * 8 * 128
    assert stats.num_waiting >= 99
    assert (stats.preemptions, stats.cached_tokens) == (0, 0)
