"""The arguments that start an engine, as the user gave them."""

import argparse
import dataclasses
import difflib
import functools
import os
import typing
from typing import Annotated, Any, Literal, Self

import msgspec

from hotloop.protocol.errors import ConfigError, UnknownArgumentError
from hotloop.protocol.experts import EPLBConfig
from hotloop.protocol.flags import add_flag, choices_of
from hotloop.protocol.pooling import PoolerConfig
from hotloop.protocol.transfer import KVTransferConfig

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Ranks = Annotated[int, msgspec.Meta(ge=1, le=256)]
Backend = Literal["uni", "mp", "ray", "external_launcher"]
DType = Literal["auto", "bfloat16", "float16", "float32", "half", "float"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "tempered_logprobs"]
Modality = Literal["image", "video", "audio"]
SchedulingPolicy = Literal["fcfs", "priority"]
LoadFormat = Literal["auto", "safetensors", "dummy", "sharded_state", "tensorizer"]
DraftMethod = Literal["ngram", "draft_model", "eagle", "eagle3", "mtp", "medusa", "mlp_speculator"]

_SUPERVISED = ("data_parallel_size", "max_restarts", "hang_timeout", "stat_loggers")
_LORA = ("max_loras", "max_lora_rank", "max_cpu_loras")


class ProfilerConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `start_profile` records: a torch trace in a folder, or a range for Nsight."""

    profiler: Literal["torch", "cuda"] = "torch"
    torch_profiler_dir: str = "."


class SpeculativeConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """How tokens are guessed ahead, for the model to verify several in one step."""

    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=16)]
    """The most drafts that a step verifies for one request."""
    method: DraftMethod | None = None
    """By default, whatever `model` is."""
    model: str | None = None
    revision: str | None = None
    prompt_lookup_max: Annotated[int, msgspec.Meta(ge=1, le=32)] | None = None
    prompt_lookup_min: Annotated[int, msgspec.Meta(ge=1, le=32)] | None = None
    adaptive: bool = True
    """Verify fewer drafts when they are often wrong or the batch is large."""

    @property
    def checkpoint(self) -> str | None:
        """`model`, unless that is vLLM's other way to name the n-gram method."""
        return None if self.model in ("ngram", "[ngram]") else self.model


class RayPlacement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where in a Ray cluster an engine's ranks go."""

    address: str
    node: str = ""
    """The id of the caller's node."""
    group: str = ""
    """The id of a placement group. Without one, each replica makes its own."""
    runtime_env: dict[str, Any] = {}


