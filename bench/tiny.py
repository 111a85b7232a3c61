"""A random model so small that the engine's own work is most of the cost, and a server for it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil  # type: ignore[import-untyped]
from safetensors.numpy import save_file

from bench.checkpoint import write_tokenizer
from bench.hardware import cpu_name
from bench.shape import Shape

VOCAB, EOS = 512, 0
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""Threads that spin while they wait would make CPU time depend on the machine's load."""
CORE, FRONTEND = "hotloop.core.process", "hotloop.client.server.web.child"

_CONFIG = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "eos_token_id": EOS,
}
_TEMPLATE = (
    "{% if tools %}<tool_call>{{ tools | map(attribute='function.name') | join }}\n{% endif %}"
    "{% for m in messages %}{{ m.content }}\n{% endfor %}>"
)
_PATIENCE_SECONDS = 300


def write_model(folder: Path, context: int, window: int | None = None) -> str:
    """Its weights are large enough for every token of a prompt to change the output."""
    shape = Shape(folder, _CONFIG | {"max_position_embeddings": context, "sliding_window": window})
    (folder / "config.json").write_text(json.dumps(shape.config))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    write_tokenizer(shape, folder)
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(len(size) == 1, 0.25, size).astype(np.float32)
        for name, size in shape.tensors().items()
    }
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def token_id(model: str, token: str) -> int:
    return json.loads(Path(model, "tokenizer.json").read_text())["model"]["vocab"][token]


def children(parent: psutil.Process, module: str) -> list[psutil.Process]:
    """Those that run this module."""
    found = []
    for child in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if module in child.cmdline() else []
    return found


def cpu_seconds(process: psutil.Process) -> float:
    """From Linux's clock for that process, since psutil counts in hundredths of a second."""
    return time.clock_gettime(~process.pid << 3 | 2)


def spent() -> str:
    return f"CPU time of all processes: {sum(os.times()[:4]):.0f} s on {cpu_name()}."


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    url: str
    log: Path


@contextlib.contextmanager
def serving(model: str, options: Mapping[str, Any]) -> Iterator[Server]:
    """This checkout's `hotloop serve` on a free loopback port. options: flags, spelled with _."""
    command = [sys.executable, "-m", "hotloop", "serve", model, "--port", "0"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    log, root = Path(model, "server.log"), Path(__file__).resolve().parents[1]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=root, env=os.environ | ONE_THREAD, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := re.search(r"serving .* at (\S+)\n", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield Server(psutil.Process(process.pid), found[1], log)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()
        process.wait()
