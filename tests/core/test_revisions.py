"""A Hub model is read at one commit, here from a mock of the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from hotloop import LLM, CheckpointError
from tests.engine.support import generate, start
from tests.support.checkpoints import save_tiny

FIRST, LATER = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """It has the files of one commit, and describes the model as being at a later one."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        described = json.dumps({"id": "org/model", "sha": LATER}).encode()
        routes = {f"/api/models/org/model/tree/{FIRST}": json.dumps(tree).encode()}
        routes |= {f"/api/models/org/model{end}": described for end in ("", "/revision/main")}
        for revision in ("main", FIRST):
            routes |= {f"/org/model/resolve/{revision}/{name}": files[name] for name in files}
        body = routes.get(urlsplit(self.path).path, b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", FIRST)
        self.end_headers()
        return body


@pytest.fixture
def published(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = Path(save_tiny(tmp_path / "model"))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever).start()
        yield server.folder
        server.shutdown()


def from_hub(name, **arguments):
    return LLM(name, device="cpu", skip_tokenizer_init=True, **arguments)


def tokens_of(llm):
    return generate(llm, [[1, 2, 3]], 4)[0].outputs[0].token_ids


def test_a_model_and_its_drafter_load_at_one_commit_and_again_offline(published, monkeypatch):
    with start(str(published)) as llm:
        expected = tokens_of(llm)
    drafts = {"model": "org/model", "num_speculative_tokens": 2}
    for offline in ("0", "1"):
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with from_hub("org/model", speculative_config=drafts) as llm:
            model = llm.config.model
            assert Path(model.folder).name == Path(model.drafter.folder).name == FIRST
            assert tokens_of(llm) == expected


def test_a_model_that_the_hub_lacks_is_named(published):
    with pytest.raises(CheckpointError, match="'org/other' is not a folder, and fetching it"):
        from_hub("org/other")
