"""Generates the OpenAPI document from the routes and their msgspec types."""

import re
from http import HTTPStatus
from typing import Any

import msgspec

from hotloop.client.server.replies import ErrorResponse
from hotloop.client.server.web.routes import ROUTES, Route


def document(version: str, has_key: bool) -> dict[str, Any]:
    used = (kind for route in ROUTES for kind in (route.request, route.response, *route.events))
    kinds = list(dict.fromkeys([ErrorResponse, *filter(None, used)]))
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, found, strict=True))
    paths = {
        route.path: {"post" if route.request else "get": _operation(route, schemas, has_key)}
        for route in ROUTES
    }
    security = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}} if has_key else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hotloop", "version": version},
        "paths": paths,
        "components": {"schemas": components} | security,
    }


def _operation(route: Route, schemas: dict[Any, Any], has_key: bool) -> dict[str, Any]:
    def json(kind: Any) -> dict[str, Any]:
        return {"application/json": {"schema": schemas[kind]}}

    guarded = has_key and route.needs_key
    content = json(route.response)
    if route.response is str:
        content = {"text/plain": {"schema": schemas[str]}}
    if route.events:
        content["text/event-stream"] = _stream(route, [schemas[kind] for kind in route.events])
    replies = {"200": {"description": "OK", "content": content}}
    for status in sorted([*route.errors, *([401] if guarded else []), 500]):
        phrase = HTTPStatus(status).phrase
        replies[str(status)] = {"description": phrase, "content": json(ErrorResponse)}
    operation: dict[str, Any] = {"operationId": route.name, "summary": route.summary}
    if names := re.findall(r"{(\w+)}", route.path):
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
    if route.request:
        operation["requestBody"] = {"required": True, "content": json(route.request)}
    if guarded:
        operation["security"] = [{"key": []}]
    return operation | {"responses": replies}


def _stream(route: Route, kinds: list[Any]) -> dict[str, Any]:
    """Describes one event, whose `data` is JSON inside a string."""
    data: dict[str, Any] = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"anyOf": kinds},
    }
    fields = {"event": {"type": "string"}, "data": data}
    if not route.named_events:
        fields = {"data": {"anyOf": [data, {"const": "[DONE]"}]}}
    event = {"type": "object", "properties": fields, "required": list(fields)}
    return {"schema": event | {"description": "With stream=true: each server-sent event."}}
