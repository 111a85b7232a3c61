"""A request as the core knows it, and one stay of that request on the device."""

import time
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hotloop.protocol.messages import Delta, NewRequest, TokenLogprobs

if TYPE_CHECKING:
    from hotloop.core.connectors.base import Connector
    from hotloop.core.drafting import Outlook
    from hotloop.core.grammar.constraint import Constraint

Rank = tuple[int, float, int]
"""Priority, arrival time and serial number. Lower ranks are admitted first and preempted last."""
Outbox = defaultdict[bytes, list[Delta]]
"""By client, the news of its requests that it has not been sent yet."""


@dataclass(slots=True)
class Family:
    """The samples of one prompt."""

    size: int = 1
    lengths: list[int] = field(default_factory=list)
    """The output tokens of those that have finished."""


class Request:
    """What survives preemption: the options and every confirmed token."""

    def __init__(
        self, client: bytes, source: NewRequest, outbox: Outbox, rank: Rank, max_model_len: int
    ) -> None:
        self.client, self.id, self.outbox = client, source.id, outbox
        self.rank, self.priority = rank, rank[0]
        params = self.params = source.params
        self.tokens = array("i", source.prompt.tobytes())
        """The prompt, and then what has been generated."""
        self.prompt_len = len(self.tokens) - source.resumed
        self.max_len = min(self.prompt_len + (params.max_tokens or max_model_len), max_model_len)
        self.stop_ids = frozenset(params.stop_token_ids or ())
        self.end_ids = self.stop_ids.union(source.eos_token_ids)
        """Those that `min_tokens` holds back."""
        # A grammar that has run out has to end the request. Until then its masks honour ignore_eos.
        if source.grammar or not params.ignore_eos:
            self.stop_ids = self.end_ids
        self.bad_word_ids = source.bad_word_ids
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.cache_salt = source.cache_salt
        self.block_keys: dict[int, list[bytes]] = {}
        """For each KV group, the prefix-cache keys computed so far."""
        self.run: Run | None = None

        # For the metrics.
        self.family = Family()
        self.arrival_time = source.arrival_time
        self.queued_at = time.monotonic()
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.num_cached_tokens = 0
        self.num_loaded_tokens = 0
        """Those of the cached tokens that came from a connector."""

        # For features that a plain request does not use.
        self.media = source.media
        self.adapter = source.adapter
        self.adapter_slot: int | None = None
        self.adapter_digest = b""
        """Of the adapter's content. It and the slot are set before the request waits for a row."""
        self.grammar = source.grammar
        self.constraint: Constraint | None = None
        """Set once `grammar` has compiled."""
        self.pooling = source.pooling
        if self.pooling:  # its vector is booked as one token, which needs no room in the context
            self.max_len = self.prompt_len + 1
        self.tried: dict[Connector, int] = {}
        """The connectors that it has asked since it last ran, and the tokens that each added."""

    @property
    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the cache rather than be computed.

        The last token is always computed, for its logits. So is any part of the prompt whose
        logprobs or hidden states are still owed.
        """
        if self.pooling and self.pooling.per_token:
            return 0
        scored = len(self.prompt_logprobs)
        if self.params.prompt_logprobs is not None and scored < self.prompt_len - 1:
            return scored
        return len(self.tokens) - 1


@dataclass(slots=True, eq=False)
class Run:
    """A request's hold on a row and on blocks, from admission until it ends or is preempted.

    Steps in flight refer to the run, not the request. That makes each run an epoch: output that
    arrives after its run has ended is dropped, even if the request has been admitted again.
    """

    request: Request
    row: int
    length: int
    """Tokens known, counting those of steps in flight as if every draft were accepted."""
    computed: int = 0
    """Tokens whose KV is computed, or will be by the steps in flight."""
    scored: int = 0
    """Prompt logprobs delivered or in flight."""
    blocks: list[list[int]] = field(default_factory=list)
    """One block table for each KV group, with NO_BLOCK for what a window has left behind."""
    capacity: int = 0
    """Tokens that `blocks` has room for."""
    published: int = 0
    """Leading tokens whose blocks have been offered to the prefix cache."""
    ended: bool = False

    # Each of the rest belongs to one addon.
    slides_at: int = 0
    """The position before which no window leaves another block behind."""
    outlook: "Outlook | None" = None
    """With speculation, its drafts and their odds."""
    has_begun: bool = False
    """With media, whether it has been in a step."""
    drew: bool = False
    """In a pipeline, whether it has drawn a token that the first stage has to be told."""
