"""The lines of an output file."""

import uuid
from typing import Any

from msgspec import Struct

from hotloop.client.batch.rows import Row
from hotloop.client.server.errors import ApiError


class Response(Struct):
    status_code: int
    request_id: str
    body: Any


class Failure(Struct):
    code: str
    message: str
    param: str | None
    line: int


class Outcome(Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: Failure | None


def answered(row: Row, reply: object) -> Outcome:
    return Outcome(row.key, row.custom_id, _response(200, reply), None)


def refused(row: Row, error: ApiError) -> Outcome:
    """The response is what the server would send."""
    body = error.response()
    failure = _failure(row, error.code or body.error.type, str(error), error.param)
    return Outcome(row.key, row.custom_id, _response(error.status, body), failure)


def broken(row: Row, code: str, message: str) -> Outcome:
    return Outcome(row.key, row.custom_id, None, _failure(row, code, message, None))


def _response(status: int, body: object) -> Response:
    return Response(status, f"req_{uuid.uuid4().hex}", body)


def _failure(row: Row, code: str, message: str, param: str | None) -> Failure:
    return Failure(code, f"line {row.line}: {message}", param, row.line)
