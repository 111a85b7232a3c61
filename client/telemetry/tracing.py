"""An OpenTelemetry span for each request, exported over OTLP from a background thread."""

import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from hotloop.client.request import Request
from hotloop.protocol.errors import ConfigError

_EXPORT_SECONDS = 5


class Tracer:
    """It has a provider of its own, and so leaves the host program's tracing alone."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        try:
            from opentelemetry import context, trace
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            exporter = _exporter(endpoint)
        except ImportError as error:
            raise ConfigError(
                f"otlp_traces_endpoint needs OpenTelemetry: pip install 'hotloop[otel]' ({error})"
            ) from None
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "hotloop"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("hotloop")
        self._propagator, self._root = TraceContextTextMapPropagator(), context.Context()
        self._trace, self.model_name = trace, model_name

    def record(self, request: Request, error: Exception | None = None) -> None:
        """For a request that has just ended, or whose engine has."""
        times, trace = request.metrics, self._trace
        end = times.finished_time or time.time()
        headers = {str(k).lower(): str(v) for k, v in (times.trace_headers or {}).items()}
        span = self._tracer.start_span(
            "llm_request",
            self._propagator.extract(headers, self._root),
            trace.SpanKind.SERVER,
            {f"gen_ai.{name}": v for name, v in self._facts(request, end) if v is not None},
            start_time=int(min(max(times.arrival_time, 0), end) * 1e9),
        )
        if error is not None:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        span.end(int(end * 1e9))

    def close(self) -> None:
        """Send the spans that are still waiting."""
        self._provider.shutdown()

    def _facts(self, request: Request, end: float) -> Iterator[tuple[str, Any]]:
        """Never the text of a prompt or of its output."""
        times, samples, params = (
            request.metrics,
            request.samples,
            request.samples[0].submitted.params,
        )
        yield "request.id", request.request_id.encode(errors="replace").decode()
        yield "request.n", len(samples)
        yield "request.max_tokens", params.max_tokens
        yield "request.temperature", params.temperature
        yield "request.top_p", params.top_p
        yield "response.model", self.model_name
        yield "response.finish_reasons", [sample.finish_reason or "error" for sample in samples]
        yield "usage.prompt_tokens", len(request.prompt.token_ids)
        yield "usage.completion_tokens", sum(len(sample.token_ids) for sample in samples)
        yield "latency.time_in_queue", times.time_in_queue
        yield "latency.e2e", end - times.arrival_time
        if times.first_token_time is not None:
            yield "latency.time_to_first_token", times.first_token_time - times.arrival_time
            yield "latency.time_in_model_decode", end - times.first_token_time


def _exporter(endpoint: str) -> Any:
    """HTTP for a URL with a path or if OpenTelemetry's own variable asks for it, and else gRPC."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        valid = url.scheme in ("grpc", "http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            f"otlp_traces_endpoint={endpoint!r} must be like grpc://HOST:4317 or "
            "http://HOST:4318/v1/traces"
        )
    asked = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") == "http/protobuf"
    if url.scheme != "grpc" and (asked or url.path.strip("/")):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        url = url if url.path.strip("/") else url._replace(path="/v1/traces")
        return over_http.OTLPSpanExporter(url.geturl(), timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(url.netloc, url.scheme != "https", timeout=_EXPORT_SECONDS)
