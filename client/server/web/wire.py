"""Reads bodies, and writes JSON replies and server-sent events."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Send

from hotloop.client.server import limits
from hotloop.client.server.errors import ApiError
from hotloop.client.server.generation import Stream

_encode = msgspec.json.Encoder().encode
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
)


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    public = ApiError.of(error)
    headers = headers or _ERROR_HEADERS.get(public.status)
    return json_response(public.response(), public.status, headers)


async def send_events(stream: Stream, send: Send, named: bool, ahead: bool) -> None:
    """One write for all the events that are ready.

    While the caller is not reading, its tokens gather, and then make one event. That would stall
    the loop if they had logprobs, so with `ahead`, events are made as they come and kept as bytes.
    """
    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    frame = _named if named else _unnamed
    if ahead:
        await _send_ahead(stream, frame, send)
    else:
        async for events in stream:
            await send({"type": "http.response.body", "body": frame(events), "more_body": True})
    await send({"type": "http.response.body", "body": b"" if named else b"data: [DONE]\n\n"})


async def until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the caller leaves. The body must have been read."""
    working, watching = asyncio.create_task(work), asyncio.create_task(_disconnect(receive))
    # Not asyncio.wait: cancelled in Python 3.14, it leaves this task and its request in a cycle.
    over = asyncio.Event()
    working.add_done_callback(lambda _: over.set())
    watching.add_done_callback(lambda _: over.set())
    try:
        await over.wait()
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])
    try:
        if not working.cancelled():
            working.result()
    finally:
        del working  # it holds its error, whose traceback holds this frame and the request's body


async def _send_ahead(stream: Stream, frame: Callable[[list[Any]], bytes], send: Send) -> None:
    bodies: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def write() -> None:
        while body := await bodies.get():
            await send({"type": "http.response.body", "body": body, "more_body": True})

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(write())
        async for events in stream:
            bodies.put_nowait(frame(events))
        bodies.put_nowait(None)


def _unnamed(events: list[Any]) -> bytes:
    return b"data: %b\n\n" % b"\n\ndata: ".join(map(_encode, events))


def _named(events: list[Any]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (e.type.encode(), _encode(e)) for e in events])


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {limits.MAX_BODY_BYTES} bytes")
