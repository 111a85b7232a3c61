"""What moves whole KV blocks out of a device's cache and back: settings, jobs and calls."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import msgspec
import numpy as np

from hotloop.protocol.codec import Message

OFFLOAD, PAIR = "OffloadingConnector", "PairConnector"

Role = Literal["kv_producer", "kv_consumer", "kv_both"]


class KVTransferConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    kv_connector: str
    """OffloadingConnector, PairConnector, or a class in `kv_connector_module_path`."""
    kv_role: Role = "kv_both"
    """A producer only gives blocks, and a consumer only takes them."""
    kv_connector_extra_config: dict[str, Any] = {}
    kv_connector_module_path: str | None = None
    kv_load_failure_policy: Literal["recompute"] = "recompute"

    @classmethod
    def prefill(cls, address: str | list[str], **options: Any) -> Self:
        """For an engine that computes prompts for others, and listens for them at `address`."""
        extra = {"address": address, **options}
        return cls(kv_connector=PAIR, kv_role="kv_producer", kv_connector_extra_config=extra)

    @classmethod
    def decode(cls, address: str | list[str], **options: Any) -> Self:
        """For an engine that has its prompts computed by the prefill engine at `address`."""
        extra = {"address": address, **options}
        return cls(kv_connector=PAIR, kv_role="kv_consumer", kv_connector_extra_config=extra)

    @property
    def is_offload(self) -> bool:
        return self.kv_connector == OFFLOAD and self.kv_connector_module_path is None

    @property
    def is_pair(self) -> bool:
        return self.kv_connector == PAIR and self.kv_connector_module_path is None


@dataclasses.dataclass(frozen=True)
class KVShard:
    """The part of each block that one rank holds: its heads of its layers."""

    rank: int
    ranks: int
    replica: int
    block_bytes: int


class KVConnector:
    """A store of blocks by key. Each rank has an instance, for its own part of every block.

    The methods may block: `load` has a thread, and `save` and `reset` share another. Keys cover
    the model, its weights and the layout, so any engines may share a store. The arrays are uint8
    [len(keys), shard.block_bytes], and are reused once the method returns.
    """

    def __init__(self, options: dict[str, Any], shard: KVShard) -> None:
        """options: `kv_connector_extra_config`."""
        self.options, self.shard = options, shard

    def load(self, keys: list[bytes], out: np.ndarray) -> int:
        """Fill `out` up to the first key that is missing, and return how many were filled."""
        raise NotImplementedError

    def save(self, keys: list[bytes], blocks: np.ndarray) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Forget every block."""
        raise NotImplementedError(f"{type(self).__name__} cannot forget its blocks")

    def close(self) -> None:
        """Called when the engine shuts down, if its process is not simply ended."""


# Core to workers


class HostCopy(msgspec.Struct, array_like=True):
    """Blocks, and the slot in the host's memory that each is copied to."""

    blocks: list[int]
    slots: list[int]


class Job(msgspec.Struct, array_like=True):
    """Work on some blocks, which are the job's until the core ends it."""

    id: int
    kind: Literal["restore", "load", "save", "lend"]
    """To write them from the host's slots or from a connector, or to let a connector or a decode
    engine read them."""
    blocks: list[int]
    keys: list[bytes] = []
    slots: list[int] = []


class Transfer(Message):
    """Carried out in the order of its fields. It comes as a call, or before a step in its plan.

    A call's result is a `Transferred`.
    """

    ended: list[int] = []
    """These jobs, done or not, leave their blocks alone from the next step on."""
    evicted: HostCopy | None = None
    """The next step waits until these, and all earlier copies, have left their blocks."""
    jobs: list[Job] = []
    cold: HostCopy | None = None
    """Blocks that will soon be evicted. They are copied while the next step runs."""
    wait: float = 0.0
    """The most seconds to wait for another job to be done."""


class ResetConnector(Message):
    pass


class HashWeights(Message):
    """The result is a `Hashes`."""


class Transferred(Message):
    done: dict[int, int] = {}
    """For each job that is done and not yet ended, how many of its leading blocks were moved."""
    errors: dict[int, str] = {}


class Hashes(Message):
    """One entry for each rank."""

    weights: list[str]
    block_bytes: list[int]


WorkerOperation = Transfer | ResetConnector | HashWeights
Result = Transferred | Hashes


def merge(results: Sequence[Any]) -> Result | None:
    """The ranks' results as one. A block has been moved once every rank has moved its part."""
    first = results[0]
    if isinstance(first, Hashes):
        sizes = [size for each in results for size in each.block_bytes]
        return Hashes([digest for each in results for digest in each.weights], sizes)
    if not isinstance(first, Transferred):
        return None
    everywhere = [job for job in first.done if all(job in each.done for each in results)]
    done = {job: min(each.done[job] for each in results) for job in everywhere}
    return Transferred(done, {job: text for each in results for job, text in each.errors.items()})
