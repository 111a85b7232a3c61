"""Image parts through the openai SDK and a real server, whose core may die."""

import openai
import pytest

from tests.images.support import IMAGE, data_url, picture, prompt
from tests.server.support import CHAT, error_of, serving

PICTURE = picture(50, 30)
PROMPT = prompt(f"user: [{IMAGE}]What?\nassistant:", PICTURE)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    PICTURE.save(folder / "a.png")
    flags = ("--allowed-local-media-path", folder, "--limit-mm-per-prompt", '{"image": 1}')
    with serving(folder, tiny("qwen2_5_vl")[0], *flags, "--served-model-name", "m") as server:
        server.file = (folder / "a.png").as_uri()
        yield server


def asking(*urls, text="What?", **more):
    parts = [{"type": "image_url", "image_url": {"url": url, **more}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def expected_of(reference, tokens):
    ids, logprobs = reference.logprobs(PROMPT, tokens)
    logprobs[:, reference.model.config.image_token_id] = -1e9
    return ids, logprobs.argmax(1).tolist()


def options(reference):
    barred = {"logit_bias": {reference.model.config.image_token_id: -100}, "ignore_eos": True}
    return {"model": "m", "temperature": 0, "extra_body": barred | {"return_token_ids": True}}


def test_chat_responses_and_tokenize_agree_with_transformers(server, qwen):
    common = options(reference := qwen[1])
    for url in (data_url(PICTURE), server.file):
        reply = server.sdk.chat.completions.create(
            messages=asking(url), max_tokens=6, n=2, **common
        )
        tokens = reply.choices[1].token_ids
        assert (reply.prompt_token_ids, tokens) == expected_of(reference, tokens)
    assert server.ok("/tokenize", messages=asking(url))["tokens"] == reply.prompt_token_ids

    parts = [{"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}]
    given = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What?"}]}]
    del common["extra_body"]["return_token_ids"]
    response = server.sdk.responses.create(input=given, max_output_tokens=6, **common)
    assert response.output_text == reply.choices[0].message.content
    assert response.usage.input_tokens == reply.usage.prompt_tokens

    smaller = server.ok(
        CHAT, messages=asking(url), mm_processor_kwargs={"max_pixels": 400}, max_tokens=1
    )
    assert smaller["usage"]["prompt_tokens"] < reply.usage.prompt_tokens
    assert "hotloop:mm_cache_hits_total" in server.http.get("/metrics").text


def test_bad_images_are_400s_that_name_the_field(server):
    for messages, words in (
        (asking(server.url + "/health"), "allowed_media_domains"),
        (asking("data:image/png;base64,AAAA"), "none of the formats"),
        (asking(server.file, server.file), "limit_mm_per_prompt"),
        (asking(server.file, text=IMAGE), "2 image placeholders"),
        (asking(text=IMAGE), "no image fills"),
        (asking(server.file, detail="low"), "detail"),
        ([{"role": "assistant", "refusal": asking(server.file)[0]["content"]}], "must be text"),
        (asking(None), "needs its image"),
        (asking(5), "must be a PIL image"),
    ):
        error = error_of(server.post(CHAT, messages=messages), 400)
        assert words in error["message"] and error["param"] == "messages"
    given = [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]
    with pytest.raises(openai.BadRequestError, match="needs its image"):
        server.sdk.responses.create(model="m", input=given)


@pytest.mark.slow
def test_a_stream_keeps_its_image_through_a_crash(server, qwen):
    request = {"messages": asking(server.file), "max_tokens": 400, **options(qwen[1])}
    core, tokens = server.core, []
    for chunk in server.sdk.chat.completions.create(stream=True, **request):
        if not tokens and (getattr(chunk.choices[0], "token_ids", None)):
            core.kill()
        tokens += getattr(chunk.choices[0], "token_ids", None) or []
    assert len(tokens) == 400 and server.core.pid != core.pid
    assert tokens == expected_of(qwen[1], tokens)[1]
    assert server.probe()["stats"]["generated_tokens"]  # the new core had some of them to make
