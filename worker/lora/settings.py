"""Reads PEFT's adapter_config.json, and refuses every option that would not be honoured."""

import math
import re
import reprlib
from typing import Annotated, Any

import msgspec
import regex

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.models.base import parse

CONFIG_FILE = "adapter_config.json"

Rank = Annotated[int, msgspec.Meta(ge=1)]

_MATCH_SECONDS, _MOST_REPEATS = 1.0, 100_000
_HARMLESS = {
    # Labels, and options that matter only in training or to an option that is checked itself.
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "merge_weights"),
    *("eva_config", "loftq_config", "corda_config", "lora_ga_config", "astra_config"),
    "fan_in_fan_out",  # PEFT saves A and B the same way round whatever it says
}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION", None),
    "bias": ("none",),
    # The others, such as PiSSA, OLoRA and LoftQ, change the base model's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class Settings(msgspec.Struct):
    """With PEFT's defaults."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    ensure_weight_tying: bool | None = False
    """The head then has a copy of the embedding's matrices, without being named as a target."""

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def selects(self, module: str) -> bool:
        """Whether PEFT would adapt this module. It ignores the tensors of any other."""
        targets, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _names(self.exclude_modules, module):
            return False
        if targets is None or targets == "all-linear":
            return True
        if self.ensure_weight_tying and module == "lm_head":
            return True
        if isinstance(targets, str) or module in targets or layers in (None, []):
            return _names(targets, module)
        layer = re.search(r"\.(\d+)\.", module)
        wanted = layers if isinstance(layers, list) else [layers]
        return _names(targets, module) and layer is not None and int(layer[1]) in wanted


def read_settings(config: dict[str, Any]) -> Settings:
    """An option that is not known here has to be switched off, since it may change the result."""
    for name, value in config.items():
        if name in _ALLOWED:
            supported = value in _ALLOWED[name]
        else:
            supported = name in _HARMLESS or name in Settings.__struct_fields__ or not value
        if not supported:
            raise CheckpointError(f"{CONFIG_FILE}: {name}={reprlib.repr(value)} is not supported")
    return parse(config, Settings, CONFIG_FILE)


def _names(choice: str | list[str], module: str) -> bool:
    if isinstance(choice, str):
        return _matches(choice, module)
    return any(module == name or module.endswith(f".{name}") for name in choice)


def _by_pattern(values: dict[str, Any] | None, module: str, default: Any) -> Any:
    found = (v for key, v in (values or {}).items() if _matches(rf"(.*\.)?({key})", module))
    return next(found, default)


def _matches(pattern: str, module: str) -> bool:
    """Not with `re`, which would hold the GIL for as long as a pattern backtracks."""
    counts = re.findall(r"\{0*([1-9][0-9]{0,9})", pattern)
    try:
        if math.prod(map(int, counts)) <= _MOST_REPEATS:  # `regex` compiles a copy for each
            return regex.fullmatch(pattern, module, timeout=_MATCH_SECONDS) is not None
        problem = "repeats too often"
    except (regex.error, RecursionError) as error:
        problem = f"is not a pattern: {error}"
    except TimeoutError:
        problem = f"takes more than {_MATCH_SECONDS:g} s to match {module}"
    raise CheckpointError(f"{CONFIG_FILE}: {pattern[:200]!r} {problem}")
