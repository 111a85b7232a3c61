"""Reads a JSON body into a request type, refusing what cannot be honoured."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from hotloop.client.server import limits, unsupported
from hotloop.client.server.errors import ApiError
from hotloop.client.server.requests import ModelRequest
from hotloop.protocol.errors import InvalidRequestError

T = TypeVar("T")
RequestT = TypeVar("RequestT", bound=ModelRequest)

_log = logging.getLogger(__name__)
_MAX_LOGGED_FIELDS = 256
_MAX_LOGGED_LENGTH = 64
_FIELD_IN_MESSAGE = re.compile(r"(?:`\$\.|required field `(?!.*`\$\.))(\w+)")


class Parser:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def parse(self, body: bytes, kind: type[RequestT]) -> RequestT:
        fields = decode(body)
        unknown = unsupported.refuse(fields, kind)
        request = convert(fields, kind)
        self._log_unknown(unknown)
        self._log_unknown(_unknown_inside(fields, request))
        return request

    def _log_unknown(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self._logged) >= _MAX_LOGGED_FIELDS:
                return
            if (short := name[:_MAX_LOGGED_LENGTH]) not in self._logged:
                self._logged.add(short)
                _log.warning("the request field %r is unknown, and has no effect", short)
                if len(self._logged) == _MAX_LOGGED_FIELDS:
                    _log.warning("further unknown fields will not be logged")


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        # Not strict: like vLLM, take 100.0 and "100" for the number that they spell.
        return msgspec.convert(fields, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        if found := _FIELD_IN_MESSAGE.search(str(error)):
            raise InvalidRequestError(found[1], str(error)) from None
        raise ApiError(400, str(error)) from None


def _unknown_inside(fields: dict[str, Any], parsed: msgspec.Struct) -> Iterator[str]:
    """The paths of what was dropped from nested objects, such as `stream_options.flavour`."""
    for name in fields.keys() & parsed.__struct_fields__:
        if isinstance(inner := getattr(parsed, name), msgspec.Struct):
            dropped = fields[name].keys() - inner.__struct_fields__
            for key in itertools.chain(dropped, _unknown_inside(fields[name], inner)):
                yield f"{name}.{key}"


def decode(body: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(body)
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    _check_nesting(fields)
    return fields


def _check_nesting(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(limits.MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"the body is nested more than {limits.MAX_NESTING} levels deep")
