"""A server that answers as each request's `script` says: byte for byte, and pause for pause."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "data: [DONE]\n\n"


def event(*choices, tokens=None, **fields):
    if tokens is not None:
        fields["usage"] = {"prompt_tokens": 5, "completion_tokens": tokens}
    return f"data: {json.dumps({'choices': choices, **fields})}\n\n"


def text(value="a", **fields):
    return {"text": value, **fields}


STOP = text("", finish_reason="stop")
PLAIN = [event(text()), event(text()), event(STOP), event(tokens=2), DONE]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.whole(200, {"data": [{"id": "mock"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers, body, self.client_address))
        if body.get("meet"):
            self.server.meeting.wait(60)
        if body["stream"] and body["stream_options"].keys() & self.server.refused:
            self.whole(400, {"error": {"message": "unknown option"}})
        elif "whole" in body:
            self.whole(*body["whole"])
        elif "raw" in body:
            self.wfile.write(body["raw"].encode())
            self.close_connection = True
        else:
            self.stream(body.get("script", PLAIN))
        self.close_connection |= body.get("hang_up", False)

    def whole(self, status, reply):
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, script):
        """A number is a pause, and None drops the connection."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for step in [*script, ""]:
            if step is None:
                self.close_connection = True
                return
            if isinstance(step, str):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step.encode()))
            else:
                time.sleep(step)

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Tests hang up on purpose."""


@contextlib.contextmanager
def mock_server(tls=None):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.seen, server.refused = [], set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
