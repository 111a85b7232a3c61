"""HTTP/1.1 with little work for each event, so that one core can read hundreds of streams."""

import asyncio
import re
import ssl
import time
import urllib.parse
from collections.abc import Mapping
from typing import Protocol, cast

import httptools

from hotloop.protocol.errors import ConfigError

_HEADER = re.compile(r"[\w-]+: [\t -~]*", re.ASCII)


class Target:
    """A server's address, and the headers that every request to it carries."""

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        verify: bool = True,
    ) -> None:
        try:
            url = urllib.parse.urlsplit(base_url)
            self.host = url.hostname or ""
            self.port = url.port or (443 if url.scheme == "https" else 80)
        except ValueError as error:
            raise ConfigError(f"the server's URL is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not self.host or url.username or url.query:
            raise ConfigError("the server's URL must have the form http[s]://HOST[:PORT][/PATH]")
        self.url = base_url
        self._prefix = url.path.rstrip("/").removesuffix("/v1")  # an SDK's base URL ends with it
        self.tls = ssl.create_default_context() if url.scheme == "https" else None
        if self.tls is not None and not verify:
            self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE
        fields = {"host": url.netloc, "content-type": "application/json"}
        fields |= {"accept-encoding": "identity", "user-agent": "hotloop-bench"}
        fields |= {"authorization": f"Bearer {api_key}"} if api_key else {}
        fields |= {name.lower(): value for name, value in (headers or {}).items()}
        for name, value in fields.items():
            if not _HEADER.fullmatch(f"{name}: {value}"):
                raise ConfigError(f"the header {name!r} has a character that HTTP does not allow")
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fields.items())

    def message(self, path: str, body: bytes | None = None) -> bytes:
        """A POST, or with no body a GET."""
        path = urllib.parse.quote(f"{self._prefix}/{path.lstrip('/')}", safe="/?=&%:")
        if body is None:
            return f"GET {path} HTTP/1.1\r\n{self._headers}\r\n".encode()
        head = f"POST {path} HTTP/1.1\r\n{self._headers}content-length: {len(body)}\r\n\r\n"
        return head.encode() + body


class Receiver(Protocol):
    def begin(self, status: int, content_type: bytes) -> None: ...

    def receive(self, data: bytes, now: float) -> None:
        """now: when the data was read, by `time.perf_counter`."""


class Whole:
    """A receiver that keeps the body."""

    def __init__(self) -> None:
        self.status, self.body = 0, bytearray()

    def begin(self, status: int, content_type: bytes) -> None:
        self.status = status

    def receive(self, data: bytes, now: float) -> None:
        self.body += data


class Pool:
    """As many connections as there are requests in flight. They are kept for the next ones."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._idle: list[_Connection] = []

    async def exchange(self, message: bytes, receiver: Receiver) -> None:
        """Returns at the end of the reply, or raises `OSError`."""
        while True:
            reused = bool(self._idle)
            connection = self._idle.pop() if reused else await self._connect()
            if not connection.is_open:
                continue
            try:
                await connection.exchange(message, receiver)
            except BaseException as error:
                connection.close()
                # A server may close an idle connection just as we use it again.
                if reused and isinstance(error, OSError) and not connection.heard:
                    self.close()
                    continue
                raise
            self._idle.append(connection)
            return

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> "_Connection":
        target, loop = self._target, asyncio.get_running_loop()
        _, made = await loop.create_connection(
            _Connection, target.host, target.port, ssl=target.tls
        )
        if not made.is_open:
            raise ConnectionError("the server closed the connection without a reply")
        return made


class _Connection(asyncio.Protocol):
    """httptools calls the `on_` methods."""

    _transport: asyncio.Transport
    _receiver: Receiver

    def __init__(self) -> None:
        self.heard = False
        self._parser = httptools.HttpResponseParser(self)
        self._ended: asyncio.Future[None] | None = None
        self._headers: dict[bytes, bytes] = {}
        self._now = 0.0

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def exchange(self, message: bytes, receiver: Receiver) -> asyncio.Future[None]:
        self.heard, self._receiver, self._headers = False, receiver, {}
        self._ended = asyncio.get_running_loop().create_future()
        self._transport.write(message)
        return self._ended

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._ended is None:  # such as a 408 on an idle connection
            self.close()
            return
        self._now, self.heard = time.perf_counter(), True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(ConnectionError(f"the reply is not valid HTTP: {error}"))
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        framed = self._headers.keys() & {b"content-length", b"transfer-encoding"}
        if self._headers and not framed and exc is None:  # such a body ends with its connection
            self._end(None)
        else:
            when = "during the reply" if self.heard else "without a reply"
            self._end(ConnectionError(f"the server closed the connection {when}"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._receiver.begin(
            self._parser.get_status_code(), self._headers.get(b"content-type", b"")
        )

    def on_body(self, data: bytes) -> None:
        self._receiver.receive(data, self._now)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:
            self._end(None)
            if not self._parser.should_keep_alive():
                self.close()

    def _end(self, error: Exception | None) -> None:
        ended, self._ended = self._ended, None
        if ended is None or ended.done():
            return
        if error is None:
            ended.set_result(None)
        else:
            ended.set_exception(error)
