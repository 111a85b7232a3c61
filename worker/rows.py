"""Each running request's row of the device state: its layout, and what a joining request writes."""

import math

import numpy as np

from hotloop.kernels import row_state as col
from hotloop.kernels.row_state import RowState
from hotloop.protocol import validate
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.params import GREEDY_BELOW, TokenParams
from hotloop.protocol.plan import Join, Masks, StepPlan, token_bits
from hotloop.worker.tables import Tables

_MOST_RULES = validate.MAX_LOGIT_BIASES + validate.MAX_STOP_TOKENS + validate.MAX_BAD_WORDS
_FOREVER = 2**31 - 1


def row_shapes(config: EngineConfig) -> dict[str, tuple[int, ...]]:
    def stride(width: float) -> int:
        return math.ceil(width / 16) * 16

    rows = config.max_num_seqs + 1
    blocks = max(max(config.max_model_len, x.keys) / x.block_size for x in config.kv_groups)
    return {
        "tokens": (rows, stride(config.max_model_len)),
        "computed": (rows,),
        "block_tables": (len(config.kv_groups), rows, stride(blocks)),
        "params": (rows, col.NUM_PARAMS.value),
        "rules": (rows, stride(_MOST_RULES * col.RULE_FIELDS.value)),
        "rule_prefixes": (rows, stride(validate.MAX_BAD_WORD_TOKENS)),
        "allowed": (rows, 1 + config.most_drafts, stride(config.model.vocab_size / 32)),
    }


class Rows:
    def __init__(self, config: EngineConfig, tables: Tables) -> None:
        self._tables = tables
        self._vocab = config.model.vocab_size
        self.state = RowState(*(tables[name] for name in RowState._fields))
        self.logprobs: dict[int, int] = {}
        """How many top logprobs each row wants, for the rows that want any logprobs."""
        self._masked: set[int] = set()
        """The rows whose request has had a mask, and so has HAS_ALLOWED set."""
        self.spare = config.max_num_seqs
        """The row that a padded batch samples for its padding. Nothing reads its tokens."""
        self._join(
            Join(self.spare, np.zeros(1, np.int32), 0, 0, TokenParams(temperature=0), [], [])
        )
        tables.flush()

    def update(self, plan: StepPlan) -> None:
        for join in plan.joins:
            self._join(join)
        for write in plan.block_writes:
            at = (write.group, write.row, write.start)
            self._tables.write(self.state.block_tables, at, write.blocks)
        for feed in plan.feeds:
            self._tables.write(self.state.tokens, (feed.row, feed.start), feed.tokens)
            self._tables.write(self.state.computed, (feed.row,), [feed.start])

    def mask(self, masks: Masks) -> None:
        """Replace some rows' allowed tokens, in stream order and without waiting for the device."""
        state, write = self.state, self._tables.write
        planes = masks.behind or [0] * len(masks.rows)
        for row, plane, bits in zip(masks.rows, planes, masks.bits, strict=True):
            write(state.allowed, (row, plane), bits)
            if row not in self._masked:
                self._masked.add(row)
                write(state.params, (row, col.HAS_ALLOWED.value), [col.MASK_PER_DRAW.value])
        self._tables.flush()

    def _join(self, join: Join) -> None:
        state, write, at, params = self.state, self._tables.write, (join.row,), join.params
        rules, prefixes = _rules(join)
        write(state.tokens, at, join.tokens)
        write(state.computed, at, [join.computed])
        write(state.params, at, self._encode(join, len(rules)))
        if rules:
            write(state.rules, at, np.array(rules, dtype=np.int32))
        if prefixes:
            write(state.rule_prefixes, at, prefixes)
        if params.allowed_token_ids:
            write(state.allowed, at, token_bits(params.allowed_token_ids, state.allowed.shape[2]))
        self._masked.discard(join.row)
        if params.logprobs is None:
            self.logprobs.pop(join.row, None)
        else:
            self.logprobs[join.row] = params.logprobs

    def _encode(self, join: Join, num_rules: int) -> np.ndarray:
        params = join.params
        greedy = params.temperature < GREEDY_BELOW
        seed = (params.seed or 0) % 2**64
        ints = np.zeros(col.NUM_PARAMS.value, dtype=np.uint32)
        floats = ints.view(np.float32)
        floats[col.TEMPERATURE.value] = 0 if greedy else params.temperature
        floats[col.TOP_P.value] = 1 if greedy else params.top_p
        floats[col.MIN_P.value] = 0 if greedy else params.min_p
        floats[col.REPETITION_PENALTY.value] = params.repetition_penalty
        floats[col.FREQUENCY_PENALTY.value] = params.frequency_penalty
        floats[col.PRESENCE_PENALTY.value] = params.presence_penalty
        ints[col.TOP_K.value] = params.top_k if 0 < params.top_k < self._vocab and not greedy else 0
        ints[col.SEED_HIGH.value], ints[col.SEED_LOW.value] = divmod(seed, 2**32)
        ints[col.PROMPT_LEN.value] = join.prompt_len
        ints[col.NUM_RULES.value] = num_rules
        ints[col.HAS_ALLOWED.value] = col.ONE_MASK.value if params.allowed_token_ids else 0
        return ints.view(np.int32)


def _rules(join: Join) -> tuple[list[tuple[int, ...]], list[int]]:
    """A request's rules, with fields in the order of `row_state`, and their prefixes end to end."""
    params = join.params
    rules: list[tuple[int, ...]] = [
        (token, _bits(bias), _FOREVER, 0, 0) for token, bias in (params.logit_bias or {}).items()
    ]
    if params.min_tokens:
        until = min(join.prompt_len + params.min_tokens, _FOREVER)
        rules += [(token, _bits(-math.inf), until, 0, 0) for token in join.stop_ids]
    prefixes: list[int] = []
    for *prefix, last in join.bad_word_ids:
        rules.append((last, _bits(-math.inf), _FOREVER, len(prefixes), len(prefix)))
        prefixes += prefix
    return rules, prefixes


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))
