"""The command line: `python -m bench run | report | chart | loop | overhead`."""

import argparse
import json
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench import chart, hardware, report, results
from bench.engines import ENGINES
from bench.plan import plan_starts
from bench.runner import Run
from bench.shape import Shape, shape_names
from bench.workloads import WORKLOADS

PEERS = [engine for engine in ENGINES if engine != "hotloop"]


def run(args: argparse.Namespace) -> int:
    shape, workloads = Shape.load(args.shape), list(dict.fromkeys(args.workloads))
    kind = args.device or ("cuda" if hardware.gpu_name() else "cpu")
    peer = args.peer or ("vllm" if kind == "cuda" else "transformers")
    engines = list(dict.fromkeys(args.engines or ["hotloop", peer]))
    overrides = args.engine_args | (
        {"quantization": args.quantization} if args.quantization else {}
    )
    warm_starts = 1 if args.warm_starts is None else args.warm_starts
    plans = {
        engine: starts
        for engine in engines
        if (starts := plan_starts(engine, shape, kind, workloads, overrides, warm_starts))
    }
    _check_options(args, list(plans), kind, overrides)
    variant = " ".join(f"{k}={v}" for k, v in args.engine_args.items() if k != "quantization")
    label = variant if args.label is None else args.label
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()
    results.read([args.out])  # Refuse a file of another kind before any engine starts.
    device = hardware.find_device(kind)
    this = Run(shape, device, label, args.repeats, args.out, args.cache_dir, args.peer_path)
    for engine, starts in plans.items():
        this.measure(engine, starts)
    print(f"\n{report.markdown(this.records())}")
    return int(any(record.error for record in this.records()))


def _check_options(
    args: argparse.Namespace, engines: list[str], kind: str, overrides: dict[str, Any]
) -> None:
    for name in args.workloads:
        if not set(WORKLOADS[name].engines) & set(engines):
            raise ValueError(f"{name} runs only on {' and '.join(WORKLOADS[name].engines)}")
    if args.warm_starts is not None and "startup" not in args.workloads:
        raise ValueError("--warm-starts needs the startup workload")
    if kind == "cuda" and not hardware.gpu_name():
        raise ValueError("--device cuda needs a GPU, and the driver shows none")
    if kind == "cpu" and "vllm" in engines:
        raise ValueError("vllm is measured on a GPU only; on a CPU the peer is transformers")
    if overrides and "transformers" in engines:
        raise ValueError(f"transformers cannot honour {list(overrides)}; use --engines hotloop")
    if overrides.keys() & {"model", "device"}:
        raise ValueError("--engine-args cannot name the model or the device; each has an argument")
    if args.peer_path and not args.peer_path.is_dir():
        raise ValueError(f"--peer-path {args.peer_path} is not a folder")
    path = [str(args.peer_path)] if args.peer_path else []
    for peer in set(engines) - {"hotloop", "server"}:
        if not (PathFinder.find_spec(peer, path) or find_spec(peer)):
            raise ValueError(f"{peer} cannot be imported; give --peer-path, or --engines hotloop")


def show_report(args: argparse.Namespace) -> int:
    print(report.markdown(results.read(args.files), args.pool))
    return 0


def draw_chart(args: argparse.Namespace) -> int:
    chart.draw(results.read(args.files), args.out, args.label, args.pool)
    return 0


def time_loop(args: argparse.Namespace) -> int:
    from bench import loop  # `run` keeps Hotloop out of this process.

    print(loop.markdown(args.steps, args.repeats))
    return 0


def time_overhead(args: argparse.Namespace) -> int:
    from bench import overhead

    print(overhead.markdown(args.repeats, args.idle_seconds))
    return 0


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except json.JSONDecodeError:
        pass
    raise argparse.ArgumentTypeError(f"must be a JSON object, got {text!r}")


def _path(text: str) -> Path:
    return Path(text).resolve()


def _add_run(commands: Any) -> None:
    listing = "\n".join(f"  {name:18}{workload.summary}" for name, workload in WORKLOADS.items())
    parser = commands.add_parser(
        "run",
        help="measure Hotloop and a peer",
        epilog=f"workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(command=run)
    add = parser.add_argument
    add("shape", help=f"{', '.join(shape_names())}, or a folder with a config.json")
    add("workloads", nargs="+", choices=WORKLOADS, metavar="workload", help="listed below")
    who = parser.add_mutually_exclusive_group()
    who.add_argument("--peer", choices=PEERS, help="default: vllm on a GPU, else transformers")
    who.add_argument("--engines", nargs="+", choices=ENGINES, help="run exactly these")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--out", type=_path, default="build/results.jsonl", help="append here (%(default)s)")
    add("--repeats", type=_positive, help="timed runs of each workload (default: 3, long ones 1)")
    add("--warm-starts", type=_count, help="further processes that time startup (default: 1)")
    add("--quantization", choices=["fp8"])
    add("--engine-args", type=_json_object, default={}, help="further LLM arguments, as JSON")
    add("--label", help="names a variant in reports (default: the --engine-args)")
    add("--peer-path", type=_path, help="a folder for the peer's PYTHONPATH")
    add("--cache-dir", type=_path, help="keeps compile caches between commands (default: cold)")


def _add_readers(commands: Any) -> None:
    table = commands.add_parser("report", help="print saved results as Markdown")
    table.set_defaults(command=show_report)
    picture = commands.add_parser("chart", help="draw speed relative to the peer")
    picture.set_defaults(command=draw_chart)
    picture.add_argument("--out", type=Path, default="docs/speed.svg", help="default: %(default)s")
    picture.add_argument("--label", default="", help="draw this variant instead")
    for parser in (table, picture):
        parser.add_argument("files", nargs="+", type=Path)
        parser.add_argument("--pool", action="store_true", help="use every run, not the latest")


def _add_loop(commands: Any) -> None:
    parser = commands.add_parser("loop", help="time the engine loop against a null executor")
    parser.set_defaults(command=time_loop)
    parser.add_argument("--steps", type=_positive, default=1000, help="default: %(default)s")
    parser.add_argument("--repeats", type=_positive, default=3, help="default: %(default)s")


def _add_overhead(commands: Any) -> None:
    parser = commands.add_parser("overhead", help="time the import, an idle engine and a crash")
    parser.set_defaults(command=time_overhead)
    parser.add_argument("--repeats", type=_positive, default=3, help="default: %(default)s")
    parser.add_argument("--idle-seconds", type=_positive, default=5, help="default: %(default)s")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench")
    commands = parser.add_subparsers(required=True)
    _add_run(commands)
    _add_readers(commands)
    _add_loop(commands)
    _add_overhead(commands)
    args = parser.parse_args(argv)
    try:
        return args.command(args)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
