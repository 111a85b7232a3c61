"""What the admin routes take and give. A mistyped field is an error, since a default could harm."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hotloop.protocol.experts import LayerLoad, Replicas
from hotloop.protocol.live import Count, Mode, Tag

Folder = Annotated[str, Meta(description="A folder in --admin-folder, whole or relative to it.")]


class Options(Struct, forbid_unknown_fields=True):
    """A route that takes nothing."""


class SleepOptions(Options):
    level: Annotated[int, Meta(ge=1, le=2)] = 1
    mode: Mode = "abort"


class WakeOptions(Options):
    tags: list[Tag] = []


class PauseOptions(Options):
    mode: Mode = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class ResetOptions(Options):
    reset_running_requests: bool = False
    reset_external: bool = False


class LoadAdapter(Options):
    """With `load_inplace`, the name may be in use, and comes to stand for these files."""

    lora_name: str
    lora_path: Folder
    load_inplace: bool = False
    base_model_name: str | None = None


class UnloadAdapter(Options):
    lora_name: str
    lora_int_id: int | None = None


class Reload(Options):
    """With no path, the weights are read from where they were last read."""

    path: Folder | None = None


class Group(Options):
    """Where the trainer, whose rank is 0, waits for the replicas."""

    master_address: str
    master_port: int
    rank_offset: int = 1
    world_size: int | None = None
    backend: Literal["gloo", "nccl"] | None = None
    timeout: float = 60.0


class InitTransfer(Options):
    init_info: Group


class Tensors(Options):
    """In the order in which the trainer broadcasts them."""

    names: list[str]
    dtype_names: list[str]
    shapes: list[list[Count]]
    packed: Literal[False] = False


class UpdateWeights(Options):
    update_info: Tensors


class Scale(Options):
    """No request is waited for, so any `drain_timeout` is met."""

    new_data_parallel_size: Replicas
    drain_timeout: Annotated[float, Meta(gt=0)] = 120.0


class Done(Struct):
    status: Literal["ok", "paused", "resumed"] = "ok"


class Sleeping(Struct):
    is_sleeping: bool


class Paused(Struct):
    is_paused: bool


class Reset(Struct):
    """False if running requests prevented it."""

    success: bool


class Weights(Struct):
    weights_version: int


class Scaled(Struct):
    message: str


class Experts(Struct):
    """`imbalance` is the busiest rank's load over the mean, since the last rebalance."""

    imbalance: float
    rebalances: int
    layers: list[LayerLoad]


class Traces(Struct):
    """The files that were written, on the engine's machine."""

    traces: list[str]
