"""Reads a batch file a row at a time. A broken row spoils only itself."""

import codecs
import contextlib
import hashlib
import io
import json
import re
import reprlib
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec

from hotloop.client.server import limits, pooling_messages, requests
from hotloop.protocol.errors import ConfigError

ROUTES: dict[str, type[requests.ModelRequest]] = {
    "/v1/chat/completions": requests.ChatRequest,
    "/v1/completions": requests.CompletionRequest,
    "/v1/responses": requests.ResponseRequest,
    **{path: request for path, (request, *_) in pooling_messages.ROUTES.items()},
}
MAX_ROW_BYTES = limits.MAX_BODY_BYTES

_LEADING_ID = re.compile(r'\{\s*"custom_id"\s*:\s*"([^"\\\ud800-\udfff]{1,1024})"')
_UNDECODABLE = "hotloop.mark"
# A lone surrogate, which cannot be encoded again, so that the row is known to be damaged.
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


class _Label(msgspec.Struct):
    custom_id: str


class _Fields(msgspec.Struct):
    url: str
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


@dataclass
class Row:
    line: int
    digest: bytes
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: tuple[str, str] | None = None
    """A code and a message, if the row cannot be run."""

    @property
    def key(self) -> str:
        """The id of its outcome, by which a later run knows that this very row is done."""
        place = f"{self.line} {self.problem}".encode() if self.problem else b""
        return "batch_req_" + hashlib.sha256(self.digest + place).hexdigest()[:32]


def read_rows(source: io.BufferedReader) -> Iterator[Row]:
    """Every line that is not blank. Only the first row with a `custom_id` keeps it."""
    # A database with no name lives in a temporary file, so memory does not grow with the rows.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER)")
        for number, text in _lines(source):
            row = _read_row(number, text)
            if row.custom_id is not None:
                seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (row.custom_id, number))
                found = seen.execute("SELECT line FROM ids WHERE id = ?", (row.custom_id,))
                if (first := found.fetchone()[0]) != number:
                    message = f"the custom_id {row.custom_id!r} is already used on line {first}"
                    row = Row(number, row.digest, problem=("duplicate_custom_id", message))
            yield row


def _lines(source: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """Each line with its number. Of one that is too long, only a little more than the limit."""
    start = source.peek(4)[:4]
    if start.startswith(b"\x1f\x8b"):
        raise ConfigError("the input is compressed; unpack it, or pipe it through zcat to -i -")
    reader = io.TextIOWrapper(source, json.detect_encoding(start), _UNDECODABLE)
    number = 0
    try:
        while text := reader.readline(MAX_ROW_BYTES + 1):
            number += 1
            rest = text
            while rest and not rest.endswith("\n"):
                rest = reader.readline(2**20)
            text = text.removesuffix("\n")
            # Joining files leaves a BOM in the middle.
            if len(text) > MAX_ROW_BYTES or (text := text.strip("\ufeff \t")):
                yield number, text
    finally:
        if not source.closed:
            reader.detach()  # or it would close the source when it is collected


def _read_row(number: int, text: str) -> Row:
    data = text.encode(errors="surrogatepass")
    row = Row(number, hashlib.sha256(data).digest())
    if len(data) > MAX_ROW_BYTES:
        row.custom_id = found[1] if (found := _LEADING_ID.match(text)) else None
        row.problem = ("row_too_large", f"the row has more than {MAX_ROW_BYTES} bytes")
        return row
    try:
        row.custom_id = msgspec.json.decode(text.encode(), type=_Label).custom_id
        fields = msgspec.json.decode(data, type=_Fields)
    except UnicodeError:
        row.problem = ("invalid_encoding", "the row is not valid UTF-8 or UTF-16 text")
    except msgspec.ValidationError as error:
        row.problem = ("invalid_row", f"the row is not a batch request: {error}")
    except (msgspec.DecodeError, RecursionError) as error:
        row.problem = ("invalid_json_line", f"the row is not valid JSON: {error}")
    else:
        row.url, row.body = fields.url, bytes(fields.body)
        if row.url not in ROUTES:
            message = f"url must be one of {', '.join(ROUTES)}, got {reprlib.repr(row.url)}"
            row.problem = ("invalid_url", message)
    return row
