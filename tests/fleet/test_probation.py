"""Suspect requests entering a core one at a time."""

import numpy as np

from hotloop.core.probation import Probation
from hotloop.protocol.messages import Abort, NewRequest, Retry, Submit
from hotloop.protocol.params import TokenParams
from tests.core.support import Harness


def request(number):
    params = TokenParams(seed=0, max_tokens=20, ignore_eos=True)
    return NewRequest(number, np.ones(3, np.int32), params)


def test_aborts_and_departures_move_the_line_on_and_never_run_what_they_removed():
    core, tickets = Harness().core, []
    probation = Probation(core, lambda trial: tickets.append(trial.ticket))
    for ticket, (client, number) in enumerate([(b"a", 1), (b"b", 1), (b"a", 2), (b"a", 3)]):
        probation.handle(client, Retry(request(number), ticket))
    probation.handle(b"c", Submit([request(1)]))
    probation.admit()
    assert list(core.scheduler.requests) == [(b"a", 1)]

    probation.handle(b"a", Abort([1, 2]))
    probation.admit()
    assert list(core.scheduler.requests) == [(b"b", 1)]

    probation.drop_client(b"b")
    served = {}
    while core.has_work or probation.is_active:
        probation.admit()
        core.step()
        for client, message in core.take_messages():
            probation.observe(client, message)
            for delta in message.deltas:
                served[client, delta.id] = served.get((client, delta.id), 0) + len(delta.token_ids)
    assert list(served.items()) == [((b"a", 3), 20), ((b"c", 1), 20)]
    assert tickets == [0, None, 1, None, 3, None]


def test_an_id_that_is_in_the_line_twice_is_refused_as_at_any_other_time():
    core = Harness().core
    probation = Probation(core, lambda trial: None)
    probation.handle(b"a", Retry(request(1), 0))
    probation.handle(b"a", Submit([request(2), request(2)]))
    probation.admit()
    ((_, message),) = core.take_messages()
    assert [(delta.id, delta.finished.error.field) for delta in message.deltas] == [(2, "id")]
    assert list(core.scheduler.requests) == [(b"a", 1)]
