"""The pooling routes, through the openai SDK and plain HTTP to a real server, and from a file."""

import base64
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import httpx
import numpy as np
import openai
import pytest
from jsonschema import Draft202012Validator
from transformers import AutoTokenizer

from hotloop.client.cli import main
from hotloop.client.server.pooling_messages import ROUTES
from tests.batch.support import read, row, write
from tests.pooling.support import MINILM, assert_close, run, save, unit
from tests.server.support import error_of, frozen, serving

TEXTS = ["The cat sat on the mat.", "Stocks fell.", "A kitten rests on a rug."]
EMBEDDINGS = "/v1/embeddings"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MINILM)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tokenizer):
    """Its `vectors` are those of `TEXTS`."""
    folder = tmp_path_factory.mktemp("embedder")
    path, model = save(folder, "bert", vocab_size=len(tokenizer))
    flags = ["--tokenizer", MINILM, "--served-model-name", "tiny", "--max-num-queued-reqs", 16]
    flags += ["--pooler-config", '{"pooling_type": "MEAN"}']
    with serving(folder, path, *flags, key="the-key") as running:
        running.vectors = unit(np.array([run(model, tokenizer.encode(x)).mean(0) for x in TEXTS]))
        yield running


def test_the_openai_sdk_gets_embeddings_in_every_form(server, tokenizer):
    def embed(given, **options):
        reply = server.sdk.embeddings.create(model="tiny", input=given, **options)
        assert [each.index for each in reply.data] == list(range(len(reply.data)))
        return [each.embedding for each in reply.data], reply.usage.prompt_tokens

    ids, vectors = tokenizer(TEXTS)["input_ids"], server.vectors
    results, tokens = embed(TEXTS)  # the SDK asks for base64
    assert tokens == sum(map(len, ids))
    assert_close(results, vectors)
    assert_close(embed(ids, encoding_format="float")[0], vectors)
    assert_close(embed(ids[1])[0] + embed(TEXTS[2])[0], vectors[1:])
    assert_close(embed(TEXTS, dimensions=5)[0], unit(vectors[:, :5]))
    assert embed("cat " * 500, extra_body={"truncate_prompt_tokens": -1})[1] == 64
    with pytest.raises(openai.BadRequestError, match="at index 1") as raised:
        embed(["cat", "cat " * 500])
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    narrow = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (data,) = server.ok(EMBEDDINGS, input=TEXTS[0], **narrow)["data"]
    assert_close([np.frombuffer(base64.b64decode(data["embedding"]), ">f2")], vectors[:1], 1e-3)


@pytest.mark.parametrize("path", [path for path in ROUTES if path != "/classify"])
def test_each_route_needs_the_key_and_answers_as_documented(server, path):
    cosines = server.vectors @ server.vectors[0]
    body = {
        "embeddings": {"input": TEXTS},
        "score": {"text_1": TEXTS[0], "text_2": TEXTS},
        "rerank": {"query": TEXTS[0], "documents": TEXTS, "top_n": 2},
    }[path.rpartition("/")[2]]
    reply = server.ok(path, **body)
    if "query" in body:
        best = np.argsort(-cosines)[:2]
        ranked = [(each["index"], each["document"]["text"]) for each in reply["results"]]
        assert ranked == [(index, TEXTS[index]) for index in best]
        assert_close([each["relevance_score"] for each in reply["results"]], cosines[best])
    elif "text_1" in body:
        assert_close([each["score"] for each in reply["data"]], cosines)
    assert_documented(server, path, body, reply)
    assert httpx.post(server.url + path, json=body, trust_env=False).status_code == 401


def assert_documented(server, path, body, reply):
    document = server.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        if "properties" in schema:  # so that an undocumented field fails
            schema["additionalProperties"] = False
    operation = document["paths"][path]["post"]
    for value, part in ((body, operation["requestBody"]), (reply, operation["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"]
        Draft202012Validator(schema | {"components": document["components"]}).validate(value)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (EMBEDDINGS, {"input": ""}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": [[]]}, "input"),
        (EMBEDDINGS, {"input": ["a", 5]}, "input"),
        (EMBEDDINGS, {"input": [5, "a"]}, "input"),
        (EMBEDDINGS, {"input": [2**40]}, "input"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input"),
        (EMBEDDINGS, {"input": "a", "dimensions": 65}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        (EMBEDDINGS, {"input": "a", "truncation_side": "left"}, "truncation_side"),
        (EMBEDDINGS, {"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1"),
        ("/score", {"queries": "a"}, "text_2"),
        ("/rerank", {"query": "", "documents": ["a"]}, "query"),
        ("/rerank", {"query": "a", "documents": ["a", ""]}, "documents"),
        ("/classify", {"input": "a"}, "model"),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
    ],
)
def test_a_bad_request_names_its_field(server, path, body, field):
    assert error_of(server.post(path, **body), 400)["param"] == field


def test_requests_are_sent_again_when_the_core_dies(server):
    with ThreadPoolExecutor(2) as threads, frozen(core := server.core):
        # The queue has room for one of the two, so once either is refused the other is inside.
        replies = [threads.submit(server.post, EMBEDDINGS, input=TEXTS * 3) for _ in range(2)]
        (refused,), (held,) = wait(replies, 30, FIRST_COMPLETED)
        core.kill()
    assert error_of(refused.result(), 429)["code"] == "queue_full"
    assert_close(
        [each["embedding"] for each in held.result().json()["data"]], [*server.vectors] * 3
    )


def test_a_batch_file_classifies_and_reranks_with_a_cross_encoder(server, tokenizer, tmp_path):
    sizes = {"vocab_size": len(tokenizer), "id2label": {0: "relevant"}}
    folder, model = save(tmp_path, "bert", "SequenceClassification", **sizes)
    rows = [
        row("class", "/classify", input=TEXTS[0]),
        row("rank", "/v1/rerank", query=TEXTS[0], documents=TEXTS[1:2], return_documents=False),
        row("vast", "/rerank", query="a" * 10**4, documents=["b"] * 2000),
        row("embed", EMBEDDINGS, input="a"),
    ]
    source, output = write(tmp_path / "in", rows), tmp_path / "out"
    flags = ["--tokenizer", MINILM, "--device", "cpu", "--no-multiprocess"]
    assert main(["run-batch", "-i", str(source), "-o", str(output), folder, *flags]) == 0
    bodies = {each["custom_id"]: each["response"]["body"] for each in read(output)}
    (labelled,), (ranked,) = bodies["class"]["data"], bodies["rank"]["results"]
    pair = tokenizer(*TEXTS[:2])
    logits = [run(model, tokenizer.encode(TEXTS[0]))]
    logits.append(run(model, pair["input_ids"], token_type_ids=pair["token_type_ids"]))
    assert_close(
        [labelled["probs"], [ranked["relevance_score"]]], 1 / (1 + np.exp(-np.array(logits)))
    )
    assert (labelled["label"], ranked.keys()) == ("relevant", {"index", "relevance_score"})
    assert_documented(server, "/classify", {"input": TEXTS[0]}, bodies["class"])
    assert "the limit is" in bodies["vast"]["error"]["message"]
    assert "but not 'embed'; convert='embed' makes" in bodies["embed"]["error"]["message"]
