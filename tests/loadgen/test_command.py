"""`hotloop bench serve`, against a mock and against a real server."""

import json
import socket
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer

from hotloop.client.cli import main
from hotloop.client.loadgen import Target, probe, send_requests
from hotloop.client.loadgen.prompts import random_prompts
from tests.client.support import sentencepiece_tokenizer
from tests.server.support import serving
from tests.support.checkpoints import SMOLLM, save_tiny


def bench(url, *flags):
    return main(["bench", "serve", "--base-url", url, "--num-prompts", "6", *map(str, flags)])


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A server that sends several tokens in a chunk, and the folder of its model."""
    folder = tmp_path_factory.mktemp("loadgen")
    sentencepiece_tokenizer().save_pretrained(folder)
    model = save_tiny(folder)
    with serving(folder, model, "--stream-interval", 4, key="the-key", module="hotloop") as server:
        yield server.url, model


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_a_real_server_is_measured_saved_and_plotted(real, backend, tmp_path, capsys):
    url, model = real
    flags = ["--backend", backend, "--api-key", "the-key", "--tokenizer", model]
    flags += ["--random-input-len", 20, "--random-output-len", 17, "--request-rate", 50]
    flags += ["--result-dir", tmp_path / "new", "--result-filename", "r.json", "--save-detailed"]
    assert bench(url, *flags, "--plot", tmp_path / "p.png", "--metric-percentiles", "99.9") == 0
    saved = (tmp_path / "new" / "r.json").read_text()
    result = json.loads(saved)
    assert (result["version"], result["completed"], result["failed"]) == (1, 6, 0)
    assert result["total_output_tokens"] == 6 * 17
    assert backend == "openai-chat" or result["total_input_tokens"] == 6 * 20
    assert all(max(request["chunk_tokens"]) >= 4 for request in result["requests"])
    assert result["settings"]["model"] == str(model)
    assert "the-key" not in saved
    assert f"{result['p99.9_ttft_ms']:,.2f}" in capsys.readouterr().out
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_token_id_prompts_get_their_own_counts(real):
    bodies = [{"prompt": [5] * n, "max_tokens": 3 * n, "ignore_eos": True} for n in range(1, 9)]
    *timings, bad = send_requests(Target(real[0], "the-key"), [*bodies, {"prompt": [-1]}])
    assert [(t.prompt_tokens, t.output_tokens) for t in timings] == [
        (n, 3 * n) for n in range(1, 9)
    ]
    assert bad.status == 400


def test_a_refused_trial_ends_the_run_with_the_servers_reason(real, capsys):
    assert bench(real[0]) == 1
    assert "pass --api-key" in capsys.readouterr().err
    assert bench(real[0], "--api-key", "the-key", "--random-input-len", 600) == 1
    assert "a trial request failed: HTTP 400: prompt" in capsys.readouterr().err


def test_flags_reach_the_server_which_may_refuse_running_usage(mock):
    mock.refused = {"continuous_usage_stats"}
    flags = ["--endpoint", "/v1/chat/completions", "--header", "X-Team=a=b", "--no-ignore-eos"]
    flags += ["--temperature", 0, "--extra-body", '{"priority": 2}', "--num-warmups", 2]
    flags += ["--input-len", 10, "--random-range-ratio", 0.5, "--random-prefix-len", 30]
    assert bench(mock.url + "/proxy/v1/", *flags) == 0
    assert len(mock.seen) == 2 + 2 + 6
    prompts = [body.pop("messages")[0]["content"].split() for _, _, body, _ in mock.seen[1:]]
    assert len({tuple(words[:30]) for words in prompts}) == 1
    assert len(set(map(tuple, prompts))) == 9
    assert all(35 <= len(words) <= 45 for words in prompts)
    path, headers, body, _ = mock.seen[-1]
    assert (path, headers["x-team"]) == ("/proxy/v1/chat/completions", "a=b")
    assert 64 <= body.pop("max_completion_tokens") <= 192
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert body == {"model": "mock", "temperature": 0, "priority": 2, **streaming}


def test_only_a_seed_repeats_the_prompts(mock):
    runs = []
    for flags in (["--seed", 0], ["--seed", 0], [], []):
        mock.seen.clear()
        assert bench(mock.url, *flags) == 0
        runs.append({body["prompt"] for _, _, body, _ in mock.seen})
    assert runs[0] == runs[1]
    assert runs[2].isdisjoint(runs[3])


@pytest.mark.parametrize("own_words", [True, False])
def test_prompts_have_the_lengths_asked_for(own_words):
    tokenizer, lengths = AutoTokenizer.from_pretrained(SMOLLM), [1, 2, 50, 3000]
    prompts = random_prompts(np.random.default_rng(0), lengths, 7, tokenizer if own_words else None)
    assert [len(tokenizer.encode(prompt)) - 7 for prompt in prompts] == lengths


def test_what_would_lose_the_results_is_refused_before_any_request(
    mock, tmp_path, capsys, monkeypatch
):
    for flags, says in [
        (["--result-filename", tmp_path], "cannot write"),
        (["--plot", tmp_path / "plot.txt"], "must end in"),
        (["--port", mock.server_port], "cannot be combined"),
    ]:
        assert bench(mock.url, *flags) == 1
        assert says in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert bench(mock.url, "--plot", tmp_path / "plot.png") == 1
    assert "hotloop[plot]" in capsys.readouterr().err
    assert not mock.seen


@pytest.mark.parametrize(
    "flag", ["--request-rate=nan", "--num-prompts=0", "--metric-percentiles=101", "--extra-body=[]"]
)
def test_a_bad_value_names_its_flag(mock, flag, capsys):
    with pytest.raises(SystemExit):
        bench(mock.url, flag)
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_a_server_that_is_not_there_is_one_clear_error(capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert bench(f"http://127.0.0.1:{deaf.getsockname()[1]}") == 1
    assert "cannot reach" in capsys.readouterr().err


def test_the_latencies_to_print_can_be_chosen(mock, capsys):
    assert bench(mock.url, "--percentile-metrics", "ttft,e2el") == 0
    printed = capsys.readouterr().out
    assert "End-to-end" in printed
    assert "Inter-token" not in printed


def test_a_server_that_never_answers_is_not_awaited_for_an_hour(capsys, monkeypatch):
    monkeypatch.setattr(probe, "_REPLY_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert bench(f"http://127.0.0.1:{mute.getsockname()[1]}") == 1
    assert "no reply" in capsys.readouterr().err
