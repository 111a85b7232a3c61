"""Messages survive the wire, and nothing else gets through it."""

import random

import msgspec
import numpy as np
import pytest

from hotloop import CheckpointError, InvalidRequestError, ProtocolError
from hotloop.protocol import messages
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.params import TokenParams
from tests.core.support import Harness

PARAMS = TokenParams(seed=2**64 - 1, max_tokens=None, logit_bias={3: -1.5})
PROMPTS = [np.arange(5, dtype=np.int32), np.arange(20, dtype=np.int32)[::-3]]
SUBMIT = messages.Submit([messages.NewRequest(i, p, PARAMS) for i, p in enumerate(PROMPTS)])


def round_trip(message, kind):
    return Decoder(kind).decode(Encoder().encode(message))


def test_arrays_travel_as_raw_frames():
    assert Encoder().encode(SUBMIT)[1:] == [prompt.tobytes() for prompt in PROMPTS]
    requests = round_trip(SUBMIT, messages.ClientMessage).requests
    assert [r.prompt.tolist() for r in requests] == [prompt.tolist() for prompt in PROMPTS]
    assert requests[1].params == PARAMS


def test_what_the_core_sends_arrives_equal():
    core = Harness().core
    logprobs = [messages.TokenLogprobs(-0.5, 1, [4, 5], [-0.5, -np.inf])]
    started, finished = messages.Started(16, 0.25, logprobs), messages.Finished("stop", 0)
    for message in (
        messages.Ready(1, core.config),
        messages.Outputs([messages.Delta(1, [4], logprobs, started, finished)]),
        *(messages.Reply(0, result) for result in (core.stats(), False, "trace.json", None)),
    ):
        assert round_trip(message, messages.CoreMessage) == message


@pytest.mark.parametrize("value", [object(), np.array([None]), np.zeros(2, np.complex64)])
def test_objects_are_never_sent(value):
    with pytest.raises(TypeError, match="cannot send"):
        Encoder().encode([value])


@pytest.mark.parametrize(
    "array", [["|O", [1], 1], ["<i4", [3], 1], ["<i4", [2], 0], ["<i4", [2], 2], "text", {(): 1}]
)
def test_a_wrong_description_of_an_array_is_refused(array):
    head = {"type": "Submit", "requests": [{"id": 0, "prompt": array, "params": {}}]}
    with pytest.raises(ProtocolError):
        Decoder(messages.ClientMessage).decode([msgspec.msgpack.encode(head), bytes(8)])


def test_a_damaged_message_raises_nothing_but_protocol_errors():
    rng, decoder, refused = random.Random(0), Decoder(messages.ClientMessage), 0
    for _ in range(3000):
        head, *arrays = map(bytearray, Encoder().encode(SUBMIT))
        head[rng.randrange(len(head))] = rng.randrange(256)
        try:
            decoder.decode([head, *arrays][: rng.choice([0, 2, 3, 3, 3])])
        except ProtocolError:
            refused += 1
    assert refused > 1500


@pytest.mark.parametrize(
    "error", [InvalidRequestError("top_p", "is 2"), CheckpointError("gone"), OSError("full")]
)
def test_an_error_keeps_its_type_and_text(error):
    rebuilt = round_trip(ErrorInfo.of(error), ErrorInfo).to_exception()
    assert (type(rebuilt), str(rebuilt)) == (type(error), str(error))
