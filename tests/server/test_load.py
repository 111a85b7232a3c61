"""Many streams at once, and readers that fall behind."""

import asyncio
import http.client
import json
import resource
import socket

import httpx
import psutil
import pytest

from tests.client.support import wait_until
from tests.server.support import CHAT, COMPLETIONS, ENDLESS, HELLO, frozen, request_bytes, serving

STREAMS, TOKENS = 1000, 12


async def wave(server):
    """Every stream is open before any of them gets a token."""
    body = {"messages": HELLO, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    request = request_bytes(CHAT, body | {"stream_options": {"include_usage": True}})

    async def begin():
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
        writer.write(request)
        assert (await reader.readline()).startswith(b"HTTP/1.1 200")
        return reader, writer

    async def finish(reader, writer):
        text = await reader.readuntil(b"data: [DONE]")
        writer.close()
        return b'"completion_tokens":%d,' % TOKENS in text

    with frozen(server.core):
        streams = await asyncio.gather(*(begin() for _ in range(STREAMS)))
    assert all(await asyncio.gather(*(finish(*stream) for stream in streams)))


@pytest.mark.slow
def test_a_thousand_streams_finish_with_flat_memory(chat_model, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # With large steps, whichever wave happens to have the largest raises the core's memory once.
    small = ["--kv-cache-memory-bytes", 2**23, "--max-num-batched-tokens", 128]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))  # the server must raise its own
        with serving(tmp_path, chat_model, *small) as server:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * STREAMS), hard))
            frontend = psutil.Process(server.process.pid)
            server.wait_for_idle()
            descriptors, sizes = frontend.num_fds(), []
            for _ in range(5):
                asyncio.run(wave(server))
                server.wait_for_idle()
                sizes.append([process.memory_info().rss for process in (frontend, server.core)])
            wait_until(lambda: frontend.num_fds() <= descriptors, 30)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    growth = [last - second for second, last in zip(sizes[1], sizes[-1], strict=True)]
    assert max(growth) < 8 * 2**20, sizes


@pytest.mark.parametrize("logprobs", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_client_that_stops_reading_delays_nobody_and_loses_nothing(server, logprobs):
    length = 1500  # several times what the buffers hold
    body = {"messages": HELLO, "n": 3, "max_tokens": length, "ignore_eos": True, "stream": True}
    body |= {"logprobs": logprobs, "return_token_ids": True, "request_id": "x" * 256}
    before = server.probe()["stats"]["generated_tokens"]
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", httpx.URL(server.url).port))
        stalled.sendall(request_bytes(CHAT, body))
        wait_until(lambda: server.probe()["stats"]["generated_tokens"] > before, 60)
        for _ in range(2):  # beside the stalled stream, and after the engine has finished it
            reply = server.ok(COMPLETIONS, **ENDLESS | {"max_tokens": 200})
            assert reply["usage"]["completion_tokens"] == 200
            wait_until(lambda: server.load() == (0, 0, 3), 120)
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        with http.client.HTTPResponse(stalled) as response:
            response.begin()
            *events, _, _ = response.read().split(b"\n\n")
    chunks = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    sizes = [len(chunk.get("token_ids", ())) for chunk in chunks]
    assert sum(sizes) == 3 * length
    # What came while the buffers were full is one chunk, unless that would be much work at once.
    assert max(sizes) < length * 0.75 if logprobs else max(sizes) > 100
    server.wait_for_idle()
