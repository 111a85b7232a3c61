"""Adapters as model names and the admin routes, on a server with two frontends."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from jsonschema import Draft202012Validator
from transformers import AutoTokenizer

from hotloop import WeightSender
from hotloop.client.cli import _parse, main
from hotloop.client.cli.flags import engine_args
from hotloop.client.server.web.routes import ADMIN_ROUTES
from tests.client.support import wait_until
from tests.fleet.support import variant
from tests.lora.support import Shelf
from tests.server.support import (
    COMPLETIONS,
    ENDLESS,
    HELLO,
    LONG_CONTEXT,
    error_of,
    frozen,
    serving,
)

PROMPT = [5, 6, 7, 8]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ADMIN = {"Authorization": "Bearer the-admin-key"}


@pytest.fixture(scope="module")
def shelf(chat_model, tmp_path_factory):
    """Its folder is the admin folder."""
    return Shelf(chat_model, tmp_path_factory.mktemp("admin-folder"))


@pytest.fixture(scope="module")
def first(shelf):
    return shelf.save()


@pytest.fixture(scope="module")
def live(chat_model, shelf, first, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live-server")
    second = json.dumps({"name": "org/second", "path": shelf.save().path, "base_model_name": "b"})
    flags = [*LONG_CONTEXT, "--served-model-name", "base", "--api-server-count", 2]
    flags += ["--enable-lora", "--max-loras", 2, "--lora-modules", f"first={first.path}", second]
    flags += ["--admin-key", "the-admin-key", "--admin-folder", shelf.folder, "--enable-sleep-mode"]
    flags += ["--profiler-config", json.dumps({"torch_profiler_dir": str(folder)})]
    with serving(folder, chat_model, *flags, key="the-key", module="hotloop") as running:
        yield running


def ask(server, path, method="POST", /, **body):
    """On a connection of its own, which any frontend that is not frozen may accept."""
    options = {"json": body or None, "headers": ADMIN, "timeout": 60, "trust_env": False}
    return httpx.request(method, server.url + path, **options)


def ok(server, path, method="POST", /, **body):
    """The reply, which must be as the OpenAPI document says."""
    response = ask(server, path, method, **body)
    assert response.status_code == 200, response.text
    document = ask(server, "/openapi.json", "GET").json()
    operation = document["paths"][path.partition("?")[0]][method.lower()]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    Draft202012Validator(schema | {"components": document["components"]}).validate(response.json())
    return response.json()


def expected(model, prompt=PROMPT):
    with torch.no_grad():
        return model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()


def assert_serves(server, name, model):
    reply = ok(server, COMPLETIONS, model=name, prompt=PROMPT, max_tokens=1, logprobs=0)
    assert reply["model"] == name
    (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert logprob == pytest.approx(expected(model), abs=1e-4)
    return reply["weights_version"]


def test_adapters_are_models_with_a_parent_and_a_root(live, first, chat_model):
    cards = {card.id: (card.parent, card.root) for card in live.sdk.models.list()}
    assert cards.keys() == {"base", "first", "org/second"}
    assert (cards["base"], cards["first"]) == ((None, chat_model), ("base", first.path))
    assert live.sdk.models.retrieve("org/second").parent == "b"


def test_every_generating_route_runs_the_adapter_that_is_named(live, shelf, first, chat_model):
    assert_serves(live, "first", shelf.references[first])
    assert_serves(live, "base", shelf.references[None])
    ids = AutoTokenizer.from_pretrained(chat_model).apply_chat_template(
        HELLO, add_generation_prompt=True, return_dict=False
    )
    wanted = pytest.approx(expected(shelf.references[first], ids), abs=1e-4)
    options = {"model": "first", "messages": HELLO, "max_tokens": 1, "logprobs": True}
    assert (
        live.sdk.chat.completions.create(**options).choices[0].logprobs.content[0].logprob == wanted
    )
    *_, last = live.sdk.chat.completions.create(**options, stream=True)
    assert (last.model, last.choices[0].logprobs.content[0].logprob) == ("first", wanted)
    response = live.sdk.responses.create(
        model="first", input=HELLO, max_output_tokens=1, top_logprobs=1
    )
    assert response.output[0].content[0].logprobs[0].logprob == wanted


def test_what_one_frontend_loads_and_unloads_holds_for_the_other(live, shelf):
    one, other = live.frontends
    old, new = shelf.save(), shelf.save()
    with frozen(other):
        ok(live, LOAD, lora_name="late", lora_path=old.name)
    with frozen(one):
        assert_serves(live, "late", shelf.references[old])
        assert (
            "loaded already"
            in error_of(ask(live, LOAD, lora_name="late", lora_path=new.path), 400)["message"]
        )
        ok(live, LOAD, lora_name="late", lora_path=new.path, load_inplace=True)
    with frozen(other):
        assert [card["root"] for card in ok(live, "/v1/models", "GET")["data"]][-1] == new.path
        assert_serves(live, "late", shelf.references[new])
        ok(live, UNLOAD, lora_name="late")
    with frozen(one):
        error_of(ask(live, UNLOAD, lora_name="late"), 404)
        error_of(ask(live, COMPLETIONS, model="late", prompt=PROMPT), 404)


def test_an_adapter_that_cannot_be_served_is_refused_with_the_reason(live, shelf, first):
    (shelf.folder / "empty").mkdir()
    error = error_of(ask(live, LOAD, lora_name="x", lora_path="empty"), 400)
    assert error["param"] == "lora_path" and "adapter_config.json" in error["message"]
    assert (
        error_of(ask(live, LOAD, lora_name="base", lora_path=first.path), 400)["param"]
        == "lora_name"
    )
    assert "x" not in [card.id for card in live.sdk.models.list()]


def test_admin_routes_need_the_admin_key_and_exist_only_with_one(live, server):
    documented = live.http.get("/openapi.json").json()["paths"]
    for route in ADMIN_ROUTES:
        assert documented[route.path][route.method.lower()]["security"] == [{"admin_key": []}]
        for path in (route.path, route.path + "/"):
            assert "admin key" in error_of(live.http.request(route.method, path), 401)["message"]
        error_of(server.http.request(route.method, route.path, headers=ADMIN), 404)
    assert "/sleep" not in server.http.get("/openapi.json").json()["paths"]
    error_of(ask(live, "/collective_rpc"), 404)


def test_no_file_outside_the_admin_folder_is_opened(live, shelf, first, tmp_path):
    outside = shutil.copytree(first.path, tmp_path / "outside")
    (shelf.folder / "link").symlink_to(outside)
    (shelf.folder / "linked-files").mkdir()
    for file in outside.iterdir():
        (shelf.folder / "linked-files" / file.name).symlink_to(file)
    (shelf.folder / "indexed").mkdir()
    index = {"weight_map": {"lm_head.weight": str(outside / "adapter_model.safetensors")}}
    (shelf.folder / "indexed" / "model.safetensors.index.json").write_text(json.dumps(index))
    sibling = shutil.copytree(first.path, f"{shelf.folder}-sibling")
    paths = [str(outside), "link", "linked-files", "indexed", "../absent", sibling, "link/.."]
    for path in paths:
        assert error_of(ask(live, LOAD, lora_name="x", lora_path=path), 403)["param"] == "lora_path"
        assert error_of(ask(live, "/reload_weights", path=path), 403)["param"] == "path"
    for path in ("an-org/a-hub-name", "nul\0", "long" * 2000):
        assert error_of(ask(live, "/reload_weights", path=path), 400)["param"] == "path"


def test_a_sleeping_engine_is_healthy_but_refuses_requests(live, shelf):
    assert error_of(ask(live, "/sleep?level=3"), 400)["param"] == "level"
    assert "levle" in error_of(ask(live, "/sleep?levle=2"), 400)["message"]
    ok(live, "/sleep?level=1")
    ok(live, "/wake_up?tags=weights")
    assert ok(live, "/is_sleeping", "GET") == {"is_sleeping": True}
    assert live.http.get("/health").status_code == 200
    assert "asleep" in error_of(live.http.get("/ready"), 503)["message"]
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError, match="asleep") as refusal:
            live.sdk.completions.create(model="base", prompt=PROMPT, stream=stream)
        assert error_of(refusal.value.response, 503)["code"] == "engine_unavailable"
    assert live.ok("/tokenize", prompt="hello")["count"]
    assert 'sleep_state="weights_offloaded"} 1.0' in live.http.get("/metrics").text
    ok(live, "/wake_up")
    assert live.http.get("/ready").status_code == 200
    assert_serves(live, "base", shelf.references[None])


def test_a_pause_aborts_or_keeps_streams(live):
    with live.sdk.responses.create(
        model="base", input="hello", stream=True, extra_body={"ignore_eos": True}
    ) as events:
        next(event for event in events if event.type.endswith("delta"))
        assert ok(live, "/pause") == {"status": "paused"}
        assert [event.type for event in events][-1] == "response.incomplete"
    assert "paused" in error_of(ask(live, COMPLETIONS, prompt=PROMPT), 503)["message"]
    ok(live, "/resume")
    ok(live, "/pause?mode=keep")
    assert ok(live, "/is_paused", "GET") == {"is_paused": True}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(live.ok, COMPLETIONS, prompt=PROMPT)
        wait_until(
            lambda: 'waiting{engine="0",model_name="base"} 1' in live.http.get("/metrics").text, 30
        )
        ok(live, "/resume")
        assert waiting.result()["usage"]["completion_tokens"]


def test_the_prefix_cache_is_reset_and_a_profile_is_written(live):
    def cached():
        usage = live.ok(COMPLETIONS, prompt=[9] * 40, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert "no profile" in error_of(ask(live, "/stop_profile"), 400)["message"]
    assert (cached(), cached()) == (0, 32)
    assert ok(live, "/reset_prefix_cache") == {"success": True}
    assert ok(live, "/reset_mm_cache") == {"status": "ok"}
    ok(live, "/start_profile")
    assert cached() == 0
    assert len(ok(live, "/stop_profile")["traces"]) == 1


def test_vllm_xargs_reach_the_engine_which_refuses_those_that_nothing_reads(live):
    for stream in (False, True):
        response = live.post(COMPLETIONS, prompt=PROMPT, vllm_xargs={"flavour": 1}, stream=stream)
        assert error_of(response, 400)["param"] == "vllm_xargs"


def test_replies_carry_the_version_of_weights_reloaded_in_the_middle_of_a_stream(live, shelf):
    (model := variant(1)).save_pretrained(shelf.folder / "step-1")
    with live.stream(COMPLETIONS, **ENDLESS) as events:
        versions = (json.loads(event)["weights_version"] for event in events)
        assert next(versions) == 0
        assert ok(live, "/reload_weights", path="step-1") == {"weights_version": 1}
        assert 1 in versions
    assert assert_serves(live, "base", model) == 1
    assert ok(live, "/reload_weights") == ok(live, "/weights_version", "GET")
    assert (
        live.sdk.chat.completions.create(model="base", messages=HELLO, max_tokens=1).weights_version
        == 2
    )
    assert (
        live.sdk.responses.create(model="base", input="hi", max_output_tokens=1).weights_version
        == 2
    )


def test_a_trainer_broadcasts_weights(live):
    class Routes:
        def init_weight_transfer_engine(self, **info):
            ok(live, "/init_weight_transfer_engine", init_info=info)

        def receive_weights(self, names, dtype_names, shapes):
            info = {"names": names, "dtype_names": dtype_names, "shapes": shapes}
            return ok(live, "/update_weights", update_info=info)["weights_version"]

        def close_weight_transfer_engine(self):
            ok(live, "/close_weight_transfer_engine")

    with WeightSender(Routes(), "127.0.0.1", replicas=1) as sender:
        version = sender.send((model := variant(2)).state_dict())
    assert assert_serves(live, "base", model) == version


def test_the_flags_of_the_live_features_become_engine_arguments():
    words = """serve model --enable-lora --max-loras 4 --max_lora_rank 64 --max-cpu-loras 8
        --enable-sleep-mode --worker-extension-cls my.Extension --logits-processors a:A b:B
        --load-format tensorizer --model-loader-extra-config {"tensorizer_dir":"saved"}
        --speculative-config {"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":4}"""
    args = engine_args(_parse(words.split()))
    assert (args.max_loras, args.max_lora_rank, args.max_cpu_loras) == (4, 64, 8)
    assert args.enable_sleep_mode and args.worker_extension_cls == "my.Extension"
    assert args.logits_processors == ["a:A", "b:B"]
    assert args.model_loader_extra_config == {"tensorizer_dir": "saved"}
    drafts = args.speculative_config
    assert (drafts.method, drafts.num_speculative_tokens, drafts.prompt_lookup_max) == (
        "ngram",
        3,
        4,
    )


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--admin-key", " "], "--admin-key is empty"),
        (["--admin-key", "k", "--api-key", "k"], "must differ"),
        (["--admin-folder", "."], "needs --admin-key"),
        (["--admin-key", "k", "--admin-folder", "absent"], "must be a folder"),
        (["--lora-modules", "a=b"], "needs --enable-lora"),
        (["--lora-modules", "a=b", "a=c", "--enable-lora"], "two adapters named 'a'"),
        (["--lora-modules", "only-a-name"], "must be NAME=PATH"),
        (["--lora-modules", '{"name": "a", "pth": "b"}'], "pth"),
        (["--speculative-config", '{"num_speculative_tokens": 99}'], "speculative_config"),
        (["--io-processor-plugin", "any"], "no route uses it"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused_before_loading(flags, problem, capsys):
    try:
        status = main(["serve", "no-such-model", "--port", "0", *flags])
    except SystemExit as exit_:
        status = exit_.code
    assert status and problem in capsys.readouterr().err
