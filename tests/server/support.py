"""Starts real servers on loopback."""

import contextlib
import json
import re
import socket
import subprocess
from typing import Literal

import httpx
import openai
import psutil
import pydantic

from tests.client.support import freeze, running_python, wait_until

LONG_CONTEXT = ("--hf-overrides", '{"max_position_embeddings": 32768}', "--max-model-len", 32768)
ENDLESS = {"prompt": "hello", "max_tokens": None, "ignore_eos": True}
HELLO = [{"role": "user", "content": "hello"}]
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    rain: bool


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


class Server:
    def __init__(self, process, log_path, url, key, verify):
        self.process, self.url, self._log_path = process, url, log_path
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        options = {"timeout": 60, "trust_env": False, "verify": verify}
        self.http = httpx.Client(base_url=url, headers=headers, **options)
        self.sdk = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(**options),
        )

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def core(self):
        (child,) = self.cores
        return child

    @property
    def cores(self):
        return self._children("hotloop.core.process")

    @property
    def frontends(self):
        return self._children("hotloop.client.server.web.child")

    def _children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] if module in child.cmdline() else []
        return found

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def probe(self):
        return self.http.get("/probe").json()

    def load(self):
        """Sequences that are running, that are waiting, and that the server has admitted."""
        probe = self.probe()
        return probe["stats"]["num_running"], probe["stats"]["num_waiting"], probe["held"]

    def wait_for_idle(self):
        wait_until(lambda: self.load() == (0, 0, 0), 10)
        stats = self.probe()["stats"]
        assert stats["num_free_blocks"] == stats["num_blocks"]

    def send(self, path, **body):
        """Send a request from a socket that reads nothing. Closing it is a disconnect."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port))
        connection.sendall(request_bytes(path, body))
        return connection

    @contextlib.contextmanager
    def stream(self, path, **body):
        """The data of each event."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            lines = response.iter_lines()
            yield (line.removeprefix("data: ") for line in lines if line.startswith("data: "))


@contextlib.contextmanager
def serving(folder, model, *flags, key=None, verify=True, module="tests.server.instrumented"):
    """`python -m` from the root of the checkout, so that the server is this checkout's."""
    log_path = folder / "server.log"
    command = ["-m", module, "serve", "--port", 0]
    command += [model, "--device", "cpu", *flags] if model else flags
    command += ["--api-key", "another-key", key] if key else []
    with (
        log_path.open("w") as log,
        running_python(*command, stdout=log, stderr=subprocess.STDOUT) as process,
    ):

        def address():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"serving .* at (\S+)\n", log_path.read_text())

        server = Server(process, log_path, wait_until(address, 120)[1], key, verify)
        with server.http, server.sdk:
            yield server


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def user(text):
    return [{"role": "user", "content": text}]


@contextlib.contextmanager
def frozen(*processes):
    for process in processes:
        freeze(process)
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def request_bytes(path, body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data
