"""The real whisper-tiny on generated speech: against transformers, and through the openai SDK."""

import asyncio
import json
import re

import httpx
import openai
import pytest
import torch
from jsonschema import Draft202012Validator

from hotloop import LLM, AsyncLLM, EngineArgs, SamplingParams
from hotloop.client.server import limits
from hotloop.protocol.errors import InvalidRequestError
from tests.client.support import wait_until
from tests.server.support import CHAT, COMPLETIONS, HELLO, error_of, serving
from tests.speech.sounds import SAID, clip, encoded, path_of, talk, words
from tests.speech.support import WHISPER_TINY, heard, tokens_of

PATH, TRANSLATE = "/v1/audio/transcriptions", "/v1/audio/translations"
FILE = {"file": path_of("morning").read_bytes()}
WHOLE = SamplingParams(temperature=0, max_tokens=None)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--served-model-name", "whisper", "--max-num-seqs", 8)
    with serving(tmp_path_factory.mktemp("speech"), WHISPER_TINY, *flags, key="key") as server:
        yield server


@pytest.fixture(scope="module")
def long_talk():
    samples, said, starts = talk(7)
    assert len(samples) > 30 * 16_000
    return ("talk.mp3", encoded(samples, "mp3", "libmp3lame", 44_100, "stereo")), said, starts


def test_the_tokens_are_those_of_transformers():
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    audio, processor = clip("german"), WhisperProcessor.from_pretrained(WHISPER_TINY)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER_TINY)
    with torch.no_grad():
        features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
        options = {"encoder_outputs": model.model.encoder(features)}
    options |= {"force_unique_generate_call": True}
    plain = model.generate(**options)[0].tolist()
    timed = model.generate(**options, language="de", return_timestamps=True)[0].tolist()

    prompt = {"prompt": "<|startoftranscript|>", "multi_modal_data": {"audio": (audio, 16_000)}}
    with LLM(WHISPER_TINY, dtype="float32", multiprocess=False, max_num_seqs=2) as llm:
        results = llm.generate([prompt, heard(timed[:3], audio)], WHOLE, use_tqdm=False)
        assert tokens_of(results) == [plain[1:], timed[3:]]
        assert results[0].outputs[0].text.strip() == SAID["german"]
        found = llm.transcribe(path_of("german"))
        assert (found.text, found.language) == (SAID["german"], "de")
        with pytest.raises(InvalidRequestError, match="supports transcription"):
            llm.chat(HELLO)
        with pytest.raises(InvalidRequestError, match=r"but not 'embed'$"):
            llm.embed("Hello")
        samples, said, _ = talk(2)
        whole, cut = (
            llm.transcribe(samples, language="en", sampling_params=SamplingParams(**params))
            for params in ({"temperature": 0}, {"temperature": 0, "max_tokens": 3})
        )
        assert len(whole.segments[0].token_ids) > 15 and words(whole.text) == said
        assert [each.segments[0].is_cut for each in (whole, cut)] == [False, True]

    # The audio of two requests takes 750 of the blocks.
    cramped = {"block_size": 4, "num_gpu_blocks_override": 755, "max_num_batched_tokens": 3}
    cramped |= {"max_num_seqs": 2, "max_model_len": 28, "multiprocess": False}
    with LLM(WHISPER_TINY, dtype="float32", **cramped) as llm:
        results = llm.generate([heard(plain[:6], audio), heard(timed[:3], audio)] * 2, WHOLE)
        assert tokens_of(results) == [plain[6:], timed[3:]] * 2
        assert llm.get_stats().preemptions and llm.get_stats().cached_tokens


@pytest.mark.slow
def test_a_long_stereo_mp3_loses_and_doubles_no_word(server, long_talk):
    file, said, starts = long_talk
    create = server.sdk.audio.transcriptions.create
    reply = create(file=file, model="whisper", response_format="verbose_json")
    assert (words(reply.text), reply.language) == (said, "en")
    assert reply.duration == pytest.approx(starts[-1] + 5.2, abs=0.5)
    assert [segment.start for segment in reply.segments] == pytest.approx(list(starts), abs=1.5)
    assert all(each.end > each.start + 1 and each.avg_logprob < 0 for each in reply.segments)
    assert len(reply.segments) > 2

    *deltas, done = create(file=file, model="whisper", language="en", stream=True)
    assert "".join(each.delta for each in deltas) == done.text and words(done.text) == said
    assert len(deltas) > 2


def test_every_format_is_as_documented(server):
    document = server.http.get("/openapi.json").json()
    operation = document["paths"][PATH]["post"]
    assert list(operation["requestBody"]["content"]) == ["multipart/form-data"]
    replies = {}
    for name in ("json", "verbose_json", "text", "srt", "vtt"):
        reply = server.http.post(PATH, files=FILE, data={"response_format": name, "language": "en"})
        kind = reply.headers["content-type"].partition(";")[0]
        schema = operation["responses"]["200"]["content"][kind]["schema"]
        replies[name] = json.loads(reply.text) if "json" in name else reply.text
        Draft202012Validator(schema | {"components": document["components"]}).validate(
            replies[name]
        )
    assert words(replies["text"]) == words(replies["json"]["text"]) == words(SAID["morning"])
    assert re.match(r"1\n00:00:00,\d{3} --> 00:00:0[12],\d{3}\nGood morning", replies["srt"])
    assert re.match(r"WEBVTT\n\n00:00:00\.\d{3} --> 00:00:0[12]\.\d{3}\nGood", replies["vtt"])


