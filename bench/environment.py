"""The environment of an engine's process: its import path and its caches."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

# What an engine's processes import on the way to their first token, near enough.
_IMPORTS = {
    "hotloop": [
        "from hotloop import LLM",
        "import hotloop.core.engine, hotloop.core.executor.local",
        "import torch, triton.compiler",
        "from transformers import PreTrainedTokenizerFast",
    ],
    "server": ["import hotloop.client.server.web.run, hotloop.core.executor.local"],
    "vllm": [
        "from vllm import LLM",
        "import vllm.v1.engine.core, vllm.v1.worker.gpu_worker, vllm.v1.worker.gpu.model_runner",
        "import vllm.model_executor.models.qwen3, vllm.model_executor.models.llama",
        "import vllm.compilation.backends, torch._inductor.compile_fx",
    ],
    "transformers": ["from transformers import AutoModelForCausalLM, LlamaForCausalLM"],
}


class Environment:
    """For one engine on one shape, so that no start finds kernels that another's compiled."""

    def __init__(self, engine: str, cache: Path, scratch: Path, peer_path: Path | None) -> None:
        self.engine = engine
        self.cache = cache
        self.scratch = scratch
        self.variables = dict(os.environ) | {
            "HF_HUB_OFFLINE": "1",
            "TRITON_CACHE_DIR": str(cache / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "CUDA_CACHE_PATH": str(cache / "cuda"),
        }
        # Without byte code, most of a start would be Python compiling torch.
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self.variables.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "build" / "bytecode"))
        if engine in ("hotloop", "server"):
            self._prepend_path(ROOT)
        else:
            self._hide_checkout(scratch / f"{engine}-imports")
            if peer_path:
                self._prepend_path(peer_path)
        if engine == "vllm":
            self._set_up_vllm()

    def _prepend_path(self, folder: Path) -> None:
        folders = [str(folder), self.variables.get("PYTHONPATH")]
        self.variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    def _hide_checkout(self, folder: Path) -> None:
        """Show a peer `bench` alone: it could take the folder `kernels` for the PyPI package."""
        folder.mkdir()
        (folder / "bench").symlink_to(ROOT / "bench")
        self._prepend_path(folder)
        self.variables["PYTHONSAFEPATH"] = "1"

    def _set_up_vllm(self) -> None:
        self.variables |= {
            "VLLM_CACHE_ROOT": str(self.cache / "vllm"),
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        # FlashInfer may be absent, and samples only for top-k and top-p, which no peer is sent.
        self.variables.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")

    def python(self, *arguments: str) -> int:
        """Run Python in this environment and return its exit status."""
        return subprocess.run([sys.executable, *arguments], env=self.variables).returncode

    def compile_imports(self) -> None:
        """Cache the engine's byte code, as an install does, so a cold start does not pay for it."""
        if self.python("-c", "import os; os.dup2(2, 1); " + "; ".join(_IMPORTS[self.engine])):
            print(f"{self.engine}'s cold start may include compiling byte code", file=sys.stderr)

    def cache_state(self, settings: Mapping[str, Any]) -> str:
        """warm after a start with these settings, cold if empty, and otherwise partly warm."""
        if self._marker(settings).exists():
            return "warm"
        return "partly warm" if self.cache.is_dir() and any(self.cache.iterdir()) else "cold"

    def mark_warm(self, settings: Mapping[str, Any]) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)
        self._marker(settings).touch()

    def _marker(self, settings: Mapping[str, Any]) -> Path:
        no_effect: tuple[str, ...] = ("load_format", "skip_tokenizer_init")
        no_effect += ("gpu_memory_utilization", "kv_cache_memory_bytes")
        compiled = {name: value for name, value in settings.items() if name not in no_effect}
        digest = hashlib.sha256(json.dumps(compiled, sort_keys=True).encode()).hexdigest()
        return self.cache / f"started-{digest[:16]}"
