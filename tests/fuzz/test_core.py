"""Whatever a client sends, a core answers it or refuses it, and goes on serving the others."""

import contextlib
import itertools

import msgspec
import numpy as np
import pytest

from hotloop import EngineArgs, ProtocolError
from hotloop.core.engine import EngineCore
from hotloop.core.probation import Probation
from hotloop.protocol import extend, media
from hotloop.protocol.args import checked
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.messages import Call, ClientMessage, CoreMessage, NewRequest, Reply, Submit
from hotloop.protocol.params import TokenParams
from hotloop.protocol.pooling import Pool
from tests.fuzz import wire
from tests.fuzz.subjects import SMALL, SUBJECTS
from tests.speech.support import HEADER

LIVE = {"enable_lora": True, "enable_sleep_mode": True, "scheduling_policy": "priority"}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
EXPERTS = {"enable_expert_parallel": True, "enable_eplb": True}
ENGINES = {
    "llama": ("llama", LIVE),
    "speculating": ("mistral", NGRAM),
    "bert": ("bert", {}),
    "images": ("qwen2_5_vl", {}),
    "whisper": ("whisper", {}),
}


class Loop:
    """What the engine process does with frames, but for the socket."""

    def __init__(self, model, arguments):
        args = EngineArgs(model, **SMALL | {"skip_tokenizer_init": True} | arguments)
        self._args, self._ids = checked(args), itertools.count(1000)
        self._decoder, self._answers = Decoder(ClientMessage), Decoder(CoreMessage)
        self._start()

    def _start(self):
        self.core = EngineCore(self._args, lambda text: None)
        self._probation = Probation(self.core, lambda notice: None)
        self.replies, self.results = [], {}

    @contextlib.contextmanager
    def restarted_on_a_fault(self):
        try:
            yield
        except Exception:
            self.core.shutdown()
            self._start()
            raise

    def send(self, client, frames):
        """The message, or None if it was refused before the core saw it."""
        try:
            message = self._decoder.decode(frames)
        except ProtocolError:
            return None
        if isinstance(message, Call) and extend.refusal(message.operation, b"key"):
            return None
        for request in getattr(message, "requests", ()):  # or a changed item gets no further
            items = [(item, media.digest_of(item)) for item in request.media if item.data.size]
            request.media = [msgspec.structs.replace(item, digest=new) for item, new in items]
        self._probation.handle(client, message)
        self.step()
        return message

    def step(self):
        self._probation.admit()
        self.core.step()
        for client, sent in self.core.take_messages():
            message = self._answers.decode(Encoder().encode(sent))
            self._probation.observe(client, message)
            if isinstance(message, Reply):
                wire.check_error(message.error)
                self.replies += [message.id] if client == b"fuzzer" else []
            for delta in getattr(message, "deltas", ()):
                wire.check_error(delta.finished and delta.finished.error)
                result = self.results.setdefault(client, [])
                result += delta.token_ids
                if delta.finished and delta.finished.pooled is not None:
                    result += delta.finished.pooled.ravel().tolist()

    def begin(self, request):
        self.results = {}
        request = msgspec.structs.replace(request, id=next(self._ids))
        self.send(b"bystander", Encoder().encode(Submit([request])))

    def finish(self):
        """Drop the fuzzer's requests, see that nothing leaks, and return the bystander's result."""
        for _ in range(3):
            self.step()
        self._probation.drop_client(b"fuzzer")
        while self.core.has_work or self._probation.is_active:
            self.step()
        stats = self.core.stats()
        assert (stats.num_free_blocks, stats.num_free_rows) == (stats.num_blocks, 2)
        return self.results.get(b"bystander")


def valid_request(model, params):
    request = NewRequest(1, wire.PROMPT, params, [2])
    if model.pooling:
        request.pooling = Pool(skip=1, token_types=np.zeros_like(wire.PROMPT))
    elif model.media and model.media.token_id is None:
        request.prompt = np.array(HEADER, np.int32)
        request.media = [media.make_item(np.ones(model.media.shape, np.float32))]
    elif model.media:
        request.prompt = np.array([5, *[model.media.token_id] * 2, 6], np.int32)
        item = media.make_item(np.ones((8, 16, 3), np.uint8), (0.1,) * 3, (0.0,) * 3)
        request.media = [msgspec.structs.replace(item, start=1, length=2)]
    return request


@pytest.fixture
def start(campaign, tmp_path):
    with wire.closed_port() as port, contextlib.ExitStack() as stack:

        def started(subject, arguments):
            (tmp_path / "model").mkdir()
            model = str(SUBJECTS[subject](tmp_path / "model").folder)
            loop = Loop(model, arguments)
            stack.callback(lambda: loop.core.shutdown())
            return loop, wire.Messages(campaign.seed, model, tmp_path, port)

        yield started


@pytest.mark.parametrize("engine", ENGINES)
def test_a_request_changes_nothing_for_the_one_beside_it(engine, campaign, start):
    loop, made = start(*ENGINES[engine])
    model = loop.core.config.model
    bystander = valid_request(model, wire.GREEDY)
    loop.begin(bystander)
    assert (expected := loop.finish())
    params = TokenParams(seed=1, max_tokens=3, logprobs=1, logit_bias={3: 1.0}, top_k=5)
    for _ in range(campaign.size(20, 800)):
        valid = valid_request(model, params)
        valid.adapter = made.adapter if engine == "llama" and made.rng.random() < 0.2 else None
        shown, frames = made.request(valid)
        with campaign.trying(shown), loop.restarted_on_a_fault():
            loop.begin(bystander)
            loop.send(b"fuzzer", frames)
            assert loop.finish() == pytest.approx(expected, abs=1e-4)
            campaign.note_refusal(not loop.results.get(b"fuzzer"))
    campaign.check()


@pytest.mark.parametrize(("subject", "arguments"), [("llama", LIVE), ("mixtral", EXPERTS)])
def test_every_call_gets_one_reply_and_can_be_undone(subject, arguments, campaign, start):
    loop, made = start(subject, arguments)
    model = loop.core.config.model
    request = valid_request(model, wire.GREEDY)
    loop.begin(request)
    assert (expected := loop.finish())
    for _ in range(campaign.size(8, 300)):
        script = made.operations()
        with campaign.trying([head for head, _ in script]), loop.restarted_on_a_fault():
            loop.begin(request)
            loop.replies, taken = [], []
            for index, (operation, arrays) in enumerate(script):
                call = {"type": "Call", "id": index, "operation": operation}
                taken += [index] if loop.send(b"fuzzer", wire.frames_of(call, arrays)) else []
            for operation in made.healing(model.folder, script):
                loop.send(b"admin", Encoder().encode(Call(0, operation)))
            loop.finish()
            assert sorted(loop.replies) == taken
            loop.begin(request)
            assert loop.finish() == expected
    campaign.check()
