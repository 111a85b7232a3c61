"""The `hotloop` command."""

import io
import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotloop
from hotloop import EngineArgs, ProfilerConfig
from hotloop.client import cli
from hotloop.client.cli import flags
from tests.client.support import python
from tests.support.checkpoints import SMOLLM

QUICK = ["--device", "cpu", "--no-multiprocess", "--temperature", "0"]


def test_every_kind_of_engine_argument_has_a_flag():
    options = cli._parse(
        [
            *("generate", "model", "--no-enable-prefix-caching", "--max-model-len", "-1"),
            *("--gpu-memory-utilization", "0.5", "--block-size", "32", "--dtype", "half"),
            *("--cudagraph-capture-sizes", "1", "8", "--hf-overrides", '{"a": 1}'),
            *("--profiler-config", '{"profiler": "cuda"}', "--revision", "v1", "a prompt"),
        ]
    )
    assert options.prompts == ["a prompt"]
    assert flags.engine_args(options) == EngineArgs(
        "model",
        enable_prefix_caching=False,
        max_model_len=-1,
        gpu_memory_utilization=0.5,
        block_size=32,
        dtype="half",
        cudagraph_capture_sizes=[1, 8],
        hf_overrides={"a": 1},
        profiler_config=ProfilerConfig("cuda"),
        revision="v1",
    )


def test_generate_streams_one_prompt(reciter, capsys):
    assert cli.main(["generate", reciter, *QUICK, "--stop", " blue", "Colours:"]) == 0
    assert capsys.readouterr().out == "red green\n"


def test_generate_runs_the_lines_of_stdin_as_a_batch(reciter, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Colours:\r\n\nMood\n"))
    assert cli.main(["generate", reciter, *QUICK, "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["prompt"], row["text"]) for row in rows] == [
        ("Colours:", "red green blue"),
        ("Mood", "🦩 today"),
    ]


@pytest.mark.parametrize(
    ("given", "name", "value"),
    [
        ("--max_model_len 32k", "max_model_len", 32_000),
        ("--max-model-len=32K", "max_model_len", 32_768),
        ("--max-model-len auto", "max_model_len", -1),
        ("--max-model-len -1", "max_model_len", -1),
        ("--kv-cache-memory-bytes 2.3g", "kv_cache_memory_bytes", 2_300_000_000),
        ("--tokenizer=my_tokenizer", "tokenizer", "my_tokenizer"),
        ("-tp 1 -dp 2", "data_parallel_size", 2),
    ],
)
def test_vllms_spellings_of_flags_are_understood(given, name, value):
    options = cli._parse(["serve", "my_model", *given.split()])
    assert getattr(flags.engine_args(options), name) == value


def test_chat_remembers_the_conversation(reciter, capsys, monkeypatch):
    """The template ends in "Mood" only if it is given the system prompt and the first turn."""
    template = (
        "{{ 'Mood' if messages | map(attribute='content') | join('/') == "
        "'be brief/one/red green blue/two' else 'Colours:' }}"
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    options = ["--chat-template", template, "--system-prompt", "be brief"]
    assert cli.main(["chat", reciter, *QUICK, *options]) == 0
    assert capsys.readouterr().out == "red green blue\n🦩 today\n"


@pytest.mark.slow
def test_a_quick_chat_with_a_real_model_equals_transformers():
    question = "What is the capital of France?"
    options = ["--device", "cpu", "--temperature", "0", "--max-tokens", "12"]
    result = python("-m", "hotloop", "chat", SMOLLM, "--quick", question, *options)
    assert result.returncode == 0, result.stderr

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    reply = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0]
    expected = tokenizer.decode(reply[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert result.stdout == expected + "\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "/absent/model", "a", "--no-multiprocess"], "not a folder"),
        (["generate", "model", "a", "--top-p", "7"], "top_p"),
        (["generate", "model", "a", "--max-num-seqs", "0"], "max_num_seqs"),
        (["generate", "model", "a", "--hf-overrides", "{"], "not valid JSON"),
        (["chat", "model", "--max-model-length", "9"], "--max-model-length"),
        ([], "COMMAND"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(arguments, cause):
    result = python("-m", "hotloop", *arguments)
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == hotloop.__version__ + "\n"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("--max-model-length=9", "--max-model-length=9; the nearest flag is --max-model-len (see"),
        ("--swap-space 4", "--swap-space 4 (see"),
    ],
)
def test_an_unknown_flag_gets_a_suggestion_only_if_one_is_near(given, said, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["serve", "model", *given.split()])
    assert said in capsys.readouterr().err
