"""Reads the constraint on a reply from whichever of the API's fields holds it."""

from typing import Any

from msgspec.structs import asdict

from hotloop.client.server.requests import ChoicesRequest, ResponseFormat
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.grammar import StructuredOutputsParams

_GUIDED = ("json", "regex", "choice", "grammar")
FIELDS = ("structured_outputs", *(f"guided_{kind}" for kind in _GUIDED))
"""vLLM's fields for a constraint, which every route that generates takes."""


def constraint_of(request: ChoicesRequest) -> StructuredOutputsParams | None:
    given = _given(request)
    if len(given) > 1:
        first, second, *_ = given
        raise InvalidRequestError(second, f"cannot be combined with {first}")
    arguments = next(iter(given.values()), {})
    if (pattern := request.guided_whitespace_pattern) is not None:
        if not arguments:
            raise InvalidRequestError("guided_whitespace_pattern", "needs a JSON schema")
        arguments["whitespace_pattern"] = pattern
    return StructuredOutputsParams(**arguments) if arguments else None


def _given(request: ChoicesRequest) -> dict[str, dict[str, Any]]:
    """The arguments of `StructuredOutputsParams`, by the field that asks for them."""
    given = {"response_format": _of_format(request.response_format)}
    if (outputs := request.structured_outputs) is not None:
        values = asdict(outputs).items()
        given["structured_outputs"] = {k: v for k, v in values if v is not None and v is not False}
    for kind in _GUIDED:
        if (value := getattr(request, f"guided_{kind}")) is not None:
            given[f"guided_{kind}"] = {kind: value}
    return {field: arguments for field, arguments in given.items() if arguments}


def _of_format(wanted: ResponseFormat | None) -> dict[str, Any]:
    if wanted is None:
        return {}
    schema = wanted.json_schema and wanted.json_schema.schema
    if (wanted.type == "json_schema") != (schema is not None):
        raise InvalidRequestError("response_format", "type json_schema and a schema go together")
    if wanted.type == "text":
        return {}
    return {"json_object": True} if schema is None else {"json": schema}
