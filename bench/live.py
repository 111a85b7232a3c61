"""Sleep and weight updates on a shape with random weights: memory freed, and time taken.

Run `python -m bench.live`. On a GPU, memory is the whole device's, so nothing else may use it.
On a CPU it is the engine process's, and level 1 has nowhere to move the weights to.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.report import spread, table
from bench.shape import WEIGHT_RANGE, Shape, shape_names
from hotloop import LLM, SamplingParams


@dataclass
class Figures:
    freed: dict[int, list[float]] = field(default_factory=lambda: {1: [], 2: []})
    """By level, the share of what the engine took."""
    sleep: dict[int, list[float]] = field(default_factory=lambda: {1: [], 2: []})
    wake: dict[int, list[float]] = field(default_factory=lambda: {1: [], 2: []})
    update: list[float] = field(default_factory=list)
    same_output: bool = True
    same_graphs: bool = True


def gpu_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def used_bytes(pid: int, device: str) -> int:
    if device == "cuda":
        return gpu_bytes()
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def fingerprint(llm: LLM) -> Any:
    """Random weights may give the same tokens whatever they are, but not the same logprobs."""
    llm.reset_prefix_cache()
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=2)
    (output,) = llm.generate([list(range(100, 164))], params, use_tqdm=False)
    return output.outputs[0].logprobs


def graphs_of(llm: LLM) -> Any:
    def identities(worker: object) -> list[int]:
        gc.unfreeze()  # or what start-up made would not be listed
        found = sorted(id(each) for each in gc.get_objects() if type(each) is torch.cuda.CUDAGraph)
        gc.freeze()
        return found

    (graphs,) = llm.collective_rpc(identities)
    if llm.config.graph_sizes and not graphs:
        raise RuntimeError("found none of the engine's graphs")
    return graphs


def measure(shape: Shape, device: str, repeats: int, **options: Any) -> Figures:
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    trained = {
        name: torch.empty(size, dtype=dtype, device=device).uniform_(-WEIGHT_RANGE, WEIGHT_RANGE)
        for name, size in shape.tensors().items()
    }
    if device == "cuda":  # the trainer's copy shares the GPU
        share = sum(t.nbytes for t in trained.values()) / torch.cuda.mem_get_info()[1]
        options = {"gpu_memory_utilization": 0.9 - share} | options
    figures, before = Figures(), gpu_bytes() if device == "cuda" else 0
    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "enable_sleep_mode": True}
    with LLM(str(shape.folder), device=device, dtype=str(dtype)[6:], **options) as llm:
        dummy, graphs = fingerprint(llm), graphs_of(llm)
        pid = llm.collective_rpc("get_worker_info")[0]["pid"]
        llm.update_weights(trained)
        expected = fingerprint(llm)
        if expected == dummy:
            raise RuntimeError("the update did not change the model's output")
        llm.sleep()  # not timed: it waits for the host's buffer to be pinned
        llm.wake_up()
        for level in (1, 2) * repeats:
            awake = used_bytes(pid, device)
            figures.sleep[level].append(seconds(partial(llm.sleep, level)))
            figures.freed[level].append((awake - used_bytes(pid, device)) / (awake - before))
            figures.wake[level].append(seconds(llm.wake_up))
            if level == 2:
                figures.update.append(seconds(partial(llm.update_weights, trained)))
            figures.same_output &= fingerprint(llm) == expected
        figures.same_graphs = graphs_of(llm) == graphs
    return figures


def markdown(figures: Figures) -> str:
    rows = []
    for level in (1, 2):
        freed = f"{statistics.median(figures.freed[level]):.1%}"
        rows += [
            [f"Level {level}: memory freed", freed, "at least 95%"],
            [f"Level {level}: sleep, s", spread(figures.sleep[level]), ""],
            [f"Level {level}: wake, s", spread(figures.wake[level]), "under 1"],
        ]
    rows += [
        ["Update of every tensor, s", spread(figures.update), "under 1"],
        ["Output unchanged", str(figures.same_output), "True"],
        ["No graph recaptured", str(figures.same_graphs), "True"],
    ]
    return table(["Measure", "Result", "Target on a GPU"], rows)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    default = "llama-3.1-8b" if device == "cuda" else "smollm2-135m"
    parser.add_argument("--shape", default=default, help=f"a folder, or one of {shape_names()}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    shape = Shape.load(options.shape)
    figures = measure(shape, device, options.repeats, max_model_len=min(shape.max_positions, 4096))
    print(f"### Sleep and updates: {shape.name} on {device}\n\n{markdown(figures)}")


if __name__ == "__main__":
    main()
