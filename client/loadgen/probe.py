"""What a load test asks a server before it begins."""

import asyncio
import contextlib
import time
from typing import Any

import msgspec
import uvloop

from hotloop.client.loadgen.connection import Pool, Target, Whole
from hotloop.client.loadgen.driver import send_requests
from hotloop.protocol.errors import ConfigError

_RETRY_SECONDS = 0.5
_REPLY_SECONDS = 30
"""A server may accept connections long before it answers, as ours does while it loads."""
_RUNNING_USAGE = {"stream_options": {"continuous_usage_stats": True}}


def wait_for_models(target: Target, patience: float) -> Whole:
    """The reply to /v1/models, once the server accepts connections and is no longer loading."""

    async def ask(timeout: float) -> Whole:
        reply = Whole()
        with contextlib.closing(Pool(target)) as pool:
            await asyncio.wait_for(pool.exchange(target.message("/v1/models"), reply), timeout)
        return reply

    deadline = time.monotonic() + patience
    while True:
        left = deadline - time.monotonic()
        try:
            reply = uvloop.run(ask(max(left, _REPLY_SECONDS)))
            if reply.status != 503 or left <= 0:
                return reply
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ConfigError(
                    f"cannot reach {target.url}: {str(error) or 'no reply'}"
                ) from None
        time.sleep(_RETRY_SECONDS)


def first_model(models: Whole) -> str:
    try:
        return str(msgspec.json.decode(models.body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        advice = "--api-key" if models.status in (401, 403) else "--model"
        raise ConfigError(
            f"/v1/models names no model (HTTP {models.status}); pass {advice}"
        ) from None


def counting_fields(target: Target, body: dict[str, Any], **options: Any) -> dict[str, Any]:
    """Send one request, and return the fields that make chunks say how many tokens they have.

    They are an extension, which some servers refuse. Any other failure ends the run here.
    """
    for fields in (_RUNNING_USAGE, {}):
        (timing,) = send_requests(target, [fields | body], **options)
        if timing.error is None:
            return fields
        if timing.status not in (400, 422):
            break
    raise ConfigError(f"a trial request failed: {timing.error}")
