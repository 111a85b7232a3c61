"""Profiling on request: a torch trace with labelled steps, or a capture range for Nsight."""

import contextlib
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from hotloop.protocol.args import ProfilerConfig
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.plan import StepPlan

_LONGEST_PREFIX = 200  # bytes, which leaves room for the rest of a file's name


class Profiler:
    def __init__(self, config: ProfilerConfig | None, device: torch.device) -> None:
        self._config, self._device = config or ProfilerConfig(), device
        if self._config.profiler == "cuda" and device.type != "cuda":
            raise ConfigError("profiler_config: the cuda profiler needs a CUDA device")
        self._active = False
        self._trace: tuple[torch.profiler.profile, Path] | None = None

    def start(self, prefix: str | None) -> None:
        if self._active:
            raise ValueError("a profile is already being recorded; call stop_profile first")
        if self._config.profiler == "cuda":
            torch.cuda.profiler.start()
        else:
            path = self._trace_path(prefix or "hotloop")
            activities = [torch.profiler.ProfilerActivity.CPU]
            if self._device.type == "cuda":
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            self._trace = (torch.profiler.profile(activities=activities), path)
            self._trace[0].start()
        self._active = True

    def stop(self) -> str | None:
        """Returns the path of the trace, if one is written."""
        if not self._active:
            raise ValueError("no profile is being recorded; call start_profile first")
        trace, self._trace, self._active = self._trace, None, False
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        if trace is None:
            torch.cuda.profiler.stop()
            return None
        profile, path = trace
        profile.stop()
        profile.export_chrome_trace(str(path))
        if not path.is_file():  # torch only logs a failure
            raise OSError(f"the trace could not be written to {path}")
        return str(path)

    def label(self, stage: str, plan: StepPlan) -> contextlib.AbstractContextManager[Any]:
        if not self._active:
            return contextlib.nullcontext()
        draws = Counter(plan.sampled)  # a decode draws from each of its tokens, drafts included
        prefills = [count for entry, count in enumerate(plan.counts) if count > draws[entry]]
        decodes = len(plan.counts) - len(prefills)
        name = f"{stage}: {len(prefills)} prefills ({sum(prefills)} tokens), {decodes} decodes"
        return torch.profiler.record_function(name) if self._trace else torch.cuda.nvtx.range(name)

    def _trace_path(self, prefix: str) -> Path:
        """A name that would lose the trace is refused now, before anything is recorded."""
        if os.sep in prefix or not _is_plain(prefix) or len(prefix.encode()) > _LONGEST_PREFIX:
            raise ValueError(
                f"profile_prefix={prefix[:80]!r} must be a file name of at most {_LONGEST_PREFIX} "
                "bytes, without slashes, double quotes or control characters"
            )
        folder = Path(self._config.torch_profiler_dir).expanduser().absolute()
        if not _is_plain(str(folder)):
            raise ConfigError(
                f"profiler_config: torch cannot write a trace to {str(folder)!r}; choose a "
                "torch_profiler_dir without backslashes, double quotes or control characters"
            )
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{prefix}.{os.getpid()}.{time.time_ns()}.pt.trace.json"


def _is_plain(text: str) -> bool:
    """torch copies a trace's path into its JSON unescaped."""
    return not any(each in '"\\' or each < " " for each in text)
