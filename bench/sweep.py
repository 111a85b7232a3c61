"""Times candidate tiles on a GPU: the evidence for the rules that choose them.

    python -m bench.sweep linear:llama-3.1-8b linear:llama-3.1-8b:fp8 attention:qwen3-0.6b
    python -m bench.sweep moe:qwen3-30b-a3b moe:qwen3-30b-a3b:blocks:1,64

Candidates are compiled by one process a core first, then timed here in CUDA graphs.
"""

import argparse
import os
import subprocess
import sys
from typing import Any

from bench.sweep_attention import AttentionSweep
from bench.sweep_linear import LinearSweep
from bench.sweep_moe import MoeSweep
from hotloop.kernels import runtime


def make(spec: str, compiling: bool) -> Any:
    kind, shape, *options = spec.split(":")
    kinds = {"linear": LinearSweep, "attention": AttentionSweep, "moe": MoeSweep}
    return kinds[kind](shape, options, compiling)


def compile_share(specs: list[str], share: int, shares: int) -> None:
    for spec in specs:
        for launch in make(spec, compiling=True).launches()[share::shares]:
            try:
                with runtime.compile_only():
                    launch()
            except Exception as error:  # the timing pass reports it as a failed candidate
                print(f"{spec}: {str(error)[-200:]}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="+", help="KIND:SHAPE[:fp8][:TOKENS,...]")
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    shares = len(os.sched_getaffinity(0))
    if options.share is not None:
        return compile_share(options.specs, options.share, shares)
    command = [sys.executable, "-m", "bench.sweep", *options.specs, "--share"]
    for child in [subprocess.Popen([*command, str(share)]) for share in range(shares)]:
        child.wait()
    for spec in options.specs:
        print(f"# {spec}", flush=True)
        make(spec, compiling=False).run()


if __name__ == "__main__":
    main()
