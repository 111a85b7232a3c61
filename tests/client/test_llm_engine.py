"""`LLMEngine`, and bad input arriving while another request runs."""

import contextlib
import math
import random

import numpy as np
import pytest
import zmq

from hotloop import (
    EngineArgs,
    InvalidRequestError,
    LLMEngine,
    RequestFailedError,
    RequestOutputKind,
    SamplingParams,
)
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.messages import PROTOCOL_VERSION, CoreMessage, Failure, Hello
from tests.client.support import CONTEXT, assert_idle, drain, greedy, supervisor_of
from tests.support.checkpoints import EOS, VOCAB

FINAL = {"output_kind": RequestOutputKind.FINAL_ONLY}


@pytest.fixture(scope="module")
def engine(tiny_chat):
    with LLMEngine.from_engine_args(EngineArgs(tiny_chat, device="cpu")) as engine:
        yield engine


def complete(engine, prompt, params, **options):
    engine.add_request("only", prompt, params, **options)
    return drain(engine)[-1]


@pytest.fixture
def survives(engine):
    """Around a block: a concurrent request is unchanged, a later one works, and nothing leaks."""

    @contextlib.contextmanager
    def check():
        params = greedy(24, **FINAL)
        expected = complete(engine, "hello", params).outputs
        outputs = {}
        engine.add_request("bystander", "hello", params)
        yield outputs
        outputs.update({output.request_id: output for output in drain(engine)})
        assert outputs["bystander"].outputs == expected
        assert complete(engine, "hello", params).outputs == expected
        assert_idle(engine.get_stats(), engine.config)

    return check


@contextlib.contextmanager
def second_socket(engine, target):
    supervisor = supervisor_of(engine)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.connect((supervisor._replicas[0] if target == "core" else supervisor).address)
        yield socket


@pytest.mark.parametrize("token", [-1, VOCAB])
@pytest.mark.parametrize(
    "field", ["prompt_token_ids", "stop_token_ids", "allowed_token_ids", "logit_bias"]
)
def test_a_bad_token_id_in_any_field_is_refused_by_name(engine, survives, field, token):
    prompt, params = [5, 6], greedy()
    if field == "prompt_token_ids":
        prompt.append(token)
    else:
        setattr(params, field, {token: 1.0} if field == "logit_bias" else [token])
    with survives(), pytest.raises(InvalidRequestError, match=f"^{field}: .*{token}"):
        engine.add_request("bad", {"prompt_token_ids": prompt}, params)


@pytest.mark.parametrize("field", ["stop_token_ids", "allowed_token_ids"])
def test_an_array_of_ids_needs_one_dimension(field):
    with pytest.raises(InvalidRequestError, match=f"^{field}: must be a list of token ids"):
        SamplingParams(**{field: np.array(3)})


@pytest.mark.parametrize("prompt", ["", [], {"prompt_token_ids": []}, {}])
def test_an_empty_prompt_is_refused(engine, survives, prompt):
    with survives(), pytest.raises(InvalidRequestError, match=r"^prompt: is empty"):
        engine.add_request("bad", prompt, greedy())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("seed", 2**64),
        ("n", 10**9),
        ("temperature", math.nan),
        ("top_p", math.inf),
        ("presence_penalty", -math.inf),
        ("logit_bias", {5: math.nan}),
    ],
)
def test_an_absurd_number_is_refused_by_name_even_if_assigned_later(engine, survives, field, value):
    with pytest.raises(InvalidRequestError, match=f"^{field}: "):
        SamplingParams(**{field: value})
    params = SamplingParams()
    setattr(params, field, value)
    with survives(), pytest.raises(InvalidRequestError, match=f"^{field}: "):
        engine.add_request("bad", "hello", params)


def test_the_extreme_seeds_work(engine):
    for seed in (-(2**63), 2**64 - 1):
        output = complete(engine, "hello", SamplingParams(seed=seed, n=2, ignore_eos=True))
        assert output.outputs[0].token_ids != output.outputs[1].token_ids


def test_a_prompt_must_leave_room_for_one_token(engine, survives):
    with survives() as outputs:
        engine.add_request("fits", [5] * (CONTEXT - 1), greedy(100))
        for length in (CONTEXT, CONTEXT + 1):
            with pytest.raises(InvalidRequestError, match=f"has {length} tokens.* of {CONTEXT} "):
                engine.add_request("bad", [5] * length, greedy(1))
    (completion,) = outputs["fits"].outputs
    assert (len(completion.token_ids), completion.finish_reason) == (1, "length")