def test_translation_prompt_and_temperature_take_effect(server):
    audio, given = server.sdk.audio, {"file": path_of("german"), "model": "whisper"}
    english = server.http.post(TRANSLATE, files={"file": given["file"].read_bytes()}).json()
    assert {"i", "have", "question"} <= set(words(english["text"]))
    given |= {"language": "de"}
    lower = audio.transcriptions.create(**given, prompt="hallo zusammen wie geht es euch heute")
    assert lower.text != SAID["german"] and "frage" in words(lower.text)
    with audio.transcriptions.create(**given, temperature=50, stream=True) as noise:
        assert next(noise).delta != "Guten"
    server.wait_for_idle()  # leaving the stream aborted it


@pytest.mark.parametrize(
    ("data", "param"),
    [
        ({"language": "klingon"}, "language"),
        ({"language": ["en", "de"]}, "language"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "stream"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"timestamp_granularities[]": "segment"}, "timestamp_granularities"),
        ({"include[]": "logprobs"}, "include"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": "7"}, "top_p"),
        ({"prompt": "<|translate|>"}, "prompt"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(server, data, param):
    assert error_of(server.http.post(PATH, files=FILE, data=data), 400)["param"] == param


def test_bad_bodies_and_other_routes_are_refused(server):
    post = server.http.post
    for files in ({"file": b"not audio"}, {"file": b""}, {"model": (None, "whisper")}):
        assert error_of(post(PATH, files=files), 400)["param"] == "file"
    assert "multipart" in error_of(post(PATH, json={}), 400)["message"]
    form = {"content-type": "multipart/form-data; boundary=b"}
    for body in (b"", b"junk", b"--b\r\n\r\nx\r\n--b--", b"--b\r\nA: b\r\n\r\ncut short"):
        assert (
            "not a valid form" in error_of(post(PATH, content=body, headers=form), 400)["message"]
        )
    error_of(post(PATH, files={"file": bytes(limits.MAX_BODY_BYTES)}), 413)
    error_of(httpx.post(server.url + PATH, files=FILE, trust_env=False), 401)
    with pytest.raises(openai.NotFoundError):
        server.sdk.audio.transcriptions.create(**FILE, model="other")
    for path, body in ((CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hi"})):
        assert "transcription" in error_of(server.post(path, **body), 400)["message"]
    server.wait_for_idle()


@pytest.mark.slow
def test_a_crash_in_the_middle_changes_no_word(server, long_talk):
    file, said, _ = long_talk
    options = {"model": "whisper", "language": "en", "stream": True}
    with server.sdk.audio.transcriptions.create(file=file, **options) as events:
        next(events)
        (core := server.core).kill()
        *_, done = events
    assert words(done.text) == said
    assert wait_until(lambda: server.core.pid != core.pid, 10)


@pytest.mark.slow
def test_the_async_client_transcribes_too():
    samples, said, _ = talk(7)

    async def main():
        async with AsyncLLM(EngineArgs(WHISPER_TINY, max_num_seqs=2)) as llm:
            return await llm.transcribe(samples, timestamps=True)

    assert words(asyncio.run(main()).text) == said


@pytest.mark.slow
@pytest.mark.parametrize(
    "saved",
    [
        {"language": "dutch", "task": "transcribe"},
        {"language": "<|nl|>", "task": "translate"},
        {"forced_decoder_ids": [[1, 50271], [2, 50358]]},
    ],
)
def test_a_fine_tuned_checkpoint_keeps_its_language_and_task(saved, tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    audio, processor = clip("german"), WhisperProcessor.from_pretrained(WHISPER_TINY)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER_TINY)
    for name, value in saved.items():
        setattr(model.generation_config, name, value)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    expected = model.generate(features, max_new_tokens=8)[0].tolist()

    short = {"sampling_params": SamplingParams(temperature=0, max_tokens=8)}
    with LLM(str(tmp_path), dtype="float32", multiprocess=False, max_num_seqs=2) as llm:
        found = llm.transcribe(audio, **short)
        assert (found.language, found.segments[0].token_ids) == ("nl", expected)
        asked = llm.transcribe(audio, language="de", task="transcribe", **short)
        assert asked.language == "de" and SAID["german"].startswith(asked.text)


@pytest.mark.slow
def test_a_server_without_the_extra_says_so_as_it_starts(server, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['python_multipart'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with serving(tmp_path, WHISPER_TINY, "--max-num-seqs", 1) as bare:
        assert "without python_multipart: pip install 'hotloop[audio]'" in bare.log
        assert "hotloop[audio]" in error_of(bare.http.post(PATH, files=FILE), 400)["message"]
    assert "hotloop[audio]" not in server.log
