"""The client makes transformers' pixels and tokens, and refuses what it should not decode."""

import asyncio
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from hotloop import EngineArgs
from hotloop.client.fleet.introduction import introduce
from hotloop.client.media.decoding import to_rgb
from hotloop.client.server import service
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.requests import ChatRequest
from hotloop.client.server.settings import Settings
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from tests.engine.support import generate
from tests.images.support import IMAGE, data_url, encoded, greedy, picture, prompt, start


@pytest.fixture(scope="module")
def engines(tiny):
    limits = {
        "limit_mm_per_prompt": {"image": 2},
        "max_image_bytes": 9000,
        "max_image_pixels": 10**5,
    }
    with start(tiny("idefics3")[0], **limits) as tiled, start(tiny("qwen2_5_vl")[0]) as whole:
        yield {"idefics3": tiled, "qwen2_5_vl": whole}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False, "image_std": [0.1, 0.2, 0.3]}),
        ("idefics3", {"size": {"longest_edge": 32}, "resample": 2}),
        ("idefics3", {"do_resize": False, "do_normalize": False}),
        ("qwen2_5_vl", {}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 900, "longest_edge": 1500}}),
    ],
)
def test_pixels_and_tokens_are_those_of_transformers(engines, tiny, family, options):
    for size in [(1, 1), (90, 41), (33, 95), (64, 64), (20, 12), (96, 3), (31, 32)]:
        given = prompt(f"a{IMAGE}\nb", picture(*size)) | {"mm_processor_kwargs": options}
        ours = engines[family]._builder.prompt(given, None)
        ids, theirs = tiny(family)[1].inputs(given)
        assert ours.token_ids.tolist() == ids
        pixels = np.stack([item.data * item.scale + item.shift for item in ours.media])
        if family == "idefics3":
            expected = theirs["pixel_values"][0].permute(0, 2, 3, 1)
        else:
            _, height, width = theirs["image_grid_thw"][0] // 2
            cells = theirs["pixel_values"].view(height, width, 2, 2, 3, 2, 4, 4)[:, :, :, :, :, 0]
            expected = cells.permute(0, 2, 5, 1, 3, 6, 4).reshape(pixels.shape)
        np.testing.assert_allclose(pixels, expected, atol=1e-5)


def test_exif_rotation_is_applied_and_the_callers_image_is_left_alone():
    upright, exif = picture(6, 4), Image.Exif()
    exif[0x0112] = 6
    stored = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(to_rgb(stored, 100), upright)
    own = upright.transpose(Image.Transpose.ROTATE_90)
    own.info["exif"] = exif.tobytes()
    assert np.array_equal(to_rgb(own, 100), upright) and own.size == (4, 6)


def _palette(**options):
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return encoded(image, "GIF", **options)