def test_requests_that_share_or_reuse_an_id_are_independent(engine):
    expected = {p: complete(engine, p, greedy(**FINAL)).outputs for p in ("red", "blue")}
    assert expected["red"] != expected["blue"]
    engine.add_request("same", "hello", greedy(400))
    engine.step()
    engine.abort_request("same")
    for prompt in expected:
        engine.add_request("same", prompt, greedy(**FINAL))
    assert engine.get_num_unfinished_requests() == 2
    outputs = drain(engine)
    assert [output.request_id for output in outputs] == ["same"] * 2
    assert {output.prompt: output.outputs for output in outputs} == expected


def test_an_aborted_request_gives_no_more_outputs(engine, survives):
    with survives() as outputs:
        for name in ("a", "b"):
            engine.add_request(name, "red", greedy(400, n=3))
        engine.get_stats()
        engine.abort_request(["a", "b", "unknown"])
        assert engine.get_num_unfinished_requests() == 1
    assert outputs.keys() == {"bystander"}
    assert engine.step() == []


def test_a_request_that_fails_while_running_ends_with_its_error(engine, survives):
    with survives() as outputs:
        engine.add_request("masked", "red", SamplingParams(allowed_token_ids=[EOS], min_tokens=1))
    assert outputs["masked"].finished
    assert isinstance(outputs["masked"].error, RequestFailedError)


def test_changing_params_or_prompt_after_adding_a_request_does_not_affect_it(engine):
    prompt, params = [5, 6], greedy(4, allowed_token_ids=[7])
    engine.add_request("a", prompt, params)
    params.allowed_token_ids[0], params.output_kind = 8, RequestOutputKind.DELTA
    prompt.append(9)
    output = drain(engine)[-1]
    assert (output.prompt_token_ids, output.outputs[0].token_ids) == ([5, 6], [7] * 4)


def test_arrival_time_and_trace_headers_come_back_in_the_metrics(engine):
    headers = {"traceparent": "00-abc-def-01"}
    metrics = complete(engine, "red", greedy(), arrival_time=12.5, trace_headers=headers).metrics
    assert (metrics.arrival_time, metrics.trace_headers) == (12.5, headers)
    assert engine.get_supported_tasks() == ("generate",)


def test_tokenization_kwargs_are_honoured(engine):
    def ids(prompt, **kwargs):
        return complete(engine, prompt, greedy(1), tokenization_kwargs=kwargs).prompt_token_ids

    text = "hello red green blue"
    whole = engine.get_tokenizer().encode(text)
    assert ids(text, add_special_tokens=False) == whole[1:]
    for prompt in (text, whole):
        assert ids(prompt, truncation=True, max_length=3) == whole[:3]
        assert ids(prompt, truncate_prompt_tokens=2) == whole[-2:]
    assert len(ids(text * 200, truncate_prompt_tokens=-1)) == CONTEXT - 1


@pytest.mark.parametrize("frames_sent", range(4))
def test_ctrl_c_between_the_frames_of_a_message_harms_nobody(
    engine, survives, monkeypatch, frames_sent
):
    def interrupted(socket, frames):
        for index, frame in enumerate(frames[:frames_sent], start=1):
            socket.send(frame, zmq.SNDMORE if index < len(frames) else 0)
        monkeypatch.undo()
        raise KeyboardInterrupt

    with survives() as outputs, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(zmq.Socket, "send_multipart", interrupted)
        engine.add_request("cut", "red", greedy(400, n=2))  # three frames
    assert outputs.keys() == {"bystander"}


@pytest.mark.parametrize("target", ["core", "supervisor"])
def test_a_client_of_another_protocol_version_is_refused(engine, survives, target):
    with survives(), second_socket(engine, target) as socket:
        socket.send_multipart(Encoder().encode(Hello(PROTOCOL_VERSION + 1)))
        answer = Decoder(CoreMessage).decode(socket.recv_multipart())
    assert isinstance(answer, Failure)
    assert f"version {PROTOCOL_VERSION + 1}" in answer.error.message


@pytest.mark.parametrize("target", ["core", "supervisor"])
def test_garbage_on_the_socket_does_not_stop_the_engine(engine, survives, target):
    rng = random.Random(0)
    garbage = [[rng.randbytes(rng.randint(0, 64)) for _ in range(i % 3 + 1)] for i in range(200)]
    garbage += [Encoder().encode(each) for each in ({"type": "Submit", "requests": [1]}, {}, [])]
    with survives(), second_socket(engine, target) as socket:
        for frames in garbage:
            socket.send_multipart(frames)
        answers = [Decoder(CoreMessage).decode(socket.recv_multipart()) for _ in garbage]
    assert {answer.error.kind for answer in answers} == {"ProtocolError"}
