"""No body gets a 5xx or a reply of another type than documented, and the server goes on."""

import asyncio
import base64
import json

import msgspec
import pytest
from transformers import AddedToken, AutoTokenizer

from hotloop.client.media.decoding import FORMATS
from hotloop.client.server.web.routes import ADMIN_ROUTES
from tests.fuzz import bodies
from tests.fuzz.bodies import BY_PATH, KEYWORDS, check_reply, served
from tests.fuzz.mutator import BEYOND_MESSAGEPACK, Mutator
from tests.fuzz.subjects import SUBJECTS, adapter
from tests.fuzz.wire import closed_port
from tests.images import support as images
from tests.pooling.support import save
from tests.speech import sounds
from tests.speech import support as speech
from tests.support.structured import save_tokenizer

CODECS = [("wav", "pcm_s16le"), ("wav", "pcm_f32le"), ("flac", "flac"), ("mp3", "mp3")]
CODECS += [("ogg", "libopus"), ("mp4", "aac"), ("webm", "libopus")]


def changed(mutator, path, valid):
    route = BY_PATH[path]
    kind = msgspec.inspect.type_info(route.request or route.options)
    if route.events:
        valid = valid | {"stream": mutator.rng.random() < 0.5}
    return mutator.change(valid, kind, KEYWORDS)


def scorer(folder):
    save(folder, "bert", "SequenceClassification", num_labels=1)
    return {"model": save_tokenizer(folder)}


def embedder(folder):
    return {"model": str(SUBJECTS["sentence-transformer"](folder).folder)}


async def post_each(campaign, caplog, arguments, valid, make):
    """make: gives a path, what to report of a body, and the body. valid: is sent first and last."""
    async with served(arguments) as (_, http):
        for path, body in valid:
            assert not check_reply(path, reply := await http.post(path, json=body), caplog), (
                reply.text
            )
        for path, shown, content in make():
            with campaign.trying((path, shown)):
                response = await http.post(path, content=content)
                campaign.note_refusal(check_reply(path, response, caplog))
        assert (await http.post(valid[0][0], json=valid[0][1])).status_code == 200
    campaign.check()