@pytest.mark.parametrize(
    ("given", "colour"),
    [
        (encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (2, 2), (255, 0, 0, 128))), (255, 127, 127)),
        (encoded(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (encoded(Image.new("L", (2, 2), 70)), (70, 70, 70)),
        (encoded(Image.new("1", (2, 2), 1), "BMP"), (255, 255, 255)),
        (encoded(Image.new("I;16", (2, 2), 0x4000)), (64, 64, 64)),
        (encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (encoded(Image.new("RGB", (2, 2), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
        (_palette(), (10, 200, 30)),
        (_palette(transparency=1), (255, 255, 255)),
        (np.full((2, 2, 3), 9, np.uint8), (9, 9, 9)),
        (np.full((2, 2, 1), 9, np.uint8), (9, 9, 9)),
        (Image.new("I", (2, 2), 200), (200, 200, 200)),
    ],
    ids=lambda value: None if isinstance(value, tuple) else "image",
)
def test_every_mode_becomes_rgb(given, colour):
    assert to_rgb(given, 4).getpixel((1, 1)) == pytest.approx(colour, abs=1)


def _claiming(width, height):
    """A small PNG whose header gives this size."""
    file = encoded(picture(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


_SMALL = encoded(picture(8, 8))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (prompt(IMAGE * 3, _SMALL, _SMALL, _SMALL), "limit_mm_per_prompt allows 2"),
        (prompt(IMAGE, np.zeros((3, 8, 8), np.uint8)), "got uint8 .3, 8, 8."),
        (prompt(IMAGE, _SMALL, _SMALL), "1 image placeholders .<image>. for 2 images"),
        (prompt(IMAGE * 2, _SMALL), "2 image placeholders"),
        (f"typed {IMAGE}", "that no image fills"),
        (prompt(IMAGE, _claiming(400, 400)), "400x400 pixels"),
        (prompt(IMAGE, _claiming(90000, 90000)), "too many pixels"),
        (prompt(IMAGE, encoded(picture(80, 80))), "max_image_bytes=9000"),
        (prompt(IMAGE, data_url(picture(80, 80))), "max_image_bytes=9000"),
        (prompt(IMAGE, "data:image/png;base64,@@@@"), "not valid base64"),
        (prompt(IMAGE, encoded(picture(8, 8), "TIFF")), "none of the formats"),
        (prompt(IMAGE, 7), "must be a PIL image"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, "takes text and image"),
        (prompt(IMAGE, _SMALL) | {"mm_processor_kwargs": {"fps": 2}}, "'fps' is not supported"),
        (prompt(IMAGE, _SMALL) | {"mm_processor_kwargs": {"image_std": 0}}, "image_std"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_and_mistakes_are_refused_before_decoding(engines, monkeypatch, given, words):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    with pytest.raises(InvalidRequestError, match=words):
        generate(engines["idefics3"], [given])


def test_a_bad_image_fails_only_its_own_row(engines, tiny):
    good, huge = prompt(IMAGE, picture(9, 9)), {"min_pixels": 10**9, "max_pixels": 10**9}
    prompts = [
        prompt(IMAGE, _SMALL[:60]),
        prompt(IMAGE, picture(500, 2)),
        good | {"mm_processor_kwargs": huge},
        good,
    ]
    results = engines["qwen2_5_vl"].generate(prompts, use_tqdm=False, on_error="return")
    for result, words in zip(results, ("decoded", "200 times", "max_model_len"), strict=False):
        assert words in str(result.error)
    assert results[3].error is None and results[3].outputs[0].token_ids


def test_chat_takes_each_spelling_of_an_image_part(engines, tiny):
    llm, image = engines["qwen2_5_vl"], picture(20, 20)
    for part in (
        {"type": "image_pil", "image_pil": image},
        {"type": "image_url", "image_url": {"url": data_url(image), "detail": "auto"}},
        {"type": "image", "image": np.asarray(image)},
    ):
        messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": ["a", part]}]
        expected = prompt(f"system: Hi\nuser: a[{IMAGE}]\nassistant:", image)
        tiny("qwen2_5_vl")[1].check([expected], greedy(llm, [llm.render_chat(messages)], 2))
    with pytest.raises(InvalidRequestError, match="2 image placeholders"):
        llm.chat([{"role": "user", "content": [IMAGE, part]}])
    with pytest.raises(InvalidRequestError, match="cannot be truncated"):
        llm.generate(prompt(IMAGE, image), tokenization_kwargs={"truncate_prompt_tokens": 3})


def test_a_missing_pillow_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InvalidRequestError, match=r"pip install 'hotloop\[images\]'"):
        to_rgb(_SMALL, 100)


def test_a_text_model_refuses_images(tiny_llama):
    given = {"prompt_token_ids": [3], "multi_modal_data": {"image": _SMALL}}
    with start(tiny_llama, skip_tokenizer_init=True) as llm:
        with pytest.raises(InvalidRequestError, match="takes only text"):
            llm.generate(given)
        llm.reset_mm_cache()
    with pytest.raises(ConfigError, match="reads no images"):
        start(tiny_llama, skip_tokenizer_init=True, mm_processor_kwargs={"max_pixels": 9})


def test_a_sliver_is_refused_before_it_is_cut_into_tiles(engines):
    with pytest.raises(InvalidRequestError, match="200 times"):
        generate(engines["idefics3"], [prompt(IMAGE, Image.new("L", (5000, 1)))])


def test_an_attached_client_gets_the_same_folder_and_template(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny("idefics3")[0]
    shown, _ = introduce(EngineArgs(model, allowed_local_media_path="."))
    assert shown.allowed_local_media_path == str(tmp_path.resolve())
    with start(model) as owner, start(model, tokenizer=shown.tokenizer) as attached:
        assert attached.get_tokenizer().chat_template == owner.get_tokenizer().chat_template
        assert owner.get_tokenizer().chat_template


def test_decoded_images_count_against_the_servers_queue(tiny, monkeypatch):
    monkeypatch.setattr(service, "_SEQUENCE_BYTES", 1000)
    part = {"type": "image_url", "image_url": {"url": data_url(picture(32, 32))}}
    request = ChatRequest(messages=[{"role": "user", "content": [part]}], max_tokens=1, stream=True)

    async def held(served):
        async with served.answer(request):
            return served.admission.held

    args = EngineArgs(tiny("qwen2_5_vl")[0], device="cpu", multiprocess=False)
    with ServedEngine(args) as engine:
        served = service.Service(engine, Settings())
        assert asyncio.run(held(served)) == 1 + 32 * 32 * 3 // 1000
        assert served.admission.held == 0
