"""Reads a multipart form into a request type. Uploads stay in memory, like any other body."""

import reprlib
from typing import Any

import msgspec

from hotloop.client.server import parsing
from hotloop.client.server.errors import ApiError
from hotloop.client.speech.audio import need
from hotloop.protocol.errors import InvalidRequestError

_MOST_PARTS = 64


def parse(body: bytes, content_type: str, kind: type[parsing.RequestT]) -> parsing.RequestT:
    """A name that ends in [] may repeat. An empty field counts as absent."""
    known = [each.encode_name for each in msgspec.structs.fields(kind)]
    fields: dict[str, Any] = {}
    for name, value in _parts(body, content_type):
        name = f"{name}[]" if f"{name}[]" in known else name
        if name not in known:
            problem = f"is not supported; the fields are {', '.join(known)}"
            raise InvalidRequestError(name[:64].removesuffix("[]"), problem)
        if name.endswith("[]"):
            fields.setdefault(name, []).append(_text(name, value))
        elif name in fields:
            raise InvalidRequestError(name, "is given twice")
        elif value or name == "file":
            fields[name] = bytes(value) if name == "file" else _text(name, value)
    return parsing.convert(fields, kind)


def _parts(body: bytes, content_type: str) -> list[tuple[str, bytearray]]:
    multipart = need("python_multipart", "reading an upload", "file").multipart
    media_type, options = multipart.parse_options_header(content_type)
    if media_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise ApiError(
            400, f"the body must be multipart/form-data, not {reprlib.repr(content_type)}"
        )
    parts: list[tuple[bytearray, bytearray]] = []
    ended = []

    def begin() -> None:
        if len(parts) == _MOST_PARTS:
            raise ApiError(400, f"the form has more than {_MOST_PARTS} parts")
        parts.append((bytearray(), bytearray()))

    def collect(index: int, lead: bytes = b"") -> Any:
        return lambda data, start, end: parts[-1][index].extend(lead + data[start:end])

    callbacks = {
        "on_part_begin": begin,
        "on_header_field": collect(0, b"\n"),
        "on_header_value": collect(0, b":"),
        "on_part_data": collect(1),
        "on_end": lambda: ended.append(True),
    }
    try:
        multipart.MultipartParser(options[b"boundary"], callbacks).write(body)
    except ValueError as error:
        raise ApiError(400, f"the body is not a valid form: {error}") from None
    if not ended:
        raise ApiError(400, "the body is not a valid form: it lacks the closing boundary")
    return [(_name(multipart, bytes(headers)), value) for headers, value in parts]


def _name(multipart: Any, headers: bytes) -> str:
    for line in headers.split(b"\n"):
        header, _, value = line.partition(b":")
        is_disposition = header.lower() == b"content-disposition"
        if is_disposition and (name := multipart.parse_options_header(value)[1].get(b"name")):
            return name.decode(errors="replace")
    raise ApiError(400, "the body is not a valid form: a part has no name")


def _text(name: str, value: bytearray) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InvalidRequestError(name, "is not UTF-8 text") from None
