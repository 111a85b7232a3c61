"""Spans reach real OTLP collectors on loopback, over gRPC and over HTTP."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as wire
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from hotloop import LLM, ConfigError, EngineArgs, EngineDeadError, LLMEngine, SamplingParams
from tests.client.support import core_of, drain, endless
from tests.fleet.support import engine_command
from tests.server.support import CHAT, serving, user

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def spans_in(export):
    return [s for part in export.resource_spans for scope in part.scope_spans for s in scope.spans]


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


@contextlib.contextmanager
def grpc_collector(spans):
    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(spans_in(request))
            return wire.ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        service.add_TraceServiceServicer_to_server(Collector(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


@contextlib.contextmanager
def http_collector(spans):
    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            spans.extend(spans_in(wire.ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


def test_each_request_gives_one_span(tiny_chat):
    spans = []
    with http_collector(spans) as endpoint:
        args = EngineArgs(tiny_chat, multiprocess=False, otlp_traces_endpoint=endpoint)
        with LLMEngine(args) as engine:
            params = SamplingParams(n=2, max_tokens=3, ignore_eos=True, temperature=0.5)
            engine.add_request("a", {"prompt_token_ids": [5, 6]}, params, trace_headers=HEADERS)
            drain(engine)
            engine.add_request("b", "hello", endless(), trace_headers={"traceparent": "nonsense"})
            engine.abort_request("b")

    finished, aborted = spans
    assert (finished.trace_id.hex(), finished.parent_span_id.hex()) == (TRACE, PARENT)
    facts = attributes(finished)
    assert (facts["gen_ai.request.id"], facts["gen_ai.request.temperature"]) == ("a", 0.5)
    assert (facts["gen_ai.usage.prompt_tokens"], facts["gen_ai.usage.completion_tokens"]) == (2, 6)
    seconds = (finished.end_time_unix_nano - finished.start_time_unix_nano) / 1e9
    assert facts["gen_ai.latency.e2e"] == pytest.approx(seconds, abs=1e-5)
    assert 0 < facts["gen_ai.latency.time_to_first_token"] < seconds
    assert not aborted.parent_span_id
    assert attributes(aborted)["gen_ai.response.finish_reasons"].values[0].string_value == "abort"


def test_requests_that_die_with_the_engine_give_one_failed_span_each(tiny_chat):
    spans = []
    with http_collector(spans) as endpoint:
        options = {"max_restarts": 0, "served_model_name": "nice", "device": "cpu"}
        with LLMEngine(EngineArgs(tiny_chat, otlp_traces_endpoint=endpoint, **options)) as engine:
            core_of(engine).suspend()
            for name in "ab":
                engine.add_request(name, "hello", SamplingParams(n=2))
            core_of(engine).kill()
            with pytest.raises(EngineDeadError):
                drain(engine)
            engine.abort_request("a")

    assert [attributes(span)["gen_ai.request.id"] for span in spans] == ["a", "b"]
    for span in spans:
        assert span.status.code == span.status.STATUS_CODE_ERROR
        assert attributes(span)["gen_ai.response.model"] == "nice"


def test_the_server_continues_a_callers_trace(tiny_chat, tmp_path):
    spans = []
    with (
        grpc_collector(spans) as endpoint,
        serving(tmp_path, tiny_chat, "--otlp-traces-endpoint", endpoint) as server,
    ):
        body = {"messages": user("hello"), "max_tokens": 4}
        reply = server.http.post(CHAT, json=body, headers=HEADERS).json()
        server.process.terminate()
        assert server.process.wait(60) == 0

    (span,) = spans
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert attributes(span)["gen_ai.request.id"] == reply["id"]
    assert attributes(span)["gen_ai.usage.prompt_tokens"] == reply["usage"]["prompt_tokens"]


@pytest.mark.slow
def test_an_attached_server_traces_under_the_name_that_it_serves(tiny_chat, tmp_path):
    spans, bind = [], ("--bind", f"ipc://{tmp_path}/e")
    with (
        grpc_collector(spans) as endpoint,
        engine_command(tiny_chat, *bind, "--otlp-traces-endpoint", endpoint) as (_, address),
        serving(tmp_path, None, "--connect", address, "--served-model-name", "nice") as server,
    ):
        assert server.ok(CHAT, messages=user("hello"), max_tokens=1)["model"] == "nice"
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert [attributes(span)["gen_ai.response.model"] for span in spans] == ["nice"]


@pytest.mark.parametrize("endpoint", ["", "ftp://127.0.0.1", "127.0.0.1:port"])
def test_an_endpoint_that_is_no_address_is_refused(tiny_chat, endpoint):
    with pytest.raises(ConfigError, match="otlp_traces_endpoint"):
        LLM(tiny_chat, multiprocess=False, otlp_traces_endpoint=endpoint)
