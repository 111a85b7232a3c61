"""Generates the OpenAPI document from the routes and their msgspec types."""

import re
from http import HTTPStatus
from typing import Any

import msgspec

from hotloop.client.server.replies import ErrorResponse
from hotloop.client.server.web.routes import ROUTES, Route

_EVENTS = "With stream=true: the data of each event, but for the last, which is [DONE]."


def document(version: str, has_key: bool) -> dict[str, Any]:
    used = (kind for route in ROUTES for kind in (route.request, route.response, route.event))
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
    if route.event:
        event = {"description": _EVENTS, "anyOf": [schemas[route.event], schemas[ErrorResponse]]}
        content["text/event-stream"] = {"schema": event}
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
