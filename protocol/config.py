"""The engine's settings once every default is resolved. The core builds them, once."""

from typing import Any, Literal

import msgspec

from hotloop.protocol.args import (
    DraftMethod,
    LoadFormat,
    LogprobsMode,
    ProfilerConfig,
    SchedulingPolicy,
    SpeculativeConfig,
)
from hotloop.protocol.experts import EPLBConfig
from hotloop.protocol.media import MediaSpec
from hotloop.protocol.pooling import PoolingInfo
from hotloop.protocol.tasks import Task, check_task
from hotloop.protocol.transfer import KVTransferConfig

DTypeName = Literal["bfloat16", "float16", "float32"]


class DeviceInfo(msgspec.Struct, frozen=True):
    kind: Literal["cpu", "cuda"]
    name: str
    total_bytes: int
    index: int = 0
    sharers: int = 1
    """How many of the engine's ranks divide its memory among them."""


class DrafterInfo(msgspec.Struct, frozen=True):
    """What a drafter's checkpoint says about itself."""

    method: DraftMethod
    folder: str = ""
    hf_config: dict[str, Any] = {}
    why_eager: str = ""

    @property
    def caches_next_token(self) -> bool:
        """Whether its KV at a position depends on the token after that position."""
        return self.method in ("eagle", "eagle3", "mtp")


class ModelInfo(msgspec.Struct, frozen=True):
    """What a checkpoint says about itself."""

    name: str
    folder: str
    hf_config: dict[str, Any]
    """config.json, with `hf_overrides` applied."""
    vocab_size: int
    """Rows of the embedding. The tokenizer may know fewer."""
    num_layers: int
    max_positions: int
    """The longest context that the position encoding covers."""
    usual_context: int | None = None
    """The default context, if a longer one changes the results of short requests too."""
    windows: tuple[int, ...] = ()
    """Each layer's sliding window, 0 for full attention; empty if none has one."""
    kv_sources: tuple[int, ...] = ()
    """For each layer, the one whose keys and values it reads; empty if all read their own."""
    dtype: str | None = None
    """The type that the weights were saved in."""
    why_eager: str = ""
    """Why no CUDA graph can hold the model, if none can."""
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = {}
    """generation_config.json as `SamplingParams` arguments."""
    is_from_hub: bool = False
    drafter: DrafterInfo | None = None
    media: MediaSpec | None = None
    tasks: tuple[Task, ...] = ("generate",)
    """What `get_supported_tasks` returns."""
    pooling: PoolingInfo | None = None
    """Set if the model pools its hidden states, in which case it does not generate."""

    def check_task(self, task: str) -> None:
        check_task(task, self.tasks, self.name, self.media is not None)


class KVGroup(msgspec.Struct, frozen=True):
    """Layers that share a block table. All groups draw their blocks from one pool."""

    kind: Literal["full", "window", "cross"]
    """Which blocks a request holds: see `core.kv_policies`. The first group is never "cross"."""
    layers: tuple[int, ...]
    block_size: int
    window: int = 0
    """The keys that a token sees, its own among them; 0 for all."""
    causal: bool = True
    """Otherwise a token sees `keys` keys or, if that is 0, up to its request's last in the step."""
    keys: int = 0


class MemoryReport(msgspec.Struct, frozen=True):
    """What a worker measured with the model loaded and no KV cache yet, in bytes."""

    weights: int
    working: int
    """Request state and the largest step's activations."""
    available: int
    """What the KV cache could take right now, given other processes, `working` and graphs."""
    block: int
    """One block of the KV pool."""
    max_blocks: int = 2**31
    """The most blocks that the kernels can address."""
    draft_share: float = 0.0
    """The weights that one more draft reads, as a share of those that a step reads."""


class LoRAConfig(msgspec.Struct, frozen=True):
    max_loras: int
    max_lora_rank: int
    max_cpu_loras: int


class ParallelConfig(msgspec.Struct, frozen=True):
    """One replica's ranks. Rank r is number `r % tensor` of stage `r // tensor`."""

    tensor: int = 1
    stages: tuple[int, ...] = ()
    """The number of layers in each stage; empty without a pipeline."""
    expert: bool = False
    eplb: EPLBConfig | None = None

    @property
    def pipeline(self) -> int:
        return len(self.stages) or 1

    @property
    def size(self) -> int:
        return self.tensor * self.pipeline


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The resolved settings, passed explicitly and returned to clients in the handshake."""

    model: ModelInfo
    device: DeviceInfo
    dtype: DTypeName
    kv_groups: tuple[KVGroup, ...]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int = 0
    """0 until memory has been measured."""
    memory: MemoryReport | None = None
    load_format: LoadFormat = "auto"
    loader_options: dict[str, Any] = {}
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    batch_invariant: bool = False
    enable_prefix_caching: bool = True
    async_scheduling: bool = True
    scheduling_policy: SchedulingPolicy = "fcfs"
    graph_sizes: tuple[int, ...] = ()
    """Ascending token counts that replay from CUDA graphs; empty to run eagerly."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    max_logprobs: int = 20
    """Never more than the vocabulary, and never -1."""
    lora: LoRAConfig | None = None
    speculation: SpeculativeConfig | None = None
    parallel: ParallelConfig = ParallelConfig()
    kv_transfer: KVTransferConfig | None = None
    kv_offloading_bytes: int = 0
    enable_sleep_mode: bool = False
    worker_extension_cls: str | None = None
    logits_processors: tuple[str, ...] = ()
    profiler: ProfilerConfig | None = None
    log_interval: float | None = None
    """The seconds between log lines, if there are to be any."""
    data_parallel_size: int = 1
    """The number of replicas. The other fields describe each one."""

    @property
    def most_drafts(self) -> int:
        return self.speculation.num_speculative_tokens if self.speculation else 0

    @property
    def encoder_rows(self) -> int:
        """Of the encoder's cache: a step's budget, and the item that may take it over that."""
        return self.max_num_batched_tokens + self.model.media.most_rows if self.model.media else 0

    @property
    def offload_slots(self) -> int:
        """The blocks that fit in `kv_offloading_bytes`, which a replica's ranks share."""
        assert self.memory
        return self.kv_offloading_bytes // (self.memory.block * self.parallel.size)

    def layers_of(self, stage: int) -> range:
        counts = self.parallel.stages or (self.model.num_layers,)
        return range(sum(counts[:stage]), sum(counts[: stage + 1]))

    @property
    def block_size(self) -> int:
        return self.kv_groups[0].block_size