@pytest.mark.parametrize(
    ("model", "valid", "count"),
    [
        (bodies.text_model, bodies.TEXT, 5000),
        (embedder, bodies.EMBEDDER, 1000),
        (scorer, bodies.CLASSIFIER, 1000),
    ],
    ids=["text", "embedder", "classifier"],
)
def test_json_bodies(model, valid, count, campaign, tmp_path, caplog):
    mutator = Mutator(campaign.seed, odd=BEYOND_MESSAGEPACK)

    def make():
        for _ in range(campaign.size(count // 40, count)):
            foreign = mutator.rng.random() < 0.03  # for another kind of model
            path, body = mutator.rng.choice(bodies.TEXT + bodies.EMBEDDER if foreign else valid)
            content = json.dumps(changed(mutator, path, body)).encode()
            content = mutator.damage(content) if mutator.rng.random() < 0.05 else content
            yield path, content.decode(errors="replace"), content

    asyncio.run(post_each(campaign, caplog, model(tmp_path), valid, make))


@pytest.mark.parametrize("family", images.FAMILIES)
def test_images_and_their_options(family, campaign, tmp_path, caplog):
    """Images come only as data: URLs, and this server fetches from no host and reads no folder."""
    files = [images.encoded(images.picture(20, 12), kind) for kind in FORMATS]
    url = images.data_url(images.picture(20, 12))
    urls = [url, url[:-9], "data:", "data:;base64,", "", 7, None, {}, [url], {"url": url}]
    mutator = Mutator(campaign.seed, dict.fromkeys(("url", "image_url"), urls))

    def make():
        for _ in range(campaign.size(15, 500)):
            if mutator.rng.random() < 0.5:
                data = base64.b64encode(mutator.damage(mutator.rng.choice(files), 200)).decode()
                path, body = mutator.rng.choice(bodies.with_image(f"data:image/png;base64,{data}"))
            else:
                path, body = mutator.rng.choice(bodies.with_image(url))
                body = changed(mutator, path, body)
            yield path, body, json.dumps(body)

    arguments = {"model": images.save_tiny(tmp_path, family), "max_model_len": 96}
    arguments["mm_processor_kwargs"] = {"do_image_splitting": False} if family == "idefics3" else {}
    asyncio.run(post_each(campaign, caplog, arguments, bodies.with_image(url), make))


def test_audio_files_and_forms(campaign, tmp_path, caplog):
    mutator, samples = Mutator(campaign.seed), speech.sound(0)[:4000]
    files = [sounds.encoded(samples, *each, rate=48_000) for each in CODECS]
    valid = {"language": "en", "prompt": "a", "response_format": "verbose_json", "seed": 1}

    async def post(http, path, fields, data, damage=bytes):
        form = http.build_request("POST", path, data=fields, files={"file": ("a", data)})
        headers = {"content-type": form.headers["content-type"]}
        response = await http.post(path, content=damage(form.read()), headers=headers)
        return check_reply(path, response, caplog)

    async def run():
        async with served({"model": listening(tmp_path), "max_model_len": 16}) as (_, http):
            for _ in range(campaign.size(10, 600)):
                path = mutator.rng.choice(["/v1/audio/transcriptions", "/v1/audio/translations"])
                fields, data, damage = valid, mutator.rng.choice(files), bytes
                if (part := mutator.rng.random()) < 0.6:
                    data = mutator.damage(data, mutator.rng.choice([60, 400, None]))
                elif part < 0.85:
                    fields = mutator.vary(valid, msgspec.inspect.type_info(BY_PATH[path].request))
                else:
                    damage = lambda form: mutator.damage(form, 600)  # noqa: E731
                with campaign.trying((path, fields, data)):
                    campaign.note_refusal(await post(http, path, fields, data, damage))
            for data in files:
                assert not await post(http, path, valid, data)

    asyncio.run(run())
    campaign.check()


def listening(folder):
    """The tiny Whisper, with a tokenizer that has its marks in their places."""
    speech.save_whisper(folder)
    described = json.loads((folder / save_tokenizer(folder) / "tokenizer.json").read_text())
    vocab = {token: at for token, at in described["model"]["vocab"].items() if at < speech.END}
    described["model"] |= {"vocab": vocab, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    marks = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev"
    marks += " nocaptions notimestamps"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(f"<|{mark}|>", special=True) for mark in marks.split()])
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_admin_routes(campaign, tmp_path, caplog):
    arguments = bodies.text_model(tmp_path / "model") | {"multiprocess": campaign.size(False, True)}
    arguments |= {"enable_lora": True, "enable_sleep_mode": True}
    adapter(tmp_path / "adapter")
    places = ["model", "adapter", "", ".", "absent", "\0", "x" * 5000, None, 1]
    tensors = {"names": ["model.norm.weight"], "dtype_names": ["float32"], "shapes": [[64]]}
    probe = {"prompt": "a", "temperature": 0, "max_tokens": 3}

    async def run(group):
        pinned = dict.fromkeys(("path", "lora_path"), places) | {k: [group[k]] for k in group}
        mutator = Mutator(campaign.seed, pinned, BEYOND_MESSAGEPACK)
        valid = {route.path: {} for route in ADMIN_ROUTES} | {
            "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "adapter"},
            "/v1/unload_lora_adapter": {"lora_name": "a"},
            "/init_weight_transfer_engine": {"init_info": group},
            "/update_weights": {"update_info": tensors},
            "/scale_elastic_ep": {"new_data_parallel_size": 1},
        }
        async with served(arguments, admin_key=["key"], admin_folder=str(tmp_path)) as (_, http):
            expected = (await http.post(bodies.COMPLETIONS, json=probe)).json()["choices"]
            for _ in range(campaign.size(50, 1500)):
                body = changed(mutator, path := mutator.rng.choice(list(valid)), valid[path])
                with campaign.trying((path, body)):
                    given = {"content": json.dumps(body)}
                    if isinstance(body, dict) and mutator.rng.random() < 0.2:
                        given = {"params": {k: ascii(v).strip("'") for k, v in body.items()}}
                    response = await http.request(BY_PATH[path].method, path, **given)
                    campaign.note_refusal(check_reply(path, response, caplog))
                if response.status_code == 200 and path in ("/sleep", "/pause"):
                    for undo in ("/wake_up", "/reload_weights", "/resume"):
                        await http.post(undo, json={"path": "model"} if "load" in undo else {})
            assert (await http.post(bodies.COMPLETIONS, json=probe)).json()["choices"] == expected

    with closed_port() as port:
        asyncio.run(run({"master_address": "127.0.0.1", "master_port": port, "timeout": 0.01}))
    campaign.check()
