"""What the scheduler tells a worker to do in one step, and what comes back."""

import msgspec
import numpy as np

from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.media import Encode, Fill
from hotloop.protocol.messages import TokenLogprobs
from hotloop.protocol.params import TokenParams
from hotloop.protocol.pooling import Pool
from hotloop.protocol.transfer import Transfer

NO_TOKEN = -1
"""Sampled in place of a token when every logit is masked out or not a number."""
REJECTED = -2
"""Takes the place of a token that was drawn after a wrong draft."""


class Join(msgspec.Struct):
    """A request takes over a row of the device's state, at admission or after preemption."""

    row: int
    tokens: np.ndarray
    """int32: the prompt, then anything generated before."""
    prompt_len: int
    computed: int
    """Leading tokens whose KV is already in the row's blocks."""
    params: TokenParams
    stop_ids: list[int]
    """Every id that would end the request. They are masked until `min_tokens`."""
    bad_word_ids: list[list[int]]
    adapter_slot: int | None = None
    pooling: Pool | None = None
    media: list[tuple[int, tuple[int, ...]]] = []
    """Each item's first token, and the shape of its data."""


class BlockWrite(msgspec.Struct, array_like=True):
    """Set `table[group, row, start : start + len(blocks)] = blocks`."""

    group: int
    row: int
    start: int
    blocks: list[int]


class Feed(msgspec.Struct, array_like=True):
    """A row's tokens from `start` on, which the last stage of a pipeline drew or drafted."""

    row: int
    start: int
    tokens: list[int]


class PromptScore(msgspec.Struct, array_like=True):
    """Report the logprobs of the `count` prompt tokens from position `start` on.

    Position p is scored from the output at p - 1, which must lie in this step's chunk of the row.
    """

    row: int
    start: int
    count: int
    top: int


class Pace(msgspec.Struct, array_like=True):
    """The most that any replica has in a step. Replicas that share experts all go by it.

    So their collectives have one size, and all replay the same graph, or none does.
    """

    tokens: int = 0
    requests: int = 0
    prefills: int = 0
    adapted: bool = False
    """Whether a request has a LoRA adapter."""
    eager: bool = False


class StepPlan(msgspec.Struct):
    """One batch. Entry i computes `counts[i]` tokens of row `rows[i]`, from `starts[i]` on.

    Only changes travel: a worker keeps each row's tokens, parameters and block table, and writes
    sampled tokens into the row itself. So a plan can be made before the last one's tokens are read.
    """

    rows: list[int] = []
    starts: list[int] = []
    """Upper bounds, for planning work. The device holds the exact positions."""
    counts: list[int] = []
    sampled: list[int] = []
    """Ascending indices of the entries that reach their row's last token and so draw a new one.
    An entry that ends with drafts appears once more for each of them."""
    behind: list[int] = []
    """For each of `sampled`, how many draws of its entry follow it. Empty if none do."""
    proposing: list[int] = []
    """Ascending indices of the entries that get `depth` drafts after their new tokens."""
    depth: int = 0
    joins: list[Join] = []
    """At most one for each row, and each such row is in `rows`."""
    block_writes: list[BlockWrite] = []
    """No two of them cover the same cell."""
    prompt_scores: list[PromptScore] = []
    feeds: list[Feed] = []
    encodes: list[Encode] = []
    fills: list[Fill] = []
    transfer: Transfer | None = None
    pace: Pace | None = None
    """With it, the plan may have no entries: the step is then for the other replicas' sake."""


class Masks(msgspec.Struct):
    """The tokens that some rows may sample in this step, in place of their `allowed_token_ids`."""

    rows: list[int]
    bits: np.ndarray
    """int32 [rows, vocabulary / 32], each row laid out as by `token_bits`."""
    behind: list[int] = []
    """As in `StepPlan`, which draw of its row each mask is for."""


def token_bits(ids: list[int], words: int) -> np.ndarray:
    """int32 [words], in which bit `id % 32` of word `id // 32` is set for each of `ids`."""
    flags = np.zeros(words * 32, dtype=bool)
    flags[ids] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


class StepResult(msgspec.Struct):
    tokens: list[int]
    """One for each of `plan.sampled`."""
    logprobs: dict[int, TokenLogprobs] = {}
    """By index into `tokens`, for the requests that asked."""
    prompt_logprobs: list[list[TokenLogprobs]] = []
    """One list for each of `plan.prompt_scores`."""
    drafts: list[list[int]] = []
    """One list for each of `plan.proposing`."""
    failures: dict[int, ErrorInfo] = {}
    """By row: why a logits processor left it no token."""
    pooled: list[np.ndarray] = []
    """From a pooling model, in place of `tokens`."""
    encoder_seconds: float = 0.0
