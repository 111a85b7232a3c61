"""The engines under test, behind one interface. Each imports its package only when it starts."""

import importlib
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from bench.shape import WEIGHT_RANGE

Prompts = Sequence[list[int]]


@dataclass(frozen=True)
class Batch:
    """What one call of `generate` did."""

    seconds: float
    output_lengths: list[int]
    cached_tokens: int = 0
    completions: Sequence[Any] = ()


class Engine:
    def generate(self, prompts: Prompts, lengths: Sequence[int], **sampling: Any) -> Batch:
        """Submit every prompt at once, each for exactly its length of output, and wait."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The settings that the engine chose for itself."""
        raise NotImplementedError

    def idle(self) -> bool:
        return True

    def close(self) -> None:
        """Release whatever would outlive the process."""


class BatchingEngine(Engine):
    """Hotloop and vLLM, which take the very same calls."""

    package: str
    params_module: str
    lora_module: str

    def __init__(self, model: str, device: str, settings: dict[str, Any]) -> None:
        self.model = model
        self.llm = importlib.import_module(self.package).LLM(model=model, **settings)
        self.api = importlib.import_module(self.params_module)

    def params(self, length: int, **sampling: Any) -> Any:
        defaults = {"temperature": 0.0, "ignore_eos": True, "detokenize": False}
        return self.api.SamplingParams(max_tokens=length, **defaults | sampling)

    def load_adapter(self, number: int, folder: str) -> Any:
        adapter = importlib.import_module(self.lora_module).LoRARequest(str(number), number, folder)
        self.llm.llm_engine.add_lora(adapter)
        return adapter

    def generate(self, prompts: Prompts, lengths: Sequence[int], **sampling: Any) -> Batch:
        """The requests take turns at `sampling["adapters"]`, if there are any."""
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        chosen = list(islice(cycle(sampling.pop("adapters", ())), len(prompts))) or None
        params = [self.params(length, **sampling) for length in lengths]
        start = time.perf_counter()
        results = self.llm.generate(inputs, params, use_tqdm=False, lora_request=chosen)
        seconds = time.perf_counter() - start
        completions = [result.outputs[0] for result in results]
        cached = sum(result.num_cached_tokens or 0 for result in results)
        return Batch(seconds, [len(c.token_ids) for c in completions], cached, completions)

    def add_stream(self, request_id: str, prompt: list[int], length: int) -> None:
        params = self.params(length, output_kind=self.api.RequestOutputKind.DELTA)
        self.llm.llm_engine.add_request(request_id, {"prompt_token_ids": prompt}, params)

    def idle(self) -> bool:
        return not self.llm.llm_engine.has_unfinished_requests()

    def step(self) -> list[tuple[str, int]]:
        """Wait for the next outputs; return each stream's id and its number of new tokens."""
        outputs = self.llm.llm_engine.step()
        return [(output.request_id, len(output.outputs[0].token_ids)) for output in outputs]


class Hotloop(BatchingEngine):
    package = params_module = lora_module = "hotloop"

    def __init__(self, model: str, device: str, settings: dict[str, Any]) -> None:
        super().__init__(model, device, {"device": device} | settings)

    def describe(self) -> dict[str, Any]:
        config = self.llm.config
        return {
            "kv_cache_tokens": config.num_blocks * config.block_size,
            "block_size": config.block_size,
            "max_num_seqs": config.max_num_seqs,
            "max_num_batched_tokens": config.max_num_batched_tokens,
            "async_scheduling": config.async_scheduling,
            "prefix_caching": config.enable_prefix_caching,
            "max_cudagraph_size": max(config.graph_sizes, default=0),
        }

    def close(self) -> None:
        self.llm.shutdown()


class Vllm(BatchingEngine):
    package, params_module, lora_module = "vllm", "vllm.sampling_params", "vllm.lora.request"

    def describe(self) -> dict[str, Any]:
        config = self.llm.llm_engine.vllm_config
        cache, scheduler = config.cache_config, config.scheduler_config
        return {
            "kv_cache_tokens": cache.num_gpu_blocks * cache.block_size,
            "block_size": cache.block_size,
            "max_num_seqs": scheduler.max_num_seqs,
            "max_num_batched_tokens": scheduler.max_num_batched_tokens,
            "async_scheduling": scheduler.async_scheduling,
            "prefix_caching": cache.enable_prefix_caching,
            "max_cudagraph_size": config.compilation_config.max_cudagraph_capture_size,
            "cudagraph_mode": config.compilation_config.cudagraph_mode.name,
            "gpu_memory_utilization": cache.gpu_memory_utilization,
            "model_runner": "v2" if config.use_v2_model_runner else "v1",
        }


class Server(Engine):
    """`hotloop serve`, with a connection and a stream of text for each request."""

    def __init__(self, model: str, device: str, settings: dict[str, Any]) -> None:
        command = [sys.executable, "-m", "hotloop", "serve", model, "--port=0"]
        command += [_flag(*setting) for setting in ({"device": device} | settings).items()]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        log = self.process.stderr
        assert log is not None
        for line in log:
            sys.stderr.write(line)
            if found := re.search(r"serving .* at (\S+)$", line):
                self.url = found[1]
                threading.Thread(target=sys.stderr.writelines, args=[log], daemon=True).start()
                return
        raise RuntimeError(f"the server ended with status {self.process.wait()}")

    def generate(self, prompts: Prompts, lengths: Sequence[int], **sampling: Any) -> Batch:
        from hotloop.client.loadgen import send_requests

        options = {"temperature": 0.0, "ignore_eos": True} | sampling
        pairs = zip(prompts, lengths, strict=True)
        timings = send_requests(
            self.url, [options | {"prompt": ids, "max_tokens": length} for ids, length in pairs]
        )
        if error := next((timing.error for timing in timings if timing.error), None):
            raise RuntimeError(error)
        seconds, cached = max(t.end for t in timings), sum(t.cached_tokens for t in timings)
        return Batch(seconds, [timing.output_tokens for timing in timings], cached)

    def describe(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()


def _flag(name: str, value: Any) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


class Transformers(Engine):
    """One `generate` call on a left-padded batch, which runs as long as its longest request."""

    def __init__(self, model: str, device: str, settings: dict[str, Any]) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        config, dtype = AutoConfig.from_pretrained(model), getattr(torch, settings["dtype"])
        with torch.device(device):
            self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        with torch.no_grad():
            for weight in self.model.parameters():
                weight.uniform_(-WEIGHT_RANGE, WEIGHT_RANGE)
        self.model.generation_config.eos_token_id = None

    def generate(self, prompts: Prompts, lengths: Sequence[int], **sampling: Any) -> Batch:
        import torch

        if sampling:
            sampling = {"do_sample": True, "top_k": 0} | sampling
        width, device = max(map(len, prompts)), self.model.device
        ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        start = time.perf_counter()
        rows = self.model.generate(
            ids, attention_mask=mask, max_new_tokens=max(lengths), pad_token_id=0, **sampling
        ).tolist()
        seconds = time.perf_counter() - start
        wanted = zip(rows, lengths, strict=True)
        return Batch(seconds, [len(row[width : width + length]) for row, length in wanted])

    def describe(self) -> dict[str, Any]:
        return {"attention": self.model.config._attn_implementation}


ENGINES: dict[str, type[Hotloop | Server | Vllm | Transformers]] = {
    "hotloop": Hotloop,
    "server": Server,
    "vllm": Vllm,
    "transformers": Transformers,
}
