"""`hotloop run-batch` with a real engine."""

import asyncio
import json
import signal
import subprocess

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from hotloop import EngineArgs, SamplingParams
from hotloop.client.batch.rows import read_rows
from hotloop.client.batch.runner import Runner
from hotloop.client.cli import main
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.service import Service
from hotloop.client.server.settings import Settings
from hotloop.protocol.errors import EngineDeadError
from tests.batch.support import read, row, write
from tests.client.support import python, run, running_python, sentencepiece_tokenizer, wait_until
from tests.support.checkpoints import save_tiny

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch-model")
    sentencepiece_tokenizer().save_pretrained(folder)
    return str(save_tiny(folder))


@pytest.fixture(scope="module")
def engine(model):
    with ServedEngine(EngineArgs(model, device="cpu")) as running:
        yield running


def command(model, source, output, *flags):
    files = ["-i", source, "-o", output]
    return ["-m", "hotloop", "run-batch", *files, "--model", model, "--device", "cpu", *flags]


def test_every_row_of_a_messy_file_gets_its_one_outcome(model, tmp_path):
    tools = [{"type": "function", "function": {"name": "now"}}]
    (template := tmp_path / "template").write_text("{{ tools | tojson }}{{ messages[0].content }}")
    rows = [
        row("chat", CHAT, model="tiny", messages=HELLO, max_tokens=3, n=2),
        row("text"),
        row("response", "/v1/responses", input="hello", max_output_tokens=16),
        row("call", CHAT, messages=HELLO, tools=tools, tool_choice=tools[0], seed=0),
        "",
        "{broken",
        row("long", prompt="hello " * 600),
        row("stream", prompt="hello", stream=True),
        row("model", prompt="hello", model="other"),
        row("text"),
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n".join(rows), encoding="utf-16")
    flags = ["--served-model-name", "tiny", "--chat-template", template]
    done = python(*command(model, source, output, *flags))
    assert done.returncode == 0, done.stderr
    assert "finished: 9 of 9 rows done, 5 of them failed" in done.stderr

    good = {o["custom_id"]: o["response"]["body"] for o in read(output) if o["error"] is None}
    assert len(ChatCompletion.model_validate(good["chat"]).choices) == 2
    assert Completion.model_validate(good["text"]).usage.prompt_tokens == 2
    assert Response.model_validate(good["response"]).model == "tiny"
    assert good["call"]["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "now"
    bad = {
        o["error"]["line"]: (o["custom_id"], o["response"] and o["response"]["status_code"])
        for o in read(output)
        if o["error"] and o["error"]["message"].startswith(f"line {o['error']['line']}: ")
    }
    no_request = (None, None)
    expected = {7: ("long", 400), 8: ("stream", 400), 9: ("model", 404)}
    assert bad == expected | {6: no_request, 10: no_request}

    before = output.read_bytes()
    assert main(list(map(str, command(tmp_path / "no model", source, output, *flags)[2:]))) == 0
    assert output.read_bytes() == before


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_replies_of_the_library(model, engine, tmp_path):
    options = [{"seed": n, "max_tokens": 4 + n, "ignore_eos": True} for n in range(24)]
    rows = [row(str(n), prompt="hello", **each) for n, each in enumerate(options)]
    output = tmp_path / "out.jsonl"
    # The input stays open, so these outcomes show that it is read lazily and answered as it goes.
    for how, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        output.unlink(missing_ok=True)
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        with running_python(*command(model, "-", output), **pipes) as process:
            print(*rows[:8], sep="\n", file=process.stdin, flush=True)
            wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 3, 120)
            process.send_signal(how)
            assert process.wait(60) == status
            assert "Traceback" not in process.stderr.read()
    before = output.read_bytes()
    output.write_bytes(before + before[:50])
    done = python(*command(model, write(tmp_path / "in.jsonl", rows), output))
    assert "resuming: " in done.stderr
    assert output.read_bytes().startswith(before)

    async def text(settings):
        outputs = engine.generate("hello", SamplingParams(**settings), "reference")
        return [each async for each in outputs][-1].outputs[0].text

    async def texts():
        return await asyncio.gather(*map(text, options))

    found = [
        (int(o["custom_id"]), o["response"]["body"]["choices"][0]["text"]) for o in read(output)
    ]
    assert sorted(found) == list(enumerate(run(texts())))


def answer(engine, path, rows, window, max_sequences=100, record=lambda outcome: None):
    """The outcomes, and at each of them how many rows had been read and not answered."""
    taken, done, ahead = [], [], []

    def note(outcome):
        ahead.append(len(taken) - len(done))
        done.append(outcome)
        record(outcome)

    async def go(file):
        service = Service(engine, Settings(max_num_queued_reqs=max_sequences))
        runner = Runner(service, window, note)
        await runner.run(taken.append(each) or each for each in read_rows(file))

    with write(path, rows).open("rb") as file:
        run(go(file))
    return done, ahead


def test_the_window_is_filled_and_not_passed(engine, tmp_path):
    rows = [row(str(n), prompt="hello", max_tokens=50, ignore_eos=True) for n in range(24)]
    done, ahead = answer(engine, tmp_path / "in", rows, window=8)
    assert len(done) == 24
    assert max(ahead) == 8 + 1  # the reader holds one


def test_rows_with_many_samples_wait_for_room(engine, tmp_path):
    rows = [row(str(n), prompt="hello", max_tokens=2, n=3) for n in range(10)]
    done, _ = answer(engine, tmp_path / "in", rows, window=8, max_sequences=4)
    assert [outcome.response.status_code for outcome in done] == [200] * 10


def test_rows_get_no_outcome_from_a_dead_engine(model, tmp_path):
    rows = [row("short"), *(row(str(n), prompt="a", max_tokens=400, ignore_eos=True) for n in "ab")]
    written = []
    with ServedEngine(EngineArgs(model, device="cpu")) as doomed, pytest.raises(EngineDeadError):

        def record(outcome):
            written.append(outcome.custom_id)
            doomed.shutdown()

        answer(doomed, tmp_path / "in", rows, window=2, record=record)
    assert written == ["short"]


@pytest.mark.slow
def test_the_files_are_checked_before_the_model_and_kept_if_it_fails(tmp_path, capsys):
    source, output = write(tmp_path / "in.jsonl", [row("a")]), write(tmp_path / "out", ["mine"])
    assert main(["run-batch", "-i", str(source), "-o", str(source), str(tmp_path)]) == 1
    assert "is the input file" in capsys.readouterr().err
    assert json.loads(source.read_text())["custom_id"] == "a"
    assert python(*command(tmp_path, source, output, "--overwrite")).returncode == 1
    assert output.read_text() == "mine\n"
