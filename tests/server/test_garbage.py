"""A server collects cycles rarely, so a request must be freed without that, however it ends."""

import asyncio
import gc
import json

import httpx

from hotloop import EngineArgs
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.service import Service
from hotloop.client.server.settings import Settings
from hotloop.client.server.web.app import build_app
from tests.server.support import CHAT, COMPLETIONS, ENDLESS, HELLO, RESPONSES

ALL_MASKED = {"allowed_token_ids": [2], "min_tokens": 1}
REQUESTS = [
    (CHAT, {"messages": HELLO, "max_tokens": 2, "n": 2, "logprobs": True}, 200),
    (RESPONSES, {"input": "hello", "max_output_tokens": 2}, 200),
    (COMPLETIONS, {"prompt": "hello", "temperature": -1}, 400),
    (COMPLETIONS, {"prompt": "hello" * 2000}, 400),
    (COMPLETIONS, {"prompt": "hello", "guided_regex": "("}, 400),
    (COMPLETIONS, {"prompt": "hello", "guided_regex": "a", **ALL_MASKED}, 400),
    (COMPLETIONS, {"prompt": "hello", "model": "other"}, 404),
]


async def send_and_leave(app, body):
    """As uvicorn tells an app that the caller has left."""
    unread = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        return unread.pop() if unread else await asyncio.sleep(0.01, {"type": "http.disconnect"})

    async def send(message):
        assert message.get("status", 200) == 200

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": COMPLETIONS, "headers": headers}
    await app(scope | {"query_string": b""}, receive, send)
    assert not unread


async def send_all(app, http):
    for stream in (False, True):
        for path, body, status in REQUESTS:
            assert (await http.post(path, json=body | {"stream": stream})).status_code == status
        await send_and_leave(app, ENDLESS | {"stream": stream})
        leaving = asyncio.create_task(http.post(COMPLETIONS, json=ENDLESS | {"stream": stream}))
        await asyncio.sleep(0.01)
        leaving.cancel()
        await asyncio.wait([leaving])
        del leaving


def test_no_request_is_left_in_a_cycle(chat_model):
    async def left_behind(app):
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://a"
        ) as http:
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL)
            try:
                await send_all(app, http)
                gc.collect()
                return {f"{type(each).__module__}.{type(each).__name__}" for each in gc.garbage}
            finally:
                gc.set_debug(0)
                gc.garbage.clear()

    with ServedEngine(EngineArgs(chat_model, device="cpu", multiprocess=False)) as engine:
        app = build_app(Service(engine, Settings()), Settings())
        kinds = asyncio.run(left_behind(app))
    assert not {kind for kind in kinds if kind.startswith(("hotloop.client", "hotloop.protocol"))}