def _arg(default: Any, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass
class EngineArgs:
    """Engine arguments. Each is also a command-line flag, with dashes for underscores."""

    model: str = dataclasses.field(metadata={"help": "A Hugging Face Hub name or a folder."})
    _: dataclasses.KW_ONLY
    served_model_name: list[str] | str | None = _arg(
        None, "The model's names, in place of MODEL. Metrics and spans carry the first."
    )
    tokenizer: str | None = _arg(None, "Where to find the tokenizer, if not with the model.")
    model_impl: Literal["auto", "hotloop", "vllm", "transformers"] = _arg(
        "auto", "Whose modelling code runs; auto is ours if we have the family. vllm means ours."
    )
    revision: str | None = _arg(None, "The Hub branch, tag or commit of the model.")
    dtype: DType = _arg("auto", "auto: the checkpoint's 16-bit type on a GPU, float32 on a CPU.")
    device: str = _arg("auto", "auto, cpu, cuda, cuda:N, or each rank's, as in cuda:0,cuda:2.")
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = _arg(
        None, "Seeds the requests that bring no seed. By default each run draws fresh entropy."
    )
    max_model_len: Annotated[int, msgspec.Meta(ge=-1, le=2**30)] | None = _arg(
        None, "The context in tokens: by default what the KV cache holds, -1 what memory allows."
    )
    gpu_memory_utilization: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = _arg(
        None, "The share of device memory that the engine may take (0.92 on a GPU)."
    )
    kv_cache_memory_bytes: Positive | None = _arg(None, "The size of the KV cache, given directly.")
    num_gpu_blocks_override: Positive | None = _arg(None, "The size of the KV cache, in blocks.")
    block_size: Literal[1, 2, 4, 8, 16, 32, 64, 128, 256] | None = _arg(
        None, "Tokens in a KV block (64 on a GPU, 16 on a CPU)."
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = _arg(
        "auto", "The KV cache's type; auto is the model's."
    )
    max_num_seqs: Positive | None = _arg(None, "The most requests that run at once.")
    max_num_batched_tokens: Positive | None = _arg(None, "The most tokens that one step computes.")
    enable_prefix_caching: bool = _arg(True, "Reuse the KV blocks of prefixes seen before.")
    async_scheduling: bool = _arg(True, "Launch each step before reading the last one's tokens.")
    scheduling_policy: SchedulingPolicy = _arg("fcfs", "With priority, lower values go first.")
    stream_interval: Positive = _arg(1, "Stream an output every this many tokens.")
    enforce_eager: bool = _arg(False, "Do not use CUDA graphs.")
    cudagraph_capture_sizes: list[Positive] | None = _arg(
        None, "The batch sizes, in tokens, to capture CUDA graphs for."
    )
    quantization: Literal["fp8"] | None = _arg(None, "Quantize the weights while loading them.")
    load_format: LoadFormat = _arg("auto", "dummy draws random weights and reads none.")
    model_loader_extra_config: dict[str, Any] | None = _arg(None, "Options of the load_format.")
    skip_tokenizer_init: bool = _arg(False, "Load no tokenizer: token ids in, token ids out.")
    trust_remote_code: bool = _arg(False, "Allow a tokenizer that ships its own Python code.")
    hf_overrides: dict[str, Any] | None = _arg(None, "Values that replace those in config.json.")
    chat_template: str | None = _arg(None, "A Jinja chat template, or the file that holds one.")
    limit_mm_per_prompt: dict[Modality, Annotated[int, msgspec.Meta(ge=0)]] | None = _arg(
        None, 'The most items of each kind in a prompt, as in {"image": 4}. 32 images by default.'
    )
    mm_processor_kwargs: dict[str, Any] | None = _arg(None, "How images are resized and split.")
    max_image_bytes: Positive = _arg(20 * 2**20, "The largest image file that is decoded.")
    max_image_pixels: Positive = _arg(2**26, "The most pixels in an image that is decoded.")
    allowed_media_domains: list[str] | None = _arg(
        None, "Each HOST or HOST:PORT that images may be fetched from. By default, none."
    )
    allowed_local_media_path: str | None = _arg(
        None, "The folder whose files a prompt may name as images. By default, none."
    )
    logprobs_mode: LogprobsMode = _arg("raw_logprobs", "Which distribution logprobs describe.")
    max_logprobs: Annotated[int, msgspec.Meta(ge=-1)] = _arg(
        20, "The most logprobs that a request may ask for at each position; -1 for no limit."
    )
    batch_invariant: bool = _arg(False, "Make results independent of the batch.")
    enable_lora: bool = _arg(False, "Let requests name a LoRA adapter.")
    max_loras: Annotated[int, msgspec.Meta(ge=1, le=1024)] = _arg(
        1, "The most adapters that run at once."
    )
    max_lora_rank: Annotated[int, msgspec.Meta(ge=1, le=512)] = _arg(
        16, "The highest rank that an adapter may have."
    )
    max_cpu_loras: Positive | None = _arg(None, "The most adapters kept in the host's memory.")
    speculative_config: SpeculativeConfig | None = _arg(None, "How to guess tokens ahead.")
    enable_sleep_mode: bool = _arg(False, "Let sleep give the device's memory back.")
    worker_extension_cls: str | None = _arg(
        None, "A class, as MODULE.NAME, whose methods collective_rpc can call."
    )
    logits_processors: list[str] | None = _arg(
        None, "Classes that edit logits, each as MODULE:NAME, beside those of installed plugins."
    )
    io_processor_plugin: str | None = _arg(None, "The plugin that converts inputs and outputs.")
    runner: Literal["auto", "generate", "pooling"] = _arg(
        "auto", "Whether the model generates or pools. By default the checkpoint decides."
    )
    convert: Literal["auto", "none", "embed", "classify"] = _arg(
        "auto", "What a pooling model gives. embed leaves out the checkpoint's head."
    )
    pooler_config: PoolerConfig | None = _arg(None, "Replaces the checkpoint's way to pool.")
    tensor_parallel_size: Ranks = _arg(1, "The number of ranks that share each layer.")
    pipeline_parallel_size: Ranks = _arg(1, "The number of stages that share the layers.")
    pipeline_layer_partition: list[Positive] | None = _arg(
        None, "The number of layers in each stage. By default they are split evenly."
    )
    distributed_executor_backend: Backend | None = _arg(
        None, "What runs the ranks: by default uni for one rank and mp for several."
    )
    data_parallel_size: Ranks = _arg(
        1, "The number of replicas, each with its own GPUs or a share of the CPU's cores."
    )
    data_parallel_backend: Literal["mp", "ray"] = _arg("mp", "What places the replicas.")
    ray_placement: RayPlacement | None = _arg(None, "What initialize_ray_cluster has reserved.")
    enable_expert_parallel: bool = _arg(False, "Give each rank of every replica whole experts.")
    enable_eplb: bool = _arg(False, "Move experts between ranks to even out their load.")
    eplb_config: EPLBConfig | None = _arg(None, "How experts are balanced.")
    kv_transfer_config: KVTransferConfig | None = _arg(None, "The KV connector and its settings.")
    kv_offloading_size: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = _arg(
        None, "GiB of host memory for KV blocks that the device has evicted."
    )
    max_restarts: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = _arg(
        20, "How often a replica is restarted. Ten minutes without a crash reset the count."
    )
    hang_timeout: Annotated[float, msgspec.Meta(ge=1, le=1e9)] = _arg(
        30.0, "The seconds that a core may be frozen or stuck before it is restarted."
    )
    profiler_config: ProfilerConfig | None = _arg(None, "What start_profile records.")
    disable_log_stats: bool = _arg(True, "Do not log a line of statistics while busy.")
    stat_loggers: list[str] | None = _arg(
        None, "Each as MODULE:FACTORY, to make an object whose log method is given the metrics."
    )
    stats_interval: Annotated[float, msgspec.Meta(ge=0.01, le=1e6)] = _arg(
        10.0, "The seconds between log lines, and between calls of the stat loggers."
    )
    otlp_traces_endpoint: str | None = _arg(None, "Where to send a span for each request.")
    multiprocess: bool = _arg(True, "Run the engine core in a process of its own.")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in kwargs.keys() - known:
            hint = "leave it out, or see docs/vllm.md for what replaces vLLM's arguments"
            if near := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
                hint = f"the nearest name is {near[0]!r}; if that is not meant, {hint}"
            raise UnknownArgumentError(f"unknown engine argument {name!r}; {hint}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, kind in argument_types().items():
            value = getattr(self, name)
            try:
                plain = msgspec.to_builtins(value, enc_hook=_to_builtin)
                setattr(self, name, msgspec.convert(plain, kind))
                if isinstance(plain, dict):  # it may hold anything, and has to reach the engine
                    msgspec.msgpack.encode(plain)
            except (msgspec.ValidationError, TypeError, OverflowError, UnicodeError) as error:
                problem = f"choose from {choices}" if (choices := choices_of(kind)) else error
                raise ConfigError(f"{name}={value!r} is not supported: {problem}") from None
        if self.served_model_name is not None and not all(self.model_names or [""]):
            raise ConfigError("served_model_name is empty")
        if self.max_model_len in (0, 1):
            raise ConfigError(f"max_model_len={self.max_model_len} must be at least 2, or -1")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise ConfigError("give kv_cache_memory_bytes or num_gpu_blocks_override, not both")
        if self.enforce_eager and self.cudagraph_capture_sizes:
            raise ConfigError("cudagraph_capture_sizes cannot be honoured with enforce_eager=True")
        if self.skip_tokenizer_init and (self.tokenizer or self.chat_template):
            raise ConfigError("tokenizer and chat_template need skip_tokenizer_init=False")
        for name in () if self.enable_lora else _LORA:
            if (value := getattr(self, name)) != getattr(EngineArgs, name):
                raise ConfigError(f"{name}={value} needs enable_lora=True")
        if (self.max_cpu_loras or self.max_loras) < self.max_loras:
            raise ConfigError(
                f"max_cpu_loras={self.max_cpu_loras} must be at least max_loras={self.max_loras}"
            )
        spreads = self.enable_eplb or (self.enable_expert_parallel and self.data_parallel_size > 1)
        if spreads and (transfer := self.kv_transfer_config) and not transfer.is_offload:
            raise ConfigError(
                f"{transfer.kv_connector} cannot be used with enable_eplb, or with experts spread "
                "over replicas: a replica could not show that its weights are another engine's"
            )
        self._check_backend()

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Give a script's parser a flag for each argument, `--model` among them."""
        group = parser.add_argument_group("engine")
        for field in dataclasses.fields(EngineArgs):
            usual = parser.get_default("model") if field.name == "model" else field.default
            add_flag(group, field, argument_types()[field.name], usual)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """From what such a parser has parsed. The script's own options are left out."""
        return cls(
            **{name: value for name, value in vars(args).items() if name in argument_types()}
        )

    @property
    def model_names(self) -> list[str]:
        names = self.model if self.served_model_name is None else self.served_model_name
        return [names] if isinstance(names, str) else names

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def backend(self) -> Backend:
        if self.distributed_executor_backend:
            return self.distributed_executor_backend
        if self.data_parallel_backend == "ray" or self.ray_placement:
            return "ray"
        return "mp" if self.ranks > 1 else "uni"

    def _check_backend(self) -> None:
        chosen = f"distributed_executor_backend={self.backend!r}"
        if self.backend == "uni" and self.ranks > 1:
            raise ConfigError(f"{chosen} runs one rank, and the parallel sizes need {self.ranks}")
        if self.backend != "ray" and (self.data_parallel_backend == "ray" or self.ray_placement):
            raise ConfigError(f"Ray cannot place the ranks of {chosen}; use 'ray' for both")
        if self.backend == "ray" and self.device not in ("auto", "cpu", "cuda"):
            raise ConfigError(f"device={self.device!r} cannot be honoured: Ray chooses the GPUs")
        why = "multiprocess=False"
        if self.backend == "external_launcher":
            self.multiprocess, why = False, f"{chosen}, whose engine runs in the caller's process"
        for name in () if self.multiprocess else _SUPERVISED:
            value = getattr(self, name)
            is_for_ranks = name == "hang_timeout" and self.ranks > 1
            if value != getattr(EngineArgs, name) and not is_for_ranks:
                raise ConfigError(f"{name}={value} cannot be honoured with {why}")


def checked(engine_args: object) -> EngineArgs:
    """A copy, which checks the fields that were assigned since the arguments were made."""
    if not isinstance(engine_args, EngineArgs):
        raise ConfigError(f"engine_args must be hotloop's EngineArgs, got {engine_args!r}")
    return dataclasses.replace(engine_args)


def is_on_hub(name: str) -> bool:
    """Whether a model's name is to be looked up there, since it is no path."""
    return not os.path.exists(os.path.expanduser(name))


@functools.cache
def argument_types() -> dict[str, Any]:
    hints = typing.get_type_hints(EngineArgs, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(EngineArgs)}


def _to_builtin(value: Any) -> Any:
    """Accept classes, paths, numpy numbers, and torch's dtypes and devices."""
    if isinstance(value, type):
        if value.__module__ == "__main__" or "<locals>" in value.__qualname__:
            raise TypeError(
                f"the engine must import {value.__name__}, so define it at the top of a module "
                "other than the script"
            )
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent to the engine")
