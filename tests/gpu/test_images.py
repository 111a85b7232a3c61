"""Images on a GPU, with graphs, against transformers on the CPU. Without one, on the CPU."""

import pytest
import torch
from PIL import Image, ImageDraw

from hotloop import LLM, SamplingParams
from tests.images.support import (
    FAMILIES,
    Reference,
    greedy,
    metric,
    mixed_prompts,
    save_tiny,
    start,
)

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_stay_near_transformers_in_16_bits(tmp_path, family, device):
    folder, prompts = save_tiny(tmp_path, family), mixed_prompts()
    reference = Reference(folder)
    sizes = {"num_gpu_blocks_override": 64, "max_num_seqs": 4, "max_num_batched_tokens": 48}
    drafter = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    options = {"speculative_config": drafter, "enable_sleep_mode": True, "dtype": "float16"}
    with start(folder, device=device, **sizes | options) as llm:
        outputs = greedy(llm, prompts, 12) + greedy(llm, prompts, 12)
        llm.sleep(1)
        llm.wake_up()
        outputs += greedy(llm, prompts, 12)
        assert metric(llm, "encoder_seconds") > 0
    for given, output in zip(prompts * 3, outputs, strict=True):
        tokens, reported = output.outputs[0].token_ids, output.outputs[0].logprobs
        expected = reference.logprobs(given, tokens)[1][torch.arange(len(tokens)), tokens]
        ours = [position[token].logprob for position, token in zip(reported, tokens, strict=True)]
        assert ours == pytest.approx(expected.tolist(), abs=0.06)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolVLM-256M-Instruct", "Qwen/Qwen2.5-VL-3B-Instruct"]
)
def test_real_models_tell_images_of_one_size_apart(model):
    colours, chats = ["red", "blue", "green"], []
    for colour in colours:
        image = Image.new("RGB", (640, 480), "white")
        ImageDraw.Draw(image).ellipse((170, 90, 470, 390), colour)
        parts = [{"type": "image_pil", "image_pil": image}, "What color is the circle?"]
        chats.append([{"role": "user", "content": parts}])
    with LLM(model, device="cuda", max_model_len=4096, gpu_memory_utilization=0.4) as llm:
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    for colour, output in zip(colours, outputs, strict=True):
        assert colour in output.outputs[0].text.lower()
