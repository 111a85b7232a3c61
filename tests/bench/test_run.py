"""`python -m bench run`, end to end on a tiny shape."""

import subprocess
import sys

import pytest

from bench import hardware, results
from bench.__main__ import main
from bench.environment import ROOT, Environment
from bench.plan import plan_starts
from bench.runner import Run
from bench.shape import Shape

CPU = hardware.Device("cpu", "a CPU", 30e9, 127e9, 127e9)

# Stands in for a peer. The length of a request picks the way in which it fails.
FAULTY_PEER = """
import os
from types import SimpleNamespace

class LLM:
    def __init__(self, model, **settings):
        assert "enforce_eager" not in settings
        self.llm_engine = self.vllm_config = self.cache_config = self.scheduler_config = self
        self.compilation_config = self.cudagraph_mode = self

    def __getattr__(self, setting):
        return 1

    def has_unfinished_requests(self):
        return False

    def generate(self, prompts, params, use_tqdm, lora_request):
        if params[0].max_tokens == 256:
            raise MemoryError("no room")
        if params[0].max_tokens == 128:
            os._exit(9)
        outputs = [[SimpleNamespace(token_ids=[0] * one.max_tokens)] for one in params]
        return [SimpleNamespace(outputs=output, num_cached_tokens=0) for output in outputs]
"""


@pytest.fixture(autouse=True)
def installed_byte_code(monkeypatch):
    """Use the byte code beside the packages, instead of compiling torch into a new folder."""
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", "")


@pytest.mark.slow
def test_the_server_is_measured_over_http(tiny_llama, tmp_path):
    run = Run(Shape.load(tiny_llama), CPU, "", 1, tmp_path / "results.jsonl", None, None)
    run.out.touch()
    run.measure("server", plan_starts("server", run.shape, "cpu", ["mixed32"], {}, 0))
    (record,) = run.records()
    assert (record.engine, record.workload, record.error) == ("server", "mixed32", None)
    assert record.figure.median > 0
    assert not record.settings["skip_tokenizer_init"]


@pytest.mark.slow
def test_one_command_measures_hotloop_beside_transformers(tiny_llama, tmp_path):
    out = tmp_path / "results.jsonl"
    workloads = ["batch1", "startup", "largest_batch", "load", "detokenize"]
    options = ["--device=cpu", "--repeats=1", "--warm-starts=0", f"--out={out}"]
    command = [sys.executable, "-m", "bench", "run", tiny_llama, *workloads, *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    records = {(r.engine, r.workload, r.figure.name): r for r in results.read([out])}
    both = [("batch1", ""), ("batch1", "first token"), ("startup", "cold caches")]
    ours = [("kv_cache", ""), ("largest_batch", ""), ("detokenize", "")]
    ours += [("detokenize", "without it"), ("load", "plain read"), ("load", "warm caches")]
    assert records.keys() == {("hotloop", *key) for key in both + ours} | {
        ("transformers", *key) for key in both
    }
    ours, theirs = records["hotloop", "batch1", ""], records["transformers", "batch1", ""]
    assert ours.resolved["kv_cache_tokens"] >= 512
    assert ours.versions["torch"] == theirs.versions["torch"]
    assert f"{ours.figure.median / theirs.figure.median:.2f}x" in done.stdout


@pytest.fixture
def run_faulty_peer(tiny_llama, tmp_path):
    (package := tmp_path / "peer" / "vllm").mkdir(parents=True)
    (package / "__init__.py").write_text(FAULTY_PEER)
    (package / "sampling_params.py").write_text("from argparse import Namespace as SamplingParams")
    (out := tmp_path / "results.jsonl").touch()

    def run(workloads, **overrides):
        shape = Shape.load(tiny_llama)
        this = Run(shape, CPU, "", 1, out, tmp_path / "cache", package.parent)
        this.measure("vllm", plan_starts("vllm", shape, "cpu", workloads, overrides, 1))
        return [(r.workload, r.error or r.figure.name) for r in this.records()]

    return run


def test_a_failure_or_a_crash_costs_only_its_own_workload(run_faulty_peer):
    assert run_faulty_peer(["latency", "batch1", "prefill"], max_model_len=4096) == [
        ("kv_cache", ""),
        ("latency", "MemoryError: no room"),
        ("batch1", "the process ended (status 9)"),
        ("prefill", ""),
    ]


def test_an_engine_that_does_not_start_is_tried_once(run_faulty_peer):
    failure = "the engine did not start (status 1)"
    records = run_faulty_peer(["latency", "startup"], enforce_eager=True)
    assert records == [("startup", failure), ("latency", failure)]


def test_a_full_disk_fails_the_load_and_not_the_command(tiny_llama, tmp_path, monkeypatch):
    def no_space(*arguments):
        raise OSError("no space left")

    monkeypatch.setattr("bench.checkpoint.write_weights", no_space)
    monkeypatch.setattr(Environment, "compile_imports", lambda self: None)
    shape = Shape.load(tiny_llama)
    this = Run(shape, CPU, "", 1, tmp_path / "results.jsonl", None, None)
    this.measure("hotloop", plan_starts("hotloop", shape, "cpu", ["load"], {}, 0))
    (record,) = this.records()
    assert (record.workload, record.error.endswith("no space left")) == ("load", True)


def test_a_start_is_named_for_the_state_of_its_caches(run_faulty_peer):
    def caches(**overrides):
        records = run_faulty_peer(["startup"], **overrides)
        return [name for workload, name in records if workload == "startup"]

    assert caches() == ["cold caches", "warm caches"]
    assert caches() == ["warm caches", "warm caches"]
    assert caches(quantization="fp8") == ["partly warm caches", "warm caches"]


def test_only_the_peer_sees_its_path_and_both_cache_byte_code(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "peer").mkdir()
    (tmp_path / "peer" / "only_for_the_peer.py").touch()
    probe = "import sys, only_for_the_peer; sys.exit(sys.dont_write_bytecode)"
    ours, theirs = (
        Environment(engine, tmp_path / engine, tmp_path, tmp_path / "peer")
        for engine in ("hotloop", "vllm")
    )
    assert theirs.python("-c", probe) == 0
    assert ours.python("-c", probe) == 1
    assert ours.python("-c", "import sys; sys.exit(sys.dont_write_bytecode)") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("no-such-shape latency", "neither a folder"),
        ("qwen3-0.6b latency --quantization fp8", "transformers cannot honour"),
        ("qwen3-0.6b load --engines transformers", "load runs only on hotloop"),
        ("qwen3-0.6b latency --warm-starts 2", "needs the startup workload"),
        ("qwen3-0.6b latency --peer vllm", "on a GPU only"),
        ("qwen3-0.6b latency --repeats 0", "at least 1"),
        ("qwen3-0.6b latency --engine-args [1]", "JSON object"),
        ("smollm2-135m long_context", "needs a context"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["run", *arguments.split(), "--device=cpu", f"--out={tmp_path / 'results.jsonl'}"])
    assert message in capsys.readouterr().err
