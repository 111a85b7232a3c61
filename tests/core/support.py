"""A model of the device that notices every misuse of its memory, and a core that runs on it."""

import functools
import itertools
import random
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np

from hotloop import EngineArgs
from hotloop.core import startup
from hotloop.core.engine import EngineCore
from hotloop.protocol.config import DeviceInfo, DrafterInfo, KVGroup, MemoryReport, ModelInfo
from hotloop.protocol.messages import (
    Abort,
    Call,
    NewRequest,
    Outputs,
    ResetPrefixCache,
    Submit,
    TokenLogprobs,
)
from hotloop.protocol.params import TokenParams
from hotloop.protocol.plan import NO_TOKEN, REJECTED, StepResult

VOCAB = 50
SALTS = (None, "a", "b")
"""A request's salt is `SALTS[seed % 3]`, which is how the device knows it."""
FAILING_SEED = 999
"""Nothing can be sampled for this seed at positions divisible by five."""


def digests(tokens):
    """One number for each prefix, which stands for the KV of that prefix's last token."""
    return _digests(tuple(tokens))


@functools.lru_cache(1024)  # a step asks for each row's three times, and the reference again
def _digests(tokens):
    digest = 0
    return [digest := hash((digest, token)) for token in tokens]


def next_token(tokens, seed):
    if seed == FAILING_SEED and len(tokens) % 5 == 0:
        return NO_TOKEN
    return hash((digests(tokens)[-1], seed)) % VOCAB


def score(tokens, position):
    return TokenLogprobs(-float(digests(tokens[: position + 1])[-1] % 1000), 1, [], [])


