"""Which starts of an engine a list of workloads needs: as few as their settings allow."""

from dataclasses import dataclass
from typing import Any

from bench import routing
from bench.shape import Shape
from bench.workloads import WORKLOADS

CONTEXT, LONG_CONTEXT = 4096, 32_768


@dataclass(frozen=True)
class Start:
    workloads: list[str]
    settings: dict[str, Any]
    """Arguments for `LLM`. All others keep the engine's defaults."""
    report_capacity: bool = False
    """One start does. A workload's own settings, such as a longer context, would change it."""


def plan_starts(
    engine: str,
    shape: Shape,
    device: str,
    workloads: list[str],
    overrides: dict[str, Any],
    warm_starts: int,
) -> list[Start]:
    """Raises `ValueError` for a workload that the shape or the overrides cannot run."""
    base = {
        "load_format": "dummy",
        "skip_tokenizer_init": engine != "server",
        "dtype": "bfloat16" if device == "cuda" else "float32",
        "max_model_len": min(CONTEXT, shape.max_positions),
    }
    sized = overrides.keys() & {"gpu_memory_utilization", "num_gpu_blocks_override"}
    if device == "cuda" and engine != "transformers" and not sized:
        base |= shape.extra("settings")
    base |= overrides
    # A workload that times a start is saved first, before another can bring the engine down.
    names = sorted(
        (name for name in workloads if engine in WORKLOADS[name].engines),
        key=lambda name: WORKLOADS[name].measure is not None,
    )
    starts = [Start([], base, report_capacity=True)]
    for name in names:
        settings = _settings_for(name, engine, names, shape, base, overrides)
        if all(start.settings != settings for start in starts):
            starts.append(Start([], settings))
        next(start for start in starts if start.settings == settings).workloads.append(name)
    if "startup" in names:
        starts[1:1] = [Start(["startup"], base)] * warm_starts
    return [start for start in starts if start.workloads]


def _settings_for(
    name: str,
    engine: str,
    names: list[str],
    shape: Shape,
    base: dict[str, Any],
    overrides: dict[str, Any],
) -> dict[str, Any]:
    workload = WORKLOADS[name]
    if workload.experts and not shape.experts:
        raise ValueError(f"{name} needs a shape with experts, and {shape.name} has none")
    needs = workload.settings | (routing.SETTINGS.get(engine, {}) if workload.experts else {})
    if workload.context > CONTEXT and "max_model_len" not in overrides:
        needs["max_model_len"] = min(LONG_CONTEXT, shape.max_positions)
    if workload.tokenizer:
        needs["skip_tokenizer_init"] = False
        if "load" in names:
            needs["load_format"] = "auto"
    for key in needs.keys() & overrides.keys():
        if needs[key] != overrides[key]:
            raise ValueError(f"{name} needs {key}={needs[key]!r}, not {overrides[key]!r}")
    settings = base | needs
    context = settings["max_model_len"]
    if context in (None, -1):
        context = shape.max_positions
    if workload.context > context:
        raise ValueError(f"{name} needs a context of {workload.context} tokens, not {context}")
    return settings
