"""Over real sockets: no message stops a supervisor or its core, and every order is answered."""

import contextlib

import msgspec
import zmq

from hotloop import LLM, EngineArgs
from hotloop.client.supervisor import Supervisor
from hotloop.protocol import live
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.messages import PROTOCOL_VERSION, Call, GetStats, Hello, NewRequest, Reply
from hotloop.protocol.supervision import Answers, Order, Refresh, Relayed, ToClient, ToSupervisor
from tests.engine.support import generate
from tests.fuzz import wire
from tests.fuzz.subjects import SMALL, SUBJECTS

# Not Order, whose operations are drawn with the rest of a script.
OTHERS = [x for x in msgspec.inspect.type_info(ToSupervisor).types if x.cls is not Order]
FENCE = 10**6 + 1


class Line:
    def __init__(self, socket, address):
        self._socket, self._decoder = socket, Decoder(ToClient | Relayed)
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.connect(address)
        self.send(Hello(PROTOCOL_VERSION))

    def send(self, message):
        is_frames = isinstance(message, list)
        self._socket.send_multipart(message if is_frames else Encoder().encode(message))

    def ask(self, message):
        """Everything that arrives up to the reply."""
        self.send(message)
        heard = []
        while not (heard and isinstance(heard[-1], Reply) and heard[-1].id == message.id):
            heard.append(self._decoder.decode(self._socket.recv_multipart()))
        return heard


def send_script(made, desk, model):
    script, ordered = made.operations(), []
    yield [head for head, _ in script]
    for index, (operation, arrays) in enumerate(script):
        frames = wire.frames_of({"type": "Order", "id": index, "operation": operation}, arrays)
        desk.send(frames)
        with contextlib.suppress(ValueError):
            ordered.append(Decoder(Order).decode(frames).id)
    for operation in made.healing(model, script):
        desk.send(Order(-1, operation))
    # A pause that waits is answered after the call that ends it, so that cannot be the fence.
    heard = desk.ask(Order(FENCE, live.Resume()))
    answers = [each for each in heard if isinstance(each, Answers)]
    assert sorted(each.id for each in answers if 0 <= each.id < FENCE) == ordered
    for each in answers:
        for reply in each.replies.values():
            wire.check_error(reply.error)


def send_others(made, desk, core):
    mutator, rng = made.mutator, made.rng
    head = mutator.draw(rng.choice(OTHERS))
    shown, request = made.request(NewRequest(1, wire.PROMPT, wire.GREEDY))
    (changed,) = wire.frames_of(mutator.mutate(head)[0], [])
    hello = Encoder().encode(Hello(PROTOCOL_VERSION))
    yield head, changed, shown, request
    for frames in (wire.frames_of(head, request), [changed], [mutator.damage(changed)], request):
        desk.send(frames)
    for frames in (hello, request):
        desk.send([*Encoder().encode(Relayed(0, 0)), *frames])
    for frames in (request, [changed], [mutator.damage(request[0])] * rng.randint(1, 3)):
        core.send(frames)
    desk.ask(Refresh(FENCE))
    core.ask(Call(FENCE, GetStats()))


def test_messages_of_every_kind(campaign, tmp_path):
    model = str(SUBJECTS["llama"](tmp_path / "model").folder)
    arguments = {"multiprocess": True, "enable_lora": True, "enable_sleep_mode": True}
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        port = enter(wire.closed_port())
        args = EngineArgs(model, skip_tokenizer_init=True, **SMALL | arguments)
        supervisor = enter(Supervisor(args))
        llm = enter(LLM.connect(supervisor.address))
        (replica,), context = supervisor._replicas, enter(zmq.Context())
        desk, core = (
            Line(enter(context.socket(zmq.DEALER)), x.address) for x in (supervisor, replica)
        )
        made = wire.Messages(campaign.seed, model, tmp_path, port)
        expected = generate(llm, [[5, 6]], 3)[0].outputs[0].token_ids
        for index in range(campaign.size(16, 600)):
            sending = send_others(made, desk, core) if index % 4 else send_script(made, desk, model)
            with campaign.trying(next(sending)):
                next(sending, None)
            supervisor.check_alive()
            assert not replica.status.restarts, replica.status.crash
        assert generate(llm, [[5, 6]], 3)[0].outputs[0].token_ids == expected
    campaign.check()
