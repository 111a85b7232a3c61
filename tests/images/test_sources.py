"""Only the hosts and the folder that the operator names are read. All servers are our own."""

import contextlib
import http.server
import os
import threading
import time

import pytest

from hotloop import EngineArgs
from hotloop.client.media.sources import Sources
from hotloop.protocol.errors import ConfigError, InvalidRequestError


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, target = self.path.partition("?")
        with contextlib.suppress(OSError):
            if route == "/drip":
                for byte in b"HTTP/1.0 200 OK\r\nSlow: " + b"z" * 60_000:  # 20 minutes of it
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.02)
                return
            self.send_response({"/to": 302, "/loop": 307, "/gone": 404}.get(route, 200))
            self.send_header("Location", target or "/loop")
            self.end_headers()
            self.wfile.write(b"x" * 5000 if route == "/large" else b"pixels")

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def hosting():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read(source, seconds=10, **arguments):
    sources = Sources(EngineArgs("model", max_image_bytes=1000, **arguments))
    return sources.read(str(source), time.monotonic() + seconds)


def test_nothing_is_fetched_or_opened_by_default(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"pixels")
    with hosting() as server:
        for source in (f"http://{server.host}/a", path, path.as_uri()):
            with pytest.raises(InvalidRequestError, match=r"allowed_(media_domains|local_media)"):
                read(source)
    assert not server.asked


def test_redirects_are_checked_like_the_first_url(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"pixels")
    with hosting() as allowed, hosting() as other:
        rules = {"allowed_media_domains": [allowed.host], "allowed_local_media_path": tmp_path}
        assert read(f"http://{allowed.host}/to?/a", **rules) == b"pixels"
        for url, words in (
            (f"http://{other.host}/a", "is not on a host in allowed_media_domains"),
            (f"http://{allowed.host}@{other.host}/a", "without a user name"),
            (
                f"http://{allowed.host}/to?http://{other.host}/a",
                "redirects to a URL that is not on",
            ),
            (f"http://{allowed.host}/to?{path.as_uri()}", "redirects to a URL that is not a plain"),
            (f"ftp://{other.host}/a", "must be a data:"),
            (f"http://{allowed.host}/loop", "more than 5 times"),
            (f"http://{allowed.host}/gone", "HTTP 404"),
            (f"http://{allowed.host}/large", "max_image_bytes=1000"),
            (f"http://{allowed.host}x/a", "not a valid URL"),
        ):
            with pytest.raises(InvalidRequestError, match=words):
                read(url, **rules)
        assert not other.asked
        assert read(f"http://{other.host}/a", allowed_media_domains=["127.0.0.1"]) == b"pixels"


def test_a_server_that_drips_meets_the_deadline():
    with hosting() as server, pytest.raises(InvalidRequestError, match="took over"):
        read(f"http://{server.host}/drip", 0.2, allowed_media_domains=[server.host])


def test_only_regular_files_under_the_folder_are_read(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (outside := tmp_path / "open-not.png").write_bytes(b"private")
    (inside := folder / "a b.png").write_bytes(b"pixels")
    (folder / "large").write_bytes(b"x" * 1001)
    (folder / "link").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    for source in (inside, inside.as_uri(), inside.name):
        assert read(source, allowed_local_media_path=folder) == b"pixels"
    for source, words in (
        (outside, "is outside"),
        ("../open-not.png", "is outside"),
        (f"{folder.as_uri()}/%2e%2e/open-not.png", "is outside"),
        ("link", "is outside"),
        ("pipe", "not a regular file"),
        ("large", "max_image_bytes"),
        ("none", "cannot be read"),
        ("a\0", "not a valid"),
    ):
        with pytest.raises(InvalidRequestError, match=words):
            read(source, allowed_local_media_path=folder)


def test_rules_that_could_match_nothing_are_refused(tmp_path):
    for name in ("*.invalid", "https://a.invalid", "a.invalid/path", ""):
        with pytest.raises(ConfigError, match="HOST"):
            Sources(EngineArgs("model", allowed_media_domains=[name]))
    with pytest.raises(ConfigError, match="not a folder"):
        Sources(EngineArgs("model", allowed_local_media_path=tmp_path / "none"))