class FakeDevice:
    """An executor. Each KV slot records whose prefix it holds, and every read is checked."""

    def __init__(
        self, kind="cpu", total=2**30, memory=None, max_positions=256, accuracy=0.7, windows=()
    ):
        self.info = DeviceInfo(kind, "a fake device", total)
        self.memory = memory or MemoryReport(weights=0, working=0, available=total, block=1)
        self.model = ModelInfo(
            "fake", "", {}, VOCAB, len(windows) or 4, max_positions, windows=windows
        )
        self.accuracy, self._luck = accuracy, random.Random(0)
        """Of its drafts."""
        self.weights = 0
        """Changing this makes all KV computed so far invalid."""
        self.rows, self.slots, self.tables = {}, {}, defaultdict(dict)

    def inspect(self, args, report):
        drafter = args.speculative_config and DrafterInfo(args.speculative_config.method)
        return msgspec.structs.replace(self.model, drafter=drafter), self.info

    def load(self, config, report):
        return self.memory

    def start(self, config, report):
        self.config = config

    def shutdown(self):
        pass

    def forward(self, plan):
        self.plan = plan
        assert len(set(plan.rows)) == len(plan.rows)
        assert min(plan.counts) > 0 and sum(plan.counts) <= self.config.max_num_batched_tokens
        self._update(plan)
        writes, firsts = [], {}
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            state = self.rows[row]
            assert start == state.computed or (self.config.speculation and start > state.computed)
            firsts[row] = state.computed
            state.computed += count
            assert state.computed <= len(state.tokens)
            writes += self._contents(row, firsts[row])
        assert len(dict(writes)) == len(writes), "two rows write one slot"
        self.slots.update(writes)
        for row in plan.rows:
            for slot, expected in self._contents(row, firsts[row], reading=True):
                assert self.slots.get(slot) == expected, f"row {row} reads the wrong KV in {slot}"

    def sample(self, masks):
        plan, result = self.plan, StepResult([])
        for request in plan.prompt_scores:
            state, first = self.rows[request.row], plan.starts[plan.rows.index(request.row)]
            positions = range(request.start, request.start + request.count)
            assert first <= positions[0] - 1 and positions[-1] - 1 < state.computed
            result.prompt_logprobs.append([score(state.tokens, p) for p in positions])
        for entry, draws in Counter(plan.sampled).items():
            result.tokens += self._draw(self.rows[plan.rows[entry]], draws)
        result.drafts = [self._propose(plan.rows[entry]) for entry in plan.proposing]
        return SimpleNamespace(result=lambda: result)

    def _draw(self, state, draws):
        assert (
            state.computed - (draws - 1) == state.known
            and state.computed < self.config.max_model_len
        )
        drafts, drawn = state.tokens[state.known : state.computed], []
        del state.tokens[state.known :]
        for draft in [*drafts, None]:
            token = next_token(state.tokens, state.seed)
            if drawn and token == NO_TOKEN:
                break
            drawn.append(token)
            state.tokens.append(max(token, 0))
            if token != draft:
                break
        state.drew = True
        state.known, state.computed = len(state.tokens), len(state.tokens) - 1
        return drawn + [REJECTED] * (draws - len(drawn))

    def _propose(self, row):
        """Like a drafter with a KV cache, it writes in the blocks ahead of the row's tokens."""
        state, size = self.rows[row], self.config.block_size
        for _ in range(self.plan.depth):
            index, offset = divmod(len(state.tokens) - 1, size)
            self.slots[self.tables[row][0, index], offset] = "a draft"
            wrong = self._luck.random() >= self.accuracy
            state.tokens.append((next_token(state.tokens, state.seed) + wrong) % VOCAB)
        assert len(state.tokens) <= self.config.max_model_len
        return state.tokens[state.known :]

    def _update(self, plan):
        assert len({join.row for join in plan.joins} & set(plan.rows)) == len(plan.joins)
        for join in plan.joins:
            assert 0 <= join.row < self.config.max_num_seqs
            self.rows[join.row] = SimpleNamespace(
                tokens=join.tokens.tolist(),
                computed=join.computed,
                seed=join.params.seed,
                drew=False,
            )
            self.rows[join.row].known = len(join.tokens)
            self.tables.pop(join.row, None)
        for feed in plan.feeds:
            state = self.rows[feed.row]
            assert feed.start == state.computed
            assert feed.tokens == state.tokens[feed.start :][: len(feed.tokens)]
        fed = {feed.row: len(feed.tokens) for feed in plan.feeds}
        for row, count in zip(plan.rows, plan.counts, strict=True):
            if self.config.parallel.stages and self.rows[row].drew:
                assert fed[row] == count, "the first stage does not know this row's tokens"
        cells = []
        for write in plan.block_writes:
            for index, block in enumerate(write.blocks, write.start):
                assert 0 <= block < self.config.num_blocks
                self.tables[write.row][write.group, index] = block
                cells.append((write.row, write.group, index))
        assert len(set(cells)) == len(cells)

    def _contents(self, row, start, reading=False):
        """The slots that a row's tokens from `start` on write, or else read."""
        state, table, contents = self.rows[row], self.tables[row], []
        prefixes, salt = digests(state.tokens[: state.computed]), SALTS[state.seed % 3]
        for number, group in enumerate(self.config.kv_groups):
            oldest = max(start - group.window + 1, 0) if group.window else 0
            size, origin = group.block_size, (number, self.weights, salt)
            contents += [
                ((table[number, at // size], at % size), (origin, prefixes[at]))
                for at in range(oldest if reading else start, state.computed)
            ]
        return contents


class Harness:
    """Plays the clients of a real `EngineCore`."""

    def __init__(self, device=None, second_block_size=None, **arguments):
        resolve = startup.resolve_config

        def resolve_groups(*given):
            config = resolve(*given)
            extra = (KVGroup("full", (1,), second_block_size),) if second_block_size else ()
            return msgspec.structs.replace(config, kv_groups=config.kv_groups + extra)

        self.device, self.reports = device or FakeDevice(), []
        with mock.patch.object(startup, "resolve_config", resolve_groups):
            args = EngineArgs(".", **{"block_size": 4} | arguments)
            self.core = EngineCore(args, self.reports.append, self.device)
        self.config = self.core.config
        self.deltas, self.finished, self.replies = defaultdict(list), [], []
        self._ids = defaultdict(itertools.count)

    def submit(self, prompt, seed=0, priority=0, arrival_time=0.0, client=b"", **params):
        request = NewRequest(
            next(self._ids[client]),
            np.array(prompt, dtype=np.int32),
            TokenParams(seed=seed, **params),
            priority=priority,
            arrival_time=arrival_time,
            cache_salt=SALTS[seed % 3],
        )
        self.core.handle(client, Submit([request]))
        return client, request.id

    def abort(self, key):
        self.core.handle(key[0], Abort([key[1]]))

    def reset(self, running=False):
        self.core.handle(b"", Call(0, ResetPrefixCache(running)))
        self._collect()
        done = self.replies.pop().result
        self.device.weights += done
        return done

    def step(self, count=1):
        for _ in range(count):
            self.core.step()
        self._collect()

    def drain(self):
        for _ in range(5000):
            self.step()
            if not self.core.has_work:
                stats = self.core.stats()
                assert stats.num_free_blocks == stats.num_blocks
                assert stats.num_free_rows == self.config.max_num_seqs
                assert (stats.num_running, stats.num_waiting) == (0, 0)
                return
        raise AssertionError("the requests never end")

    def cached_tokens(self, prompt, **options):
        """Run a prompt alone for one token, and return how much of it came from the cache."""
        key = self.submit(prompt, max_tokens=1, **options)
        self.drain()
        return self.deltas[key][0].started.num_cached_tokens

    def tokens(self, key):
        return [token for delta in self.deltas[key] for token in delta.token_ids]

    def _collect(self):
        for client, message in self.core.take_messages():
            if not isinstance(message, Outputs):
                self.replies.append(message)
                continue
            for delta in message.deltas:
                assert (client, delta.id) not in self.finished
                self.deltas[client, delta.id].append(delta)
                if delta.finished:
                    self.finished.append((client, delta.id))
