"""The votes' races, with threads for cores and random arrivals of work and of holds."""

import queue
import random
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotloop.core.lockstep import Lockstep, Meeting, Stance
from hotloop.protocol.plan import Pace


class Core(threading.Thread):
    """As the busy loop, it blocks until an order or a vote comes."""

    def __init__(self, seed):
        super().__init__(daemon=True)
        self.lockstep, self.random = Lockstep(), random.Random(seed)
        self.orders, (self.bell, self.ringer) = queue.SimpleQueue(), socket.socketpair()
        self.held, self.work, self.steps, self.turns, self.is_open = False, 0, [], 0, True

    def tell(self, order):
        self.orders.put((order, done := threading.Event()))
        self.ringer.send(b"!")
        return done

    @property
    def stance(self):
        return Stance(held=self.held, busy=self.work > 0)

    def run(self):
        with self.bell, self.ringer:
            while self.is_open:
                wait = 0 if self.lockstep.is_due(self.stance) else None
                if self.bell in select.select([self.bell, *self.lockstep.peers], [], [], wait)[0]:
                    self.bell.recv(1)
                    order, done = self.orders.get()
                    order(self)
                    done.set()
                self.step()
        self.lockstep.leave()

    def step(self):
        self.turns += 1
        if self.random.random() < 0.1:
            time.sleep(self.random.random() / 2000)
        if self.lockstep.is_due(stance := self.stance):
            own = min(self.work, self.random.randint(1, 9)) * self.lockstep.is_going
            outcome = self.lockstep.vote(stance, Pace(own))
            if outcome and outcome[1].tokens:
                self.work -= own
                self.steps.append((outcome[1].tokens, own))

    def hold(self):
        self.held = True
        if self.lockstep.is_going:
            self.step()


@pytest.fixture
def cores(request, tmp_path_factory):
    seed, count = request.param
    folder, cores = tmp_path_factory.mktemp("m"), [Core(seed * 10 + i) for i in range(count)]
    meetings = [Meeting(folder, index, count) for index in range(count)]
    with ThreadPoolExecutor(count) as pool:
        found = list(pool.map(Meeting.peers, meetings))
    for core, meeting, peers in zip(cores, meetings, found, strict=True):
        with meeting:
            core.lockstep.join(peers)
        core.start()
    yield cores
    for core in filter(Core.is_alive, cores):
        core.tell(lambda core: setattr(core, "is_open", False))
        core.join(10)


def everywhere(cores, order, rng):
    """As a control call, it reaches the cores at different moments."""
    events = []
    for core in rng.sample(cores, len(cores)):
        events.append(core.tell(order))
        time.sleep(rng.random() / 2000)
    assert all(event.wait(20) for event in events)


def come_to_rest(cores):
    for _ in range(400):
        before = [core.turns for core in cores]
        time.sleep(0.05)
        is_done = not any(core.work or core.lockstep.is_going for core in cores)
        if is_done and before == [core.turns for core in cores]:
            return True
    return False


@pytest.mark.parametrize("cores", [(0, 1), (1, 2), (2, 2), (3, 3), (4, 5)], indirect=True)
def test_all_take_the_same_steps_and_then_rest_whatever_the_timing(cores):
    rng, given = random.Random(len(cores)), 0
    for _ in range(120):
        if rng.random() < 0.2:
            everywhere(cores, Core.hold, rng)
            steps, barrier = [len(core.steps) for core in cores], threading.Barrier(len(cores))
            # Like joining a trainer's group, this call returns only once every core is in it.
            everywhere(cores, lambda core, barrier=barrier: barrier.wait(20), rng)
            assert steps == [len(core.steps) for core in cores]
            for core in rng.sample(cores, len(cores)):
                core.tell(lambda core: setattr(core, "held", False))
        else:
            given += (tokens := rng.randint(1, 20))
            rng.choice(cores).tell(lambda core, n=tokens: setattr(core, "work", core.work + n))
            time.sleep(rng.random() / 1000)
    everywhere(cores, lambda core: None, rng)
    assert come_to_rest(cores)
    steps = list(zip(*(core.steps for core in cores), strict=True))
    assert all({size for size, _ in step} == {max(own for _, own in step)} for step in steps)
    assert sum(own for step in steps for _, own in step) == given


@pytest.mark.parametrize("cores", [(5, 3)], indirect=True)
def test_the_loss_of_a_core_leaves_the_others_at_rest_and_answering(cores):
    cores[0].tell(lambda core: setattr(core, "work", 10**9))
    cores[1].tell(lambda core: setattr(core, "is_open", False))
    cores[1].join(10)
    everywhere(cores[::2], lambda core: setattr(core, "work", 0), random.Random(0))
    assert come_to_rest(cores) and not any(core.lockstep.is_whole for core in cores)
