"""Gets the bytes that a URL or a path stands for, from only the places that the operator allows."""

import binascii
import contextlib
import os
import reprlib
import socket
import stat
import threading
import time
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.media import FIELD

if TYPE_CHECKING:
    from http.client import HTTPResponse

FETCH_SECONDS = 10.0
"""For all the URLs of one prompt together."""
_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}


class Sources:
    def __init__(self, args: EngineArgs) -> None:
        self._most_bytes = args.max_image_bytes
        self._hosts = {_host_of(name) for name in args.allowed_media_domains or ()}
        folder = args.allowed_local_media_path
        self._folder = os.path.realpath(os.path.expanduser(folder)) if folder else None
        if self._folder and not os.path.isdir(self._folder):
            raise ConfigError(f"allowed_local_media_path={folder!r} is not a folder")

    def read(self, source: str, deadline: float) -> bytes:
        """deadline: by `time.monotonic`."""
        if source[:5].lower() == "data:":
            return self._decode(source)
        try:
            url = urlsplit(source)
            if url.scheme in _PORTS:
                return self._fetch(source, deadline)
            if url.scheme == "file" and url.netloc in ("", "localhost"):
                return self._open(unquote(url.path))
            if not url.scheme:
                return self._open(source)
        except InvalidRequestError:
            raise
        except ValueError as error:
            raise _refused(source, f"is not a valid URL or path: {error}") from None
        raise _refused(source, "must be a data:, http:, https: or local file: URL")

    def check_size(self, size: int) -> None:
        if size > self._most_bytes:
            problem = f"an image is larger than max_image_bytes={self._most_bytes}"
            raise InvalidRequestError(FIELD, problem)

    def _decode(self, url: str) -> bytes:
        header, _, text = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise _refused(url, "must look like data:image/png;base64,...")
        text = text.replace("\n", "").replace("\r", "")
        self.check_size(len(text.rstrip("=")) * 3 // 4)
        try:
            return binascii.a2b_base64(text, strict_mode=True)
        except ValueError as error:
            raise _refused(url, f"is not valid base64: {error}") from None

    def _open(self, path: str) -> bytes:
        if self._folder is None:
            raise _refused(
                path, "is a path, and no files are read without allowed_local_media_path"
            )
        real = os.path.realpath(os.path.join(self._folder, path))
        if os.path.commonpath([real, self._folder]) != self._folder:
            raise _refused(path, "is outside allowed_local_media_path")
        try:
            with open(real, "rb", opener=_open_at_once) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise _refused(path, "is not a regular file")
                self.check_size(os.fstat(file.fileno()).st_size)
                return file.read(self._most_bytes)
        except OSError as error:
            raise _refused(path, f"cannot be read: {error.strerror}") from None

    def _fetch(self, first: str, deadline: float) -> bytes:
        from http.client import HTTPException  # keeps `import hotloop` quick

        target = first
        for hops in range(_MOST_REDIRECTS + 1):
            url = urlsplit(target)
            if problem := self._objection(url):
                raise _refused(first, f"redirects to a URL that {problem}" if hops else problem)
            try:
                found = self._get(url, deadline)
            except (OSError, HTTPException) as error:
                late = time.monotonic() >= deadline
                why = f"the prompt's URLs took over {FETCH_SECONDS:g} s" if late else error
                raise _refused(first, f"could not be fetched: {why}") from None
            if isinstance(found, bytes):
                return found
            target = urljoin(target, found)
        raise _refused(first, f"redirects more than {_MOST_REDIRECTS} times")

    def _objection(self, url: SplitResult) -> str:
        if url.scheme not in _PORTS or "@" in url.netloc:
            return "is not a plain http or https URL, without a user name"
        port = url.port or _PORTS[url.scheme]
        if self._hosts.isdisjoint([(url.hostname, None), (url.hostname, port)]):
            return "is not on a host in allowed_media_domains; send a data: URL instead"
        return ""

    def _get(self, url: SplitResult, deadline: float) -> bytes | str:
        """The body, or where it redirects to. It goes to the very host that was checked."""
        from http.client import HTTPConnection, HTTPSConnection

        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        connection = kind(url.hostname or "", url.port or _PORTS[url.scheme], timeout=left)
        with contextlib.closing(connection):
            connection.connect()
            # A socket's timeout starts anew with every byte.
            alarm = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
            alarm.daemon = True
            alarm.start()
            try:
                path = (url.path or "/") + (f"?{url.query}" if url.query else "")
                path = quote(path, safe="%/?:@!$&'()*+,;=[]")
                connection.request("GET", path, headers={"User-Agent": "hotloop"})
                with connection.getresponse() as response:
                    found = self._body(response)
            finally:
                alarm.cancel()
        if time.monotonic() >= deadline:  # the body may have been cut short
            raise TimeoutError
        return found

    def _body(self, response: "HTTPResponse") -> bytes | str:
        if response.status in _REDIRECTS and (location := response.getheader("Location")):
            return location
        if response.status != 200:
            raise OSError(f"the answer was HTTP {response.status}")
        self.check_size(response.length or 0)
        body = bytearray()
        buffer = memoryview(bytearray(2**16))
        while count := response.readinto(buffer):
            body += buffer[:count]
            self.check_size(len(body))
        return bytes(body)


def _host_of(name: str) -> tuple[str | None, int | None]:
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{name}")
        if url.hostname and url.netloc == name and not {"@", "*"} & set(name):
            return url.hostname, url.port
    raise ConfigError(f"allowed_media_domains: {name!r} must be a HOST or a HOST:PORT")


def _open_at_once(path: str, flags: int) -> int:
    """Opening a pipe would wait for a writer."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # TLS's own is not for other threads


def _refused(source: str, problem: str) -> InvalidRequestError:
    shown = repr(source) if len(source) <= 200 else reprlib.repr(source)
    return InvalidRequestError(FIELD, f"{shown} {problem}")
