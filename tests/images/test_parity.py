"""Models that read images give transformers' logprobs, however the scheduler cuts the work."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from hotloop import ConfigError, SamplingParams
from hotloop.core.revisions import commit_of
from tests.images.support import (
    IMAGE,
    Reference,
    greedy,
    metric,
    mixed_prompts,
    picture,
    prompt,
    start,
)
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("budget", [7, 512])
def test_chunks_and_cache_hits_change_nothing(either, budget):
    (folder, reference), prompts = either, mixed_prompts()
    with start(folder, max_num_batched_tokens=budget, max_num_seqs=4, block_size=4) as llm:
        reference.check(prompts, greedy(llm, prompts))
        llm.reset_mm_cache()
        again = greedy(llm, prompts)  # the last prompt's cached prefix ends inside its image
    reference.check(prompts, again)
    assert all(len(each.prompt_token_ids) - each.num_cached_tokens <= 4 for each in again)


def test_preempted_requests_get_their_images_again(either):
    folder, reference = either
    prompts = [prompt(f"{n} {IMAGE} and?", picture(30, 30, n)) for n in range(4)]
    for each in prompts if reference.is_tiled else ():
        each["mm_processor_kwargs"] = {"do_image_splitting": False}
    sizes = {"num_gpu_blocks_override": 18, "block_size": 4, "max_num_batched_tokens": 10}
    with start(folder, max_num_seqs=4, enable_prefix_caching=False, **sizes) as llm:
        reference.check(prompts, greedy(llm, prompts, 24))
        assert llm.get_stats().preemptions


def test_images_of_one_size_share_only_the_text_before_them(either):
    folder, reference = either
    text = f"Sixteen of these{IMAGE} and then some more text"
    first, second = (prompt(text, picture(40, 40, seed)) for seed in (1, 2))
    with start(folder, block_size=4) as llm:
        greedy(llm, [first])
        reference.check([second], outputs := greedy(llm, [second]))
        assert outputs[0].num_cached_tokens == 16

        encoded = metric(llm, "encoder_items")
        moved = second | {"prompt": f"Other text {IMAGE}"}
        reference.check([moved], greedy(llm, [moved], n=2))
        assert metric(llm, "encoder_items") == encoded
        assert metric(llm, "mm_cache_queries") - metric(llm, "mm_cache_hits") == encoded

        llm.reset_mm_cache()
        reference.check([first], greedy(llm, [first]))
        assert metric(llm, "encoder_items") == encoded  # all of its tokens were cached
        greedy(llm, [first | {"cache_salt": "other"}])
        assert metric(llm, "encoder_items") == encoded * 3 // 2
        assert metric(llm, "encoder_seconds") > 0


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.parametrize("family", [pytest.param("idefics3", marks=pytest.mark.slow), "qwen2_5_vl"])
def test_steps_with_images_replay_from_graphs(tiny, family):
    folder, reference = tiny(family)
    prompts = [prompt(f"A {IMAGE} b", picture(24, 16, 1)), prompt(f"{IMAGE}?", picture(16, 33, 2))]
    for each in prompts if reference.is_tiled else ():
        each["mm_processor_kwargs"] = {"do_image_splitting": False}
    sizes = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "max_model_len": 64}
    with triton_path((2, 16)) as graphs, start(folder, **sizes) as llm:
        forward = [graph for key, graph in graphs.items() if not isinstance(key, int)]
        before = sum(graph.replays for graph in forward)
        reference.check(prompts, greedy(llm, prompts, 3))
        assert sum(graph.replays for graph in forward) - before == llm.get_stats().steps


def test_the_published_layout_of_qwens_config_is_read(qwen, tmp_path):
    folder, reference = qwen
    path = Path(shutil.copytree(folder, tmp_path / "flat"), "config.json")
    config = json.loads(path.read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps(config))
    with start(str(path.parent)) as llm:
        reference.check(mixed_prompts(), greedy(llm, mixed_prompts()))


@pytest.mark.parametrize("layout", ["nested", "doubled", "flat"])
def test_an_override_reaches_the_decoder_wherever_its_settings_are(qwen, tmp_path, layout):
    config = json.loads(Path(qwen[0], "config.json").read_text())
    text = config["text_config"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

    def saved(name, content):
        (shutil.copytree(qwen[0], tmp_path / name) / "config.json").write_text(json.dumps(content))
        return str(tmp_path / name)

    stretched = text | {"rope_parameters": text["rope_parameters"] | yarn}
    reference = Reference(edited := saved("edited", text | config | {"text_config": stretched}))
    layouts = {"doubled": text | config, "flat": text | config | {"text_config": None}}
    folder, overrides = saved("own", layouts.get(layout, config)), {"rope_scaling": yarn}
    nested = {"text_config": stretched | {"unread": 1} if layout == "nested" else overrides}
    saved_so = [(edited, None)] if layout == "doubled" else []
    for model, given in [(folder, overrides), (folder, nested), *saved_so]:
        with start(model, hf_overrides=given) as llm:
            reference.check(mixed_prompts()[:2], greedy(llm, mixed_prompts()[:2]))
    with pytest.raises(ConfigError, match="nearest name is 'rope_theta'"):
        start(folder, hf_overrides={"text_config": {"rope_thet": 1}})


def circle(colour):
    """An image, and a chat that asks about it."""
    image = Image.new("RGB", (320, 200), "white")
    ImageDraw.Draw(image).ellipse((90, 30, 230, 170), colour)
    parts = [
        {"type": "image_pil", "image_pil": image},
        {"type": "text", "text": "What color is the circle?"},
    ]
    return image, [{"role": "user", "content": parts}]


def smolvlm_reference():
    files, commit = ["*.json", "model.safetensors"], commit_of(SMOLVLM, None)
    return Reference(
        snapshot_download(SMOLVLM, revision=commit, allow_patterns=files, ignore_patterns="onnx/*")
    )


@pytest.mark.slow
def test_smolvlm_sees_what_transformers_sees():
    (image, chat), reference = circle("red"), smolvlm_reference()
    params = SamplingParams(temperature=0, max_tokens=16, logprobs=3)
    with start(SMOLVLM, dtype="float32", max_num_batched_tokens=50, max_model_len=512) as llm:
        for options in ({"do_image_splitting": False}, {"size": {"longest_edge": 600}}):
            (output,) = llm.chat(chat, params, mm_processor_kwargs=options)
            reference.check(
                [prompt(output.prompt, image) | {"mm_processor_kwargs": options}], [output]
            )
            assert "red" in output.outputs[0].text.lower()


@pytest.mark.slow
def test_smolvlm_does_so_under_cache_hits_and_preemption_too():
    images, chats = zip(*map(circle, ("red", "blue", "red")), strict=True)
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=3)
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}}
    cramped = {"block_size": 4, "num_gpu_blocks_override": 44, "max_num_batched_tokens": 48}
    with start(SMOLVLM, dtype="float32", max_model_len=110, **cramped) as llm:
        outputs, stats = llm.chat(list(chats), params, **whole), llm.get_stats()
    assert stats.preemptions and stats.cached_tokens
    prompts = [prompt(x.prompt, image) | whole for x, image in zip(outputs, images, strict=True)]
    smolvlm_reference().check(prompts, outputs)
